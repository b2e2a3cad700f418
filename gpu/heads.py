"""draft-head-precision, `vmend graft` and `vmend probe`: a BF16 head on a quantized Qwen3.5."""

from collections.abc import Iterator
from functools import partial

from gpu import models
from gpu.lab import (
    EAGER,
    MENDED,
    QWEN35,
    STOCK,
    VMEND,
    Claim,
    Lab,
    compare_tokens,
    side_by_side,
    speculate,
)

MTP = speculate(method="mtp", num_speculative_tokens=2)
RATE_TOLERANCE = 0.05


def run(lab: Lab) -> Iterator[Claim]:
    folder = lab.folder / "heads"
    with lab.building:
        config, weights, head = models.qwen35()
    excluded = models.QWEN35_EXCLUDED
    donor = models.save(folder / "bf16", config, weights, plain=head)

    def export(name, scheme, excluded=excluded, plain=head):
        return models.save(folder / name, config, weights, scheme, excluded, plain)

    headless = export("headless", "modelopt-nvfp4", plain={})
    listed = export("listed", "modelopt-nvfp4", [*excluded, "mtp*"])
    fp8_listed = export("fp8-listed", "modelopt-fp8", [*excluded, "mtp*"])
    nvfp4, fp8 = export("nvfp4", "modelopt-nvfp4"), export("fp8", "modelopt-fp8")
    grafted = folder / "grafted"
    lab.run("heads-graft", [*VMEND, "graft", headless, "--head-from", donor, "-o", grafted])

    servers = {
        "nvfp4-compiled": [*MENDED, nvfp4, *MTP],  # the slowest goes first
        "baseline": [*STOCK, headless, *EAGER],
        "bf16": [*STOCK, donor, *MTP, *EAGER],
        "listed": [*STOCK, listed, *MTP, *EAGER],
        "headless": [*STOCK, headless, *MTP, *EAGER],
        "grafted": [*STOCK, grafted, *MTP, *EAGER],
        "nvfp4-stock": [*STOCK, nvfp4, *MTP, *EAGER],
        "nvfp4-mended": [*MENDED, nvfp4, *MTP, *EAGER],
        "fp8-listed": [*STOCK, fp8_listed, *MTP, *EAGER],
        "fp8-stock": [*STOCK, fp8, *MTP, *EAGER],
        "fp8-mended": [*MENDED, fp8, *MTP, *EAGER],
    }
    seen = side_by_side(
        **{
            name: partial(lab.visit, f"heads-{name}", [*command, *QWEN35], "generate", "probe")
            for name, command in servers.items()
        }
    )

    stock = seen["nvfp4-stock"]
    yield Claim("NVFP4, head unlisted: stock vLLM dies", "error" in stock, _summary(stock))
    for name, what in (("fp8-stock", "FP8, head unlisted"), ("headless", "no head")):
        failed = seen[name].get("probe", {}).get("exit") == 1
        yield Claim(f"{what}: stock vLLM starts; probe fails it", failed, _summary(seen[name]))
    for name in ("bf16", "listed", "fp8-listed"):
        yield Claim(f"reference, {name}: probe passes", _passes(seen[name]), _summary(seen[name]))
    patch = ["draft-head-precision"]
    yield _like_the_reference("grafted, stock vLLM", seen, "grafted", [])
    yield _like_the_reference("NVFP4, vmend serve", seen, "nvfp4-mended", patch)
    yield _like_the_reference("FP8, vmend serve", seen, "fp8-mended", patch, ("fp8-listed",) * 2)
    compiled = seen["nvfp4-compiled"]
    works = _passes(compiled) and compiled["patches"] == patch and _rate(compiled) > 0.25
    yield Claim("NVFP4, compiled, vmend serve: drafts are accepted", works, _summary(compiled))


def _like_the_reference(
    what: str, seen: dict, name: str, patches: list[str], references=("baseline", "listed")
) -> Claim:
    """The references give the tokens, and the rate of the same head when the config lists it."""
    text, visit = f"{what}: the baseline's tokens, at the BF16 head's rate", seen[name]
    baseline, listed = (seen[reference] for reference in references)
    if not all(map(_passes, (visit, listed, baseline))):
        return Claim(text, False, _summary(visit))
    tokens = compare_tokens(baseline["generate"], visit["generate"])
    same_rate = abs(_rate(visit) - _rate(listed)) <= RATE_TOLERANCE
    holds = tokens["agree"] and same_rate and visit["patches"] == patches
    as_listed = compare_tokens(listed["generate"], visit["generate"])["same"]
    return Claim(text, holds, {**_summary(visit), "tokens": tokens, "same_as_listed": as_listed})


def _passes(visit: dict) -> bool:
    return visit.get("probe", {}).get("exit") == 0


def _rate(visit: dict) -> float:
    return visit["probe"]["acceptance"]["rate"]


def _summary(visit: dict) -> dict:
    if "error" in visit:
        return visit
    acceptance = visit["probe"].get("acceptance") or {}
    return {
        "patches": visit["patches"],
        "probe": visit["probe"]["exit"],
        "drafts": acceptance.get("drafts"),
        "by_position": [round(rate, 3) for rate in acceptance.get("by_position", ())],
    }
