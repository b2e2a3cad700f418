"""placeholder-quant-method and quantized-tied-embeddings: ModelOpt exports."""

from collections.abc import Iterator
from functools import partial

import torch

from gpu import models
from gpu.lab import EAGER, MENDED, STOCK, Claim, Lab, same_tokens, side_by_side

POOLING = ["--runner", "pooling", "--convert", "embed", *EAGER]
SCHEMES = ("modelopt-fp8", "modelopt-nvfp4")


def pooling(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "pooling"
    with lab.building:
        config, weights = models.qwen3()
    del weights["lm_head.weight"]
    servers = {"bf16": [*STOCK, models.save(folder / "bf16", config, weights)]}
    for scheme in SCHEMES:
        export = models.save(folder / scheme, config, weights, scheme)
        listed = models.save(folder / f"{scheme}-listed", config, weights, scheme, ["lm_head"])
        servers[f"{scheme}-stock"] = [*STOCK, export]
        servers[f"{scheme}-mended"] = [*MENDED, export]
        servers[f"{scheme}-listed"] = [*STOCK, listed]
    seen = side_by_side(
        **{
            name: partial(lab.visit, f"pooling-{name}", [*command, *POOLING], "embed", "probe")
            for name, command in servers.items()
        }
    )
    for scheme in SCHEMES:
        stock, mended = seen[f"{scheme}-stock"], seen[f"{scheme}-mended"]
        yield Claim(f"{scheme}: stock vLLM dies", "meta" in stock.get("error", "").lower(), stock)
        text = f"{scheme}, vmend serve: embeds as with lm_head excluded"
        if "error" in mended:
            yield Claim(text, False, mended)
            continue
        figures = {
            "patches": mended["patches"],
            "probe": mended["probe"]["exit"],
            "cosine_to_excluded": _least_cosine(mended, seen[f"{scheme}-listed"]),
            "cosine_to_bf16": _least_cosine(mended, seen["bf16"]),
        }
        chosen = mended["patches"] == ["placeholder-quant-method"] and figures["probe"] == 0
        yield Claim(text, chosen and figures["cosine_to_excluded"] >= 0.999, figures)


def tied(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "tied"
    with lab.building:
        config, weights = models.llama()
    export = models.save(folder / "tied", config, weights, "modelopt-fp8", ["lm_head"])
    twin = models.save(
        folder / "untied",
        config | {"tie_word_embeddings": False},
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"]},
        "modelopt-fp8",
        ["lm_head"],
    )
    seen = side_by_side(
        stock=partial(lab.visit, "tied-stock", [*STOCK, export, *EAGER]),
        mended=partial(lab.visit, "tied-mended", [*MENDED, export, *EAGER], "generate"),
        twin=partial(lab.visit, "tied-twin", [*STOCK, twin, *EAGER], "generate"),
    )
    stock, mended = seen["stock"], seen["mended"]
    yield Claim("stock vLLM dies", "NotImplementedError" in stock.get("error", ""), stock)
    text = "vmend serve: the tokens of an untied copy"
    yield same_tokens(text, seen["twin"], mended, "quantized-tied-embeddings")


def _least_cosine(one: dict, other: dict) -> float:
    pair = (torch.tensor(visit["embed"], dtype=torch.float64) for visit in (one, other))
    return round(torch.cosine_similarity(*pair).min().item(), 6)
