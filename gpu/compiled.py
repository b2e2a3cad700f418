"""The overlay under torch.compile: it reaches the engine core, and no stale graph is reused."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpu import models
from gpu.claims import Claim, compare_tokens
from gpu.lab import STOCK, VMEND, Lab, side_by_side

PATCHED = [*VMEND, "run", "--patch", Path(__file__).with_name("negate-mlp.patch"), "--", *STOCK]
COMMANDS = {"off": STOCK, "on": PATCHED}


def run(lab: Lab) -> Iterator[Claim]:
    with lab.building:
        model = models.save(lab.folder / "compiled" / "model", *models.qwen3())
    # Each sequence has a cache of its own, so its first start shows what the code really computes.
    orders = {"off-on": ("off", "on"), "on-off": ("on", "off"), "on-on": ("on", "on")}
    seen = side_by_side(
        **{name: partial(_start_in_turn, lab, model, name, order) for name, order in orders.items()}
    )
    off, on = seen["off-on"][0], seen["on-off"][0]
    tokens = compare_tokens(off["generate"], on["generate"])
    changed = not tokens["agree"] and off["compiled"] and on["compiled"]
    yield Claim("a patch changes what the engine core's graph computes", changed, tokens)
    for name, fresh in (("off-on", on), ("on-off", off)):
        tokens = compare_tokens(fresh["generate"], seen[name][1]["generate"])
        yield Claim(f"{name}, in one cache: the tokens of a fresh start", tokens["agree"], tokens)
    again = seen["on-on"][1]
    tokens = compare_tokens(on["generate"], again["generate"])
    figures = {**tokens, "compiled": again["compiled"], "traced": again["traced"]}
    reused = tokens["agree"] and not again["compiled"]
    yield Claim("on-on: the patched graph is reused", reused, figures)


def _start_in_turn(lab: Lab, model: Path, name: str, order: tuple[str, ...]) -> list[dict]:
    cache, visits = lab.folder / "compiled" / name, []
    for turn, state in enumerate(order):
        command = [*COMMANDS[state], model]
        with lab.serve(f"compiled-{name}-{turn}", command, VLLM_CACHE_ROOT=str(cache)) as server:
            log = server.log.read_text()
            visit = {"compiled": "Compiling a graph" in log, "traced": "Dynamo bytecode" in log}
            visits.append({**visit, "generate": server.generate()})
    return visits
