"""quark-excluded-experts: a MoE whose Quark config excludes every layer, its experts among them."""

from collections.abc import Iterator

from gpu import models
from gpu.claims import Claim, Fault, fault_and_cure
from gpu.lab import Lab
from gpu.schemes import SCHEMES


def run(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "quark"
    with lab.building:
        config, weights = models.qwen3_moe()
    settings = SCHEMES["quark-mxfp4"].config([r"re:.*(_proj|\.gate|\.experts)$", "lm_head"])
    export = models.save(folder / "export", config | {"quantization_config": settings}, weights)
    seen = lab.beside_twin("quark", export, models.save(folder / "plain", config, weights))
    fault = Fault("quark-excluded-experts")
    yield from fault_and_cure(fault, seen, "AssertionError", "a copy without Quark's settings")
