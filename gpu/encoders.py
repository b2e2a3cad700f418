"""placeholder-quant-method and quantized-tied-embeddings: ModelOpt exports."""

from collections.abc import Iterator

import torch

from gpu import models
from gpu.claims import Claim, Fault, fault_and_cure
from gpu.lab import EAGER, MENDED, STOCK, Lab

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
    seen = lab.visit_all("pooling", servers, "embed", "probe", flags=POOLING)
    fault = Fault("placeholder-quant-method")
    for scheme in SCHEMES:
        stock, mended = seen[f"{scheme}-stock"], seen[f"{scheme}-mended"]
        references = seen[f"{scheme}-listed"], seen["bf16"]
        if fault.present:
            dies = "meta" in stock.get("error", "").lower()
            yield Claim(f"{scheme}: stock vLLM dies", dies, stock)
        else:
            yield _embeds_alike(f"{scheme}, stock vLLM", stock, [], *references)
        yield _embeds_alike(f"{scheme}, {fault.served}", mended, fault.cure, *references)


def _embeds_alike(what: str, visit: dict, patches: list[str], listed: dict, bf16: dict) -> Claim:
    text = f"{what}: embeds as with lm_head excluded"
    if failed := next((each for each in (visit, listed, bf16) if "error" in each), None):
        return Claim(text, False, failed)
    figures = {
        "plan": visit["plan"],
        "probe": visit["probe"]["exit"],
        "cosine_to_excluded": _least_cosine(visit, listed),
        "cosine_to_bf16": _least_cosine(visit, bf16),
    }
    chosen = visit["patches"] == patches and figures["probe"] == 0
    return Claim(text, chosen and figures["cosine_to_excluded"] >= 0.999, figures)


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
    seen, fault = lab.beside_twin("tied", export, twin), Fault("quantized-tied-embeddings")
    yield from fault_and_cure(fault, seen, "NotImplementedError", "an untied copy")


def _least_cosine(one: dict, other: dict) -> float:
    pair = (torch.tensor(visit["embed"], dtype=torch.float64) for visit in (one, other))
    return round(torch.cosine_similarity(*pair).min().item(), 6)
