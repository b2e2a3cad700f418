"""Repair and check in turn, until nothing that can be repaired is left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from vmend.checkpoint import Checkpoint
from vmend.errors import RefusedError
from vmend.findings import Finding, Report
from vmend.repair import activation_scales, configs, exclusions, fused_scales, structure
from vmend.repair.draft import Draft
from vmend.repair.head import graft_head, needs_head, refuse_donor
from vmend.repair.offers import (
    DESCRIPTIONS,
    LOSSY,
    Kind,
    is_about_drafter,
    is_broken_head,
    kinds_of_repair,
    may_be_undeclared,
)
from vmend.repair.result import Repair
from vmend.repair.stand_in import DraftChecker

_UNITS: dict[Kind, Callable[[Draft, Finding], tuple[Draft, Repair]]] = {
    "reencode": configs.reencode,
    "unhide-settings": configs.unhide_settings,
    "clean-exclusions": configs.clean_exclusions,
    "rebuild-index": structure.rebuild_index,
    "drop-duplicates": structure.drop_duplicates,
    "strip-prefix": structure.strip_prefix,
    "exclude": exclusions.exclude,
    "include": exclusions.include,
    "replace-scales": activation_scales.replace_scales,
    "unify-scales": fused_scales.unify_scales,
}
_ORDER = [*DESCRIPTIONS]
_MAX_FOLLOW_UPS = 3

Symptom = tuple[str, str]  # a code, and a tensor or file that has it


class State(NamedTuple):
    draft: Draft
    report: Report
    repairs: tuple[Repair, ...] = ()

    @property
    def grafted(self) -> bool:
        return any(repair.kind == "graft-head" for repair in self.repairs)


class Step(NamedTuple):
    kind: Kind
    finding: Finding | None  # a head is grafted on request, with or without one

    @property
    def key(self) -> object:
        if self.kind == "graft-head" or self.finding is None:
            return self.kind
        return self.kind, symptoms(self.finding)


@dataclass
class Rounds:
    drafts: DraftChecker
    donor: Checkpoint | None = None
    lossy: bool = False
    # Why each finding was not repaired, by its symptoms.
    declined: dict[frozenset[Symptom], str] = field(default_factory=dict)
    _tried: set[object] = field(default_factory=set)

    def run(self, draft: Draft) -> State:
        state = self._settle(State(draft, self.drafts.quick(draft)), frozenset(), 0)
        if self.donor and not state.grafted and self._has_bad_block_scales(draft):
            state = self._settle(self._attempt(state, Step("graft-head", None), 0), frozenset(), 0)
        if self.donor and state.grafted:
            # The loader sees what the headers cannot.
            broken = (f for f in self._own(state.report) if is_broken_head(f, state.draft.head))
            misfits = (f for f in broken if f.code != "bad-scale")
            refuse_donor(self.donor, (f"{f.message} ({f.tensors[0]})" for f in misfits))
        return state

    def _has_bad_block_scales(self, draft: Draft) -> bool:
        """In the head. The rounds do not read block scales, even under `--deep`."""
        head = draft.head
        if head is None or not any(is_so and head.owns(m) for m, is_so in draft.stored.items()):
            return False
        found = self._own(self.drafts.full(draft, offer_patches=False))
        return any(f.code == "bad-scale" and is_broken_head(f, head) for f in found)

    def _settle(self, state: State, known: frozenset[Symptom], depth: int) -> State:
        """Take every step that helps, but none for symptoms that are `known`."""
        while step := self._next_step(state, known, depth):
            self._tried.add(step.key)
            state = self._attempt(state, step, depth)
        return state

    def _next_step(self, state: State, known: frozenset[Symptom], depth: int) -> Step | None:
        steps = sorted(self._steps(state, known, depth), key=lambda step: _ORDER.index(step.kind))
        return next((step for step in steps if step.key not in self._tried), None)

    def _steps(self, state: State, known: frozenset[Symptom], depth: int) -> Iterator[Step]:
        draft, deployment = state.draft, self.drafts.deployment
        may_graft = self.donor is not None and depth == 0 and "graft-head" not in self._tried
        if may_graft and needs_head(draft):
            yield Step("graft-head", None)
        for finding in self._own(state.report):
            if finding.severity == "note" or symptoms(finding) <= known:
                continue
            if self.donor and may_be_undeclared(finding, draft.head, deployment):
                yield Step("declare-head", finding)  # the donor has the per-layer values
            for kind in kinds_of_repair(finding, draft, deployment, bool(draft.unread)):
                if (self.lossy or kind not in LOSSY) and (may_graft or kind != "graft-head"):
                    yield Step(kind, finding)

    def _attempt(self, state: State, step: Step, depth: int) -> State:
        if step.kind == "graft-head" or step.finding is None:
            assert self.donor is not None
            self._tried.add(step.key)
            return self._after(state, *graft_head(state.draft, self.donor))
        try:
            draft, repair = self._repair(state.draft, step.kind, step.finding)
            trial = self._after(state, draft, repair)
            if step.kind == "exclude" and symptoms(step.finding) <= _all_symptoms(trial.report):
                # Some models know no shards. Asked again, a format adds the fused names.
                with suppress(RefusedError):
                    trial = self._after(state, exclusions.exclude(draft, step.finding)[0], repair)
        except RefusedError as error:
            if step.kind != "declare-head":  # that was only a guess at the cause
                self.declined[symptoms(step.finding)] = str(error)
            return state
        if _harm(state.report, trial.report) and depth < _MAX_FOLLOW_UPS:
            # A repair may uncover a fault that the next one cures, so the two are judged together.
            tried = set(self._tried)
            trial = self._settle(trial, _all_symptoms(state.report), depth + 1)
            self._tried = tried
        if harm := _harm(state.report, trial.report):
            reason = f"a rehearsal of the repair gave a new error: {harm.message}"
        elif symptoms(step.finding) <= _all_symptoms(trial.report):
            reason = f"a rehearsal showed that it does not help to {trial.repairs[-1].description}"
        else:
            return trial
        self.declined[symptoms(step.finding)] = reason
        return state

    def _repair(self, draft: Draft, kind: Kind, finding: Finding) -> tuple[Draft, Repair]:
        if kind == "declare-head":
            return configs.declare_head(draft, self.donor)
        return _UNITS[kind](draft, finding)

    def _after(self, state: State, draft: Draft, repair: Repair) -> State:
        return State(draft, self.drafts.quick(draft), (*state.repairs, repair))

    def _own(self, report: Report) -> Iterator[Finding]:
        return (f for f in report.findings if not is_about_drafter(f, self.drafts.deployment))


def symptoms(finding: Finding) -> frozenset[Symptom]:
    """What identifies a finding from one check to the next. Its wording may change."""
    subjects = finding.tensors or (finding.file or "",)
    return frozenset((finding.code, subject) for subject in subjects)


def _all_symptoms(report: Report) -> frozenset[Symptom]:
    return frozenset().union(*map(symptoms, report.findings))


def _harm(before: Report, after: Report) -> Finding | None:
    """A new error by which `after` is worse. One that was only hidden before does not count."""
    if _reach(after) > _reach(before):
        return None
    old, now = (frozenset().union(*map(symptoms, r.errors)) for r in (before, after))
    new = [error for error in after.errors if not symptoms(error) <= old]
    crashes_now = after.verdict == "crashes" != before.verdict
    return new[0] if new and (crashes_now or len(now) >= len(old)) else None


def _reach(report: Report) -> int:
    return sum(state in ("passed", "failed") for state in report.stages.values())
