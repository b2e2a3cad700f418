"""dflash-quantized-kv: quantized drafters, at the size of a real one and under `vmend serve`."""

import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpu import models
from gpu.claims import Claim, Fault, same_tokens
from gpu.lab import EAGER, MENDED, STOCK, VMEND, Lab, result_in, side_by_side, speculate
from gpu.schemes import SCHEMES

PATCH = "dflash-quantized-kv"
RAW_WEIGHTS = Fault(PATCH, ("Qwen3 attention", "Qwen3 context"))
# A config that names the projections, and not their class, meets one more fault.
BY_NAME, FUSED_NAMES = "ct-w4a16-by-name", Fault(PATCH, (*RAW_WEIGHTS.sites, "Qwen3 fused names"))
EXCLUDED = ["fc", "model.fc"]
# Relative errors. An FP8 layer rounds its input to 3 bits of mantissa, which alone makes 2.6%.
# The other layers and the fused product add only BF16's rounding.
TOLERANCE, FP8_LAYER_TOLERANCE = 0.01, 0.04
FP8 = ("modelopt-fp8", "ct-fp8-dynamic", "fp8-block")
# Where `vmend serve` is tried, and with what flags.
SERVED = {"quark-mxfp4": EAGER, "modelopt-fp8": [], "ct-w4a16": [], BY_NAME: EAGER}


def serving(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "dflash"
    with lab.building:
        config, weights = models.qwen3(num_hidden_layers=3)
        drafter = models.dflash(config, layers=2, heads=4, kv_heads=2)
    target = models.save(folder / "target", config, weights)
    drafters = {name: models.save(folder / name, *drafter, name, EXCLUDED) for name in SCHEMES}
    drafters[BY_NAME] = _naming_its_projections(drafters["ct-w4a16"], folder / BY_NAME)
    flags = {
        name: [target, *speculate(method="dflash", model=str(model), num_speculative_tokens=3)]
        for name, model in drafters.items()
    }
    servers = {name: [*MENDED, *flags[name], *more] for name, more in SERVED.items()}
    servers |= {f"{name}-stock": [*STOCK, *flags[name], *EAGER] for name in drafters}
    seen = lab.visit_all("dflash", servers | {"baseline": [*STOCK, target, *EAGER]}, "generate")
    for name in drafters:
        fault, stock = FUSED_NAMES if name == BY_NAME else RAW_WEIGHTS, seen[f"{name}-stock"]
        if fault.present:
            in_drafter = "qwen3_dflash.py" in (lab.logs / f"dflash-{name}-stock.log").read_text()
            yield Claim(f"{name}: stock vLLM dies", "error" in stock and in_drafter, stock)
        else:
            text = f"{name}, stock vLLM: the baseline's tokens"
            yield same_tokens(text, seen["baseline"], stock, [])
        if name in SERVED:
            how = fault.served if SERVED[name] else f"compiled, {fault.served}"
            text = f"{name}, {how}: the baseline's tokens"
            yield same_tokens(text, seen["baseline"], seen[name], fault.cure)


def _naming_its_projections(drafter: Path, copy: Path) -> Path:
    path = shutil.copytree(drafter, copy) / "config.json"
    config = json.loads(path.read_text())
    [group] = config["quantization_config"]["config_groups"].values()
    group["targets"] = [
        rf"re:.*\.{name}_proj$" for name in ("q", "k", "v", "o", "gate", "up", "down")
    ]
    path.write_text(json.dumps(config))
    return copy


def context(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "context"
    with lab.building:
        target = models.qwen3(hidden_size=5120, head_dim=128, num_hidden_layers=3)
    models.save(folder / "target", *target)

    def measure(scheme: str) -> str:
        script = [sys.executable, "-m", "gpu.context_kv", lab.folder, scheme]
        command = (
            [*VMEND, "run", "--patch", PATCH, "--", *script] if RAW_WEIGHTS.present else script
        )
        return lab.run(f"context-{scheme}", command, VLLM_ENABLE_V1_MULTIPROCESSING="0")

    logs = side_by_side(**{scheme: partial(measure, scheme) for scheme in ("bf16", *SCHEMES)})
    for scheme, log in logs.items():
        text = f"{scheme}: context K and V match the dequantized reference"
        if "error" in (seen := result_in(log)):
            yield Claim(text, False, seen)
            continue
        rounds_input = scheme in FP8 and seen["route"] == "per-layer"
        tolerance = FP8_LAYER_TOLERANCE if rounds_input else TOLERANCE
        yield Claim(text, max(seen["k_error"], seen["v_error"]) <= tolerance, seen)
        if scheme != "bf16" and RAW_WEIGHTS.present:
            exact = seen["recovered_error"] <= 0.005
            faster = all(fused < layers for layers, fused in seen["microseconds"].values())
            right = seen["route"] == ("fused" if exact and faster else "per-layer")
            yield Claim(f"{scheme}: the fused route is taken if it is exact and faster", right)
