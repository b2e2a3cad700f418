"""dflash-quantized-kv: quantized drafters, at the size of a real one and under `vmend serve`."""

import sys
from collections.abc import Iterator
from functools import partial

from gpu import models
from gpu.lab import (
    EAGER,
    MENDED,
    STOCK,
    VMEND,
    Claim,
    Lab,
    result_in,
    same_tokens,
    side_by_side,
    speculate,
)
from gpu.schemes import SCHEMES

PATCH = "dflash-quantized-kv"
EXCLUDED = ["fc", "model.fc"]
# Relative errors. Static FP8 rounds its inputs to 3 bits of mantissa; the rest add only BF16's.
TOLERANCE, STATIC_FP8_TOLERANCE = 0.01, 0.04
# Where `vmend serve` is tried, and with what flags.
SERVED = {"quark-mxfp4": EAGER, "modelopt-fp8": [], "ct-w4a16": []}


def serving(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "dflash"
    with lab.building:
        config, weights = models.qwen3(num_hidden_layers=3)
        drafter = models.dflash(config, layers=2, heads=4, kv_heads=2)
    target = models.save(folder / "target", config, weights)
    servers = {"baseline": [*STOCK, target, *EAGER]}
    for scheme in SCHEMES:
        model = models.save(folder / scheme, *drafter, scheme, EXCLUDED)
        flags = [target, *speculate(method="dflash", model=str(model), num_speculative_tokens=3)]
        servers[f"{scheme}-stock"] = [*STOCK, *flags, *EAGER]
        if scheme in SERVED:
            servers[scheme] = [*MENDED, *flags, *SERVED[scheme]]
    seen = side_by_side(
        **{
            name: partial(lab.visit, f"dflash-{name}", command, "generate")
            for name, command in servers.items()
        }
    )
    for scheme in SCHEMES:
        stock = seen[f"{scheme}-stock"]
        in_drafter = "qwen3_dflash.py" in (lab.logs / f"dflash-{scheme}-stock.log").read_text()
        yield Claim(f"{scheme}: stock vLLM dies", "error" in stock and in_drafter, stock)
    for scheme, flags in SERVED.items():
        text = f"{scheme}, vmend serve{'' if flags else ', compiled'}: the baseline's tokens"
        yield same_tokens(text, seen["baseline"], seen[scheme], PATCH)


def context(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "context"
    with lab.building:
        target = models.qwen3(hidden_size=5120, head_dim=128, num_hidden_layers=3)
    models.save(folder / "target", *target)

    def measure(scheme: str) -> str:
        script = [sys.executable, "-m", "gpu.context_kv", lab.folder, scheme]
        command = [*VMEND, "run", "--patch", PATCH, "--", *script]
        return lab.run(f"context-{scheme}", command, VLLM_ENABLE_V1_MULTIPROCESSING="0")

    logs = side_by_side(**{scheme: partial(measure, scheme) for scheme in ("bf16", *SCHEMES)})
    for scheme, log in logs.items():
        text = f"{scheme}: context K and V match the dequantized reference"
        if "error" in (seen := result_in(log)):
            yield Claim(text, False, seen)
            continue
        tolerance = STATIC_FP8_TOLERANCE if scheme == "modelopt-fp8" else TOLERANCE
        yield Claim(text, max(seen["k_error"], seen["v_error"]) <= tolerance, seen)
        if scheme != "bf16":
            exact = seen["recovered_error"] <= 0.005
            faster = all(fused < layers for layers, fused in seen["microseconds"].values())
            right = seen["route"] == ("fused" if exact and faster else "per-layer")
            yield Claim(f"{scheme}: the fused route is taken if it is exact and faster", right)
