"""Choose the fewest patches with which a deployment serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from vmend.checkpoint import Checkpoint, open_checkpoint
from vmend.deployment import Deployment, Flags
from vmend.engine import Engine
from vmend.findings import Finding, Report
from vmend.patching import load_patches
from vmend.serving import conditions
from vmend.verbs.check import Checker

# Checks the deployment with these catalogue entries switched on.
Check = Callable[[tuple[str, ...]], Report]


@dataclass(frozen=True)
class Choice:
    """A patch, and why it is switched on."""

    name: str
    basis: Literal["user", "rehearsal", "runtime-fault", "condition"]
    why: str


@dataclass(frozen=True)
class Plan:
    choices: tuple[Choice, ...]
    report: Report  # what is still wrong with those patches on
    given: tuple[str, ...] = ()  # the user's own patches, as they named them

    @property
    def patches(self) -> list[str]:
        return [*self.given, *(choice.name for choice in self.choices if choice.basis != "user")]

    def to_dict(self) -> dict[str, Any]:
        patches = [dict(vars(choice)) for choice in self.choices]
        return {"schema": 1, "patches": patches, "report": self.report.to_dict()}


def plan_serving(
    deployment: Deployment, engine: Engine, *, gpu: str | None = None, patches: Sequence[str] = ()
) -> Plan:
    given = [patch.name for patch in load_patches(patches)]
    flags = deployment.flags
    checkpoint = open_checkpoint(deployment.model, base=deployment.base, revision=flags.revision)

    def check(entries: tuple[str, ...]) -> Report:
        python, patched = str(engine.python), [*patches, *entries]
        with Checker(vllm=python, gpu=gpu, patches=patched, offer_patches=False) as checker:
            return checker.check(deployment)

    plan = choose_patches(check, checkpoint, flags, engine.package, given)
    return replace(plan, given=tuple(patches))


def choose_patches(
    check: Check, checkpoint: Checkpoint, flags: Flags, package: Path, given: Sequence[str] = ()
) -> Plan:
    """`given` names the user's own patches, which `check` always applies."""
    check = cache(check)

    def usable(names: Sequence[str], taken: Sequence[str]) -> tuple[str, ...]:
        return tuple(conditions.unfixed([n for n in names if n not in (*given, *taken)], package))

    # One fault can hide the next, so look again after each round of patches.
    tried: tuple[str, ...] = ()
    while not _unrehearsed(report := check(tried)) and (
        more := usable(conditions.candidates(report.findings, checkpoint, flags), tried)
    ):
        tried += more
    proven = _fewest(check, tried)
    report = check(proven)

    choices = [Choice(name, "user", "asked for with --patch") for name in given]
    choices += [Choice(name, "rehearsal", _cured(check, proven, name)) for name in proven]
    for fault in conditions.runtime_faults(checkpoint, flags, package, [*given, *proven]):
        choices += [
            Choice(r.patch, "runtime-fault", fault.message) for r in fault.remedies if r.patch
        ]
    if report.verdict == "unknown" or "unknown" in report.stages.values():
        presumed = usable(conditions.needed(checkpoint, flags), [c.name for c in choices])
        why = "the model and flags call for it, and the rehearsal could not tell"
        choices += [Choice(name, "condition", why) for name in presumed]
    left = [finding for finding in report.findings if not _handled(finding, choices, report)]
    return Plan(tuple(choices), replace(report, findings=tuple(left)))


def _fewest(check: Check, names: tuple[str, ...]) -> tuple[str, ...]:
    """Leave out each patch without which the outcome is the same."""
    best = _errors(check(names))
    for name in names:
        if _errors(check(others := _without(names, name))).keys() == best.keys():
            names = others
    return names


def _cured(check: Check, names: tuple[str, ...], name: str) -> str:
    before, after = _errors(check(_without(names, name))), _errors(check(names))
    cured = [f"{error.code}: {error.message}" for key, error in before.items() if key not in after]
    return "cures " + "; ".join(cured) if cured else "lets the rehearsal go further"


def _handled(finding: Finding, choices: Sequence[Choice], report: Report) -> bool:
    if finding.code == "runtime-fault":
        return any(remedy.patch == choice.name for remedy in finding.remedies for choice in choices)
    # With no rehearsal to prove it, a patch is trusted with the errors that look like its fault.
    entries = conditions.conditions()
    return _unrehearsed(report) and any(
        entries[choice.name].may_cure(finding) for choice in choices if choice.name in entries
    )


def _unrehearsed(report: Report) -> bool:
    return "unknown" in report.stages.values() and report.stages["load"] in ("unknown", "skipped")


def _errors(report: Report) -> dict[tuple[object, ...], Finding]:
    return {(error.code, error.role, error.effect, error.tensors): error for error in report.errors}


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)
