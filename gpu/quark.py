"""quark-excluded-experts: a MoE whose Quark config excludes every layer, its experts among them."""

from collections.abc import Iterator
from functools import partial

from gpu import models
from gpu.lab import EAGER, MENDED, STOCK, Claim, Lab, same_tokens, side_by_side
from gpu.schemes import SCHEMES


def run(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "quark"
    with lab.building:
        config, weights = models.qwen3_moe()
    settings = SCHEMES["quark-mxfp4"].config([r"re:.*(_proj|\.gate|\.experts)$", "lm_head"])
    export = models.save(folder / "export", config | {"quantization_config": settings}, weights)
    plain = models.save(folder / "plain", config, weights)
    seen = side_by_side(
        stock=partial(lab.visit, "quark-stock", [*STOCK, export, *EAGER]),
        mended=partial(lab.visit, "quark-mended", [*MENDED, export, *EAGER], "generate"),
        plain=partial(lab.visit, "quark-plain", [*STOCK, plain, *EAGER], "generate"),
    )
    yield Claim(
        "stock vLLM dies", "AssertionError" in seen["stock"].get("error", ""), seen["stock"]
    )
    text = "vmend serve: the tokens of a copy without Quark's settings"
    yield same_tokens(text, seen["plain"], seen["mended"], "quark-excluded-experts")
