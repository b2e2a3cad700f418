"""fp8-padded-scale: an FP8 model whose fused gate and up have 776 rows, which CUTLASS must pad."""

from collections.abc import Iterator

import torch.nn.functional as F

from gpu import models
from gpu.claims import Claim, Fault, fault_and_cure
from gpu.lab import Lab

WIDTH, ALIGNED = 388, 400
SCHEME, EXCLUDED = "ct-fp8-dynamic", ["lm_head"]


def run(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "padded"
    with lab.building:
        config, weights = models.qwen3(intermediate_size=WIDTH)
    export = models.save(folder / "export", config, weights, SCHEME, EXCLUDED)
    # Channels of zeros add nothing, so the twin computes the same with no padding by vLLM.
    widened = {
        name: F.pad(weight, [n for size in weight.shape[::-1] for n in (0, _missing(size))])
        for name, weight in weights.items()
    }
    config |= {"intermediate_size": ALIGNED}
    twin = models.save(folder / "aligned", config, widened, SCHEME, EXCLUDED)
    seen = lab.beside_twin("padded", export, twin)
    error = "Overwriting existing tensor attribute"
    yield from fault_and_cure(Fault("fp8-padded-scale"), seen, error, "a copy widened with zeros")


def _missing(size: int) -> int:
    return ALIGNED - WIDTH if size == WIDTH else 0
