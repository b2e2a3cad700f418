"""Rehearse a deployment, as it is or with changes, in a vLLM that is imported only once."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from vmend import progress
from vmend.cards import Card
from vmend.checking.files import Files
from vmend.checkpoint import Checkpoint
from vmend.diagnosis import Case, Diagnosis, diagnose
from vmend.engine import Engine
from vmend.engine.rehearser import Rehearser
from vmend.ledger import Request

_MOST_KEPT = 6  # each holds an imported vLLM, at about 1 GB


class Rehearsers:
    """Patches and environment variables act at import time, so each set has its own process."""

    def __init__(self, engine: Engine, card: Card, patches: Sequence[str]) -> None:
        self.engine, self.card, self.patches = engine, card, tuple(patches)
        self._running: dict[Any, Rehearser] = {}

    def get(self, env: Mapping[str, str], extra_patches: Sequence[str] = ()) -> Rehearser:
        key = frozenset(env.items()), tuple(extra_patches)
        rehearser = self._running.pop(key, None) or self._start(env, extra_patches)
        self._running[key] = rehearser
        if len(self._running) > _MOST_KEPT:
            self._running.pop(next(iter(self._running))).close()
        return rehearser

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def _start(self, env: Mapping[str, str], extra_patches: Sequence[str]) -> Rehearser:
        environment = {**os.environ, **env}
        if refs := [*self.patches, *extra_patches]:
            from vmend.patching import load_patches, overlay_environment

            environment = overlay_environment(load_patches(refs), self.engine.package, environment)
        return Rehearser(self.engine, self.card, environment)


class Stage:
    """One deployment, ready to be rehearsed any number of times."""

    def __init__(self, rehearsers: Rehearsers, files: Files, request: Request) -> None:
        engine = rehearsers.engine
        self.rehearsers, self.files, self._request = rehearsers, files, request
        self._case = Case(
            files.target, files.drafter, rehearsers.card, engine.version, _installer(engine)
        )

    def rehearse(self, doing: str, *, patches: Sequence[str] = (), **changes: Any) -> Diagnosis:
        rehearser = self.rehearsers.get(self.files.deployment.env, patches)
        with progress.task(doing):
            ledgers = rehearser.rehearse(replace(self._request, **changes))
        return diagnose(ledgers, self.files.findings, self._case)


@contextmanager
def staged(rehearsers: Rehearsers, files: Files) -> Iterator[Stage]:
    """The rehearsal has no network, so what is on the Hub gets a hollow local copy."""
    deployment = files.deployment
    base = Path(deployment.base or ".").absolute()
    with tempfile.TemporaryDirectory(prefix="vmend-") as scratch:

        def local(checkpoint: Checkpoint, role: str) -> str:
            # vLLM reads meaning into names, so a path stays as the user spelled it.
            if os.path.exists(base / checkpoint.name):
                return checkpoint.name
            Path(scratch, role).mkdir()
            return str(checkpoint.local_folder(Path(scratch, role)))

        model = local(files.target, "target")
        folders = {deployment.model: model}
        if files.drafter and files.drafter.name not in folders:
            folders[files.drafter.name] = local(files.drafter, "drafter")
        yield Stage(rehearsers, files, Request(model, [*deployment.args], str(base), folders))


def _installer(engine: Engine) -> tuple[str, ...]:
    if (engine.package.parent / "pip").is_dir():
        return str(engine.python), "-m", "pip", "install"
    return "uv", "pip", "install", "--python", str(engine.python)
