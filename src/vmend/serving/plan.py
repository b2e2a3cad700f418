"""Choose the fewest patches with which a deployment serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from vmend.catalog.subject import Subject
from vmend.checking.opening import open_drafter, open_target
from vmend.deployment import Deployment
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
    subject = open_subject(deployment)

    def check(entries: tuple[str, ...]) -> Report:
        python, patched = str(engine.python), [*patches, *entries]
        with Checker(vllm=python, gpu=gpu, patches=patched, offer_patches=False) as checker:
            return checker.check(deployment)

    return choose_patches(check, subject, engine.package, patches)


def open_subject(deployment: Deployment) -> Subject:
    return Subject(open_target(deployment), deployment.flags, open_drafter(deployment))


def choose_patches(check: Check, subject: Subject, package: Path, own: Sequence[str] = ()) -> Plan:
    """`own` are the user's patches, which `check` always applies."""
    given = [patch.name for patch in load_patches(own)]
    check = cache(check)
    target, flags, drafter = subject.target, subject.flags, subject.drafter

    def usable(names: Sequence[str], taken: Sequence[str]) -> tuple[str, ...]:
        """An entry gives way to a patch of the user's that changes the same lines."""
        new = [name for name in names if name not in (*given, *taken)]
        return tuple(conditions.unfixed(new, package, after=own))

    # One fault can hide the next, so look again after each round of patches.
    tried: tuple[str, ...] = ()
    while not _unrehearsed(report := check(tried)) and (
        more := usable(conditions.candidates(report.findings, target, flags, drafter), tried)
    ):
        tried += more
    proven = _fewest(check, tried)
    report = check(proven)

    choices = [Choice(name, "user", "asked for with --patch") for name in given]
    choices += [Choice(name, "rehearsal", _cured(check, proven, name)) for name in proven]
    for fault in conditions.runtime_faults(target, flags, package, [*given, *proven], drafter):
        cures = usable([remedy.patch for remedy in fault.remedies if remedy.patch], ())
        choices += [Choice(name, "runtime-fault", fault.message) for name in cures]
    if report.verdict == "unknown" or "unknown" in report.stages.values():
        presumed = usable(conditions.needed(subject), [c.name for c in choices])
        why = "the model and flags call for it, and the rehearsal could not tell"
        choices += [Choice(name, "condition", why) for name in presumed]
    left = [each for each in report.findings if not _handled(each, choices, report, subject)]
    return Plan(tuple(choices), replace(report, findings=tuple(left)), tuple(own))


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


def _handled(finding: Finding, choices: Sequence[Choice], report: Report, subject: Subject) -> bool:
    if finding.code == "runtime-fault":
        return any(remedy.patch == choice.name for remedy in finding.remedies for choice in choices)
    # With no rehearsal to prove it, a patch is trusted with the errors that look like its fault.
    entries = conditions.conditions()
    return _unrehearsed(report) and any(
        entries[choice.name].may_cure(finding, subject)
        for choice in choices
        if choice.name in entries
    )


def _unrehearsed(report: Report) -> bool:
    return "unknown" in report.stages.values() and report.stages["load"] in ("unknown", "skipped")


def _errors(report: Report) -> dict[tuple[object, ...], Finding]:
    return {(error.code, error.role, error.effect, error.tensors): error for error in report.errors}


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)
