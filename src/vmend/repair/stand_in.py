"""Show a draft to the checker as a cheap folder, so that the real bytes are written only once."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vmend.deployment import Deployment
from vmend.deployment.words import flag_name, is_flag
from vmend.findings import Finding, Report
from vmend.repair.draft import Draft
from vmend.repair.folder import write_stand_in

if TYPE_CHECKING:
    from vmend.verbs.check import Checker

_SPECULATIVE = re.compile("speculative-config|spec-(method|model|tokens)")


@dataclass
class DraftChecker:
    checker: Checker
    deployment: Deployment
    scratch: Path
    untouched: Draft

    def quick(self, draft: Draft) -> Report:
        """For the rounds, which need neither block scales nor a search for patches."""
        return self._check(draft, deep=False, offer_patches=False)

    def full(self, draft: Draft, *, offer_patches: bool | None = None) -> Report:
        """As the checker is set, but block scales are not read where they are only holes."""
        hollow = draft is not self.untouched and (draft.new_shards or not draft.source.folder)
        return self._check(draft, deep=False if hollow else None, offer_patches=offer_patches)

    def _check(self, draft: Draft, **settings: bool | None) -> Report:
        if draft is self.untouched:
            return self.checker.check(self.deployment, **settings)
        # A new path each time, since vLLM and transformers cache configs by path.
        with tempfile.TemporaryDirectory(dir=self.scratch) as parent:
            folder = Path(parent, os.path.basename(os.path.abspath(draft.source.name)) or "model")
            write_stand_in(draft, self._original, folder)
            report = self.checker.check(pointed_at(self.deployment, str(folder)), **settings)
        return _relabelled(report, self.deployment.model.rstrip("/"))

    @cached_property
    def _original(self) -> Path:
        return self.untouched.source.local_folder(self.scratch)


def pointed_at(deployment: Deployment, model: str) -> Deployment:
    """The same deployment of another folder. MTP flags that name the model follow it."""
    flags, args = deployment.flags, deployment.args
    if flags.uses_head and flags.speculative and "model" in flags.speculative:
        settings = {key: value for key, value in flags.speculative.items() if key != "model"}
        others = without_flags(args, _SPECULATIVE.fullmatch)
        args = (*others, "--speculative-config", json.dumps(settings))
    return replace(deployment, model=model, args=args)


def _relabelled(report: Report, name: str) -> Report:
    """A stand-in's report, speaking of `name` wherever it spoke of the stand-in."""

    def each(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text.replace(report.model, name) for text in texts)

    def reword(finding: Finding) -> Finding:
        remedies = tuple(replace(r, command=each(r.command)) for r in finding.remedies)
        message = finding.message.replace(report.model, name)
        return replace(finding, message=message, notes=each(finding.notes), remedies=remedies)

    return replace(report, model=name, findings=tuple(map(reword, report.findings)))


def without_flags(args: Sequence[str], unwanted: Callable[[str], object]) -> Iterator[str]:
    """The words, less the flags whose name is `unwanted` and their values."""
    dropping = False
    for word in args:
        if is_flag(word):
            dropping = bool(unwanted(flag_name(word)))
        if not dropping:
            yield word
