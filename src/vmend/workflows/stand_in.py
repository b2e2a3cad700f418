"""Check an edited checkpoint as a sparse folder, so that the real bytes are written only once."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from vmend.checkpoint.sparse_copy import local_folder
from vmend.deployment import Deployment
from vmend.deployment.flags import SPECULATIVE_FLAGS
from vmend.repair.edited import EditedCheckpoint
from vmend.repair.writer.folder import write_stand_in
from vmend.report import Finding, Report
from vmend.rules.subject import Subject
from vmend.workflows.check import check_with
from vmend.workflows.checker import Checker


@dataclass
class StandIns:
    checker: Checker
    subject: Subject
    scratch: Path
    untouched: EditedCheckpoint

    def quick(self, edited: EditedCheckpoint) -> Report:
        """For the rounds of repairs, which need neither block scales nor a search for patches."""
        return self._check(edited, deep=False, offer_patches=False)

    def full(self, edited: EditedCheckpoint, *, offer_patches: bool | None = None) -> Report:
        """With the checker's settings, except that a sparse shard's block scales are not read."""
        sparse = edited is not self.untouched and (edited.new_shards or not edited.source.folder)
        return self._check(edited, deep=False if sparse else None, offer_patches=offer_patches)

    def _check(
        self, edited: EditedCheckpoint, *, deep: bool | None, offer_patches: bool | None
    ) -> Report:
        check = partial(check_with, self.checker, deep=deep, offer_patches=offer_patches)
        if edited is self.untouched:
            return check(self.subject.deployment)
        # A new path each time, since vLLM and transformers cache configs by path.
        with tempfile.TemporaryDirectory(dir=self.scratch) as parent:
            folder = Path(parent, os.path.basename(os.path.abspath(edited.source.name)) or "model")
            write_stand_in(edited, self._original, folder)
            report = check(pointed_at(self.subject.deployment, str(folder)))
        return _relabelled(report, self.subject.deployment.model.rstrip("/"))

    @cached_property
    def _original(self) -> Path:
        return local_folder(self.untouched.source, self.scratch)


def pointed_at(deployment: Deployment, model: str) -> Deployment:
    """The same deployment with another folder, also in MTP flags that name the model."""
    flags = deployment.flags
    if flags.uses_head and flags.speculative and "model" in flags.speculative:
        settings = {key: value for key, value in flags.speculative.items() if key != "model"}
        others = dict.fromkeys(SPECULATIVE_FLAGS)
        deployment = deployment.with_flags({**others, "speculative-config": json.dumps(settings)})
    return replace(deployment, model=model)


def _relabelled(report: Report, name: str) -> Report:
    """A stand-in's report, with `name` in place of the stand-in's path."""

    def each(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text.replace(report.model, name) for text in texts)

    def reword(finding: Finding) -> Finding:
        remedies = tuple(replace(r, command=each(r.command)) for r in finding.remedies)
        message = finding.message.replace(report.model, name)
        return replace(finding, message=message, notes=each(finding.notes), remedies=remedies)

    return replace(report, model=name, findings=tuple(map(reword, report.findings)))
