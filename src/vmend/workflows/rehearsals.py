"""The part of a Checker that needs vLLM: its worker processes, and what they report."""

import os
from dataclasses import replace
from pathlib import Path

from vmend.checkpoint.sparse_copy import local_folder
from vmend.deployment import Deployment
from vmend.installs import find_install
from vmend.knowledge.cards import Card
from vmend.patching import load_patches, overlay_environment
from vmend.patching.baking import baked_names
from vmend.rehearsal.client import Rehearser
from vmend.rehearsal.protocol import Request
from vmend.report.finding import Typed
from vmend.rules.diagnosis import Diagnosis, diagnose
from vmend.rules.subject import Subject
from vmend.workflows.adapters import adapter_folders

_MOST_KEPT = 6  # each holds an imported vLLM, at about 1 GB


class Rehearsals:
    def __init__(self, spec: str | None, card: Card) -> None:
        self.vllm, self._card = find_install(spec), card
        self.baked = baked_names(self.vllm.package)
        self._workers: dict[object, Rehearser] = {}

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def start(self, deployment: Deployment, patches: tuple[str, ...]) -> Rehearser:
        """Patches and environment variables act at import time, so each set has its own process.

        It imports vLLM in the background.
        """
        key = frozenset(deployment.env.items()), patches
        worker = self._workers.pop(key, None)
        if worker is None:
            environment = {**os.environ, **deployment.env}
            environment = overlay_environment(load_patches(patches), self.vllm.package, environment)
            worker = Rehearser(self.vllm, self._card, environment)
        self._workers[key] = worker
        if len(self._workers) > _MOST_KEPT:
            self._workers.pop(next(iter(self._workers))).close()
        return worker

    def run(
        self, subject: Subject, of_files: list[Typed], scratch: Path, spare_bytes: int = 0
    ) -> Diagnosis:
        worker = self.start(subject.deployment, subject.patches)
        request = replace(_request(subject, scratch), spare_bytes=spare_bytes)
        return diagnose(worker.rehearse(request), of_files, subject)


def _request(subject: Subject, scratch: Path) -> Request:
    """The rehearsal has no network, so a checkpoint on the Hub gets a sparse local copy."""
    deployment = subject.deployment
    base = Path(deployment.base or ".").absolute()
    # vLLM infers settings from a model's name, so a path stays as the user spelled it.
    folders = {
        each.name: each.name
        if os.path.exists(base / each.name)
        else str(local_folder(each, scratch))
        for each in subject.checkpoints
    }
    folders |= adapter_folders(deployment, scratch)
    return Request(folders[deployment.model], [*deployment.args], str(base), folders)
