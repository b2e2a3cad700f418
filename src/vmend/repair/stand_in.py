"""Show a draft to the checker as a cheap folder, so that the real bytes are written only once."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from vmend.checkpoint import Checkpoint
from vmend.deployment import Deployment
from vmend.deployment.words import flag_name, is_flag
from vmend.findings import Finding, Report
from vmend.repair.draft import Draft
from vmend.repair.folder import write_stand_in

_SPECULATIVE_FLAGS = ("speculative-config", "spec-method", "spec-model", "spec-tokens")


class StandIns:
    def __init__(self, source: Checkpoint, scratch: Path) -> None:
        self._source, self._scratch = source, scratch

    @contextmanager
    def of(self, draft: Draft) -> Iterator[str]:
        # A new path each time, since vLLM and transformers cache configs by path.
        parent = tempfile.mkdtemp(dir=self._scratch)
        folder = Path(parent, os.path.basename(os.path.abspath(self._source.name)) or "model")
        try:
            folder.mkdir()
            write_stand_in(draft, self._original, folder)
            yield str(folder)
        finally:
            shutil.rmtree(parent, ignore_errors=True)

    @cached_property
    def _original(self) -> Path:
        return self._source.local_folder(self._scratch)


def pointed_at(deployment: Deployment, model: str) -> Deployment:
    """The same deployment of another folder. MTP flags that name the model follow it."""
    flags, args = deployment.flags, deployment.args
    if flags.uses_head and flags.speculative and "model" in flags.speculative:
        settings = {key: value for key, value in flags.speculative.items() if key != "model"}
        args = (*_without_speculation(args), "--speculative-config", json.dumps(settings))
    return replace(deployment, model=model, args=args)


def relabelled(report: Report, name: str) -> Report:
    """A stand-in's report, speaking of `name` wherever it spoke of the stand-in."""

    def each(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text.replace(report.model, name) for text in texts)

    def reword(finding: Finding) -> Finding:
        remedies = tuple(replace(r, command=each(r.command)) for r in finding.remedies)
        message = finding.message.replace(report.model, name)
        return replace(finding, message=message, notes=each(finding.notes), remedies=remedies)

    return replace(report, model=name, findings=tuple(map(reword, report.findings)))


def _without_speculation(args: tuple[str, ...]) -> Iterator[str]:
    dropping = False
    for word in args:
        if is_flag(word):
            dropping = flag_name(word) in _SPECULATIVE_FLAGS
        if not dropping:
            yield word
