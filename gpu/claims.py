"""What a run must bear out: a fault where this vLLM has it, and the same tokens either way."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from gpu.lab import VMEND

NEAR_TIE = 0.13  # two steps of a BF16 logit between 8 and 16


@dataclass(frozen=True)
class Claim:
    """One statement that a run bears out or not, with what was measured."""

    text: str
    holds: bool
    seen: dict = field(default_factory=dict)


@cache
def patch_statuses() -> dict[str, dict]:
    lines = subprocess.run([*VMEND, "patch", "status", "--json"], stdout=subprocess.PIPE).stdout
    return {status["name"]: status for status in map(json.loads, lines.splitlines())}


@dataclass(frozen=True)
class Fault:
    """The fault that a catalogue entry cures, or that some of its sites do."""

    patch: str
    sites: tuple[str, ...] = ()

    @property
    def states(self) -> set[str]:
        status = patch_statuses()[self.patch]
        by_site = {site["label"]: site["state"] for site in status["sites"]}
        return {by_site[label] for label in self.sites} or {status["state"]}

    @property
    def present(self) -> bool:
        return bool(self.states - {"upstream", "not-applicable"})

    @property
    def cure(self) -> list[str]:
        """The patches that `vmend serve` must choose."""
        return [self.patch] if self.present else []

    @property
    def served(self) -> str:
        return "vmend serve adds the patch" if self.present else "vmend serve adds no patch"


def compare_tokens(baseline: list, other: list) -> dict:
    """How far two greedy runs agree. They may part only where the baseline nearly tied."""
    same, partings = 0, {}
    for prompt, (expected, found) in enumerate(zip(baseline, other, strict=True)):
        for (token, lead), (other_token, _) in zip(expected, found, strict=True):
            if token != other_token:
                partings[prompt] = round(lead, 3)
                break
            same += 1
    agree = all(lead <= NEAR_TIE for lead in partings.values())
    return {"agree": agree, "same": same, "of": sum(map(len, baseline)), "leads": partings}


def same_tokens(text: str, baseline: dict, visit: dict, patches: list[str]) -> Claim:
    """A server has just these patches, and generates what the baseline does."""
    if error := visit.get("error") or baseline.get("error"):
        return Claim(text, False, {"error": error})
    tokens = compare_tokens(baseline["generate"], visit["generate"])
    holds = tokens["agree"] and visit["patches"] == patches
    return Claim(text, holds, {"plan": visit["plan"], "tokens": tokens})


def fault_and_cure(fault: Fault, seen: dict, error: str, twin: str) -> Iterator[Claim]:
    """Judge three visits: `stock` dies of `error` if it has the fault, and `mended` never does."""
    stock, tokens = seen["stock"], f"the tokens of {twin}"
    if fault.present:
        yield Claim("stock vLLM dies", error in stock.get("error", ""), stock)
    else:
        yield same_tokens(f"stock vLLM: {tokens}", seen["twin"], stock, [])
    yield same_tokens(f"{fault.served}: {tokens}", seen["twin"], seen["mended"], fault.cure)
