"""`check`: what vLLM will do with a checkpoint and its flags, and why."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from vmend.cards import choose_card
from vmend.checking.files import Files, read_files
from vmend.deployment import Deployment
from vmend.errors import NoEngineError, RefusedError
from vmend.findings import STAGES, Finding, Remedy, Report, StageState
from vmend.repair import offer

if TYPE_CHECKING:
    from vmend.checking.stage import Rehearsers
    from vmend.engine import Engine

_NEVER_CHECKED = ("GPU kernels", "memory use")


def check(
    model: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    vllm: str | os.PathLike[str] | None = None,
    gpu: str | None = None,
    static: bool = False,
    deep: bool = False,
    patches: Sequence[str | os.PathLike[str]] = (),
) -> Report:
    """Check `model` as `vllm serve model *args` would meet it. The keywords are the CLI's flags."""
    deployment = Deployment(os.fspath(model), tuple(args))
    spec, refs = vllm and os.fspath(vllm), [os.fspath(patch) for patch in patches]
    with Checker(vllm=spec or None, gpu=gpu, static=static, deep=deep, patches=refs) as checker:
        return checker.check(deployment)


class Checker:
    """Checks any number of deployments against one vLLM and one card, importing vLLM once."""

    def __init__(
        self,
        *,
        vllm: str | None = None,
        gpu: str | None = None,
        static: bool = False,
        deep: bool = False,
        patches: Sequence[str] = (),
        offer_patches: bool = True,
    ) -> None:
        self.card = choose_card(gpu)
        self.engine: Engine | None = None
        self._static, self._deep, self._offer_patches = static, deep, offer_patches
        # Our own flags, for the commands that a report suggests.
        self._options = [*(("--vllm", vllm) if vllm else ()), *(("--gpu", gpu) if gpu else ())]
        self._patches = tuple(patches)
        self._patch_names = _names_of(patches)
        self._rehearsers: Rehearsers | None = None
        self._no_engine = ""
        if not static:
            self._find_engine(vllm)

    def __enter__(self) -> Checker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._rehearsers:
            self._rehearsers.close()

    def check(
        self, deployment: Deployment, *, deep: bool | None = None, offer_patches: bool | None = None
    ) -> Report:
        if self._rehearsers:
            self._rehearsers.get(deployment.env)  # vLLM is imported while we read the files
        deep = self._deep if deep is None else deep
        files = read_files(deployment, self.card, deep=deep)
        report = self._report_on_files(files)
        if self._rehearsers and not files.unsupported and not files.would_hang_vllm:
            patching = self._offer_patches if offer_patches is None else offer_patches
            report = self._rehearsed(report, files, self._rehearsers, patching)
        states = report.stages.items()
        unchecked = [f"the {name} stage" for name, state in states if state == "unknown"]
        if report.stages["config"] in ("unknown", "skipped"):
            unchecked = ["what vLLM does with these files"]
        if not deep and any(each and each.quantization for each in (files.target, files.drafter)):
            unchecked.append("block scales (--deep reads them)")
        return replace(
            report,
            findings=tuple(self._with_repair(finding, files) for finding in report.findings),
            not_checked=(*unchecked, *report.not_checked, *_NEVER_CHECKED),
        )

    def _find_engine(self, vllm: str | None) -> None:
        from vmend.checking.stage import Rehearsers
        from vmend.engine import find_engine

        try:
            self.engine = find_engine(vllm)
        except NoEngineError as error:
            self._no_engine = str(error)
        else:
            self._rehearsers = Rehearsers(self.engine, self.card, self._patches)

    def _report_on_files(self, files: Files) -> Report:
        findings = [*files.findings]
        if self._no_engine:
            remedy = Remedy("package", self._no_engine)
            message = "only the files were checked, since no vLLM is at hand"
            findings.append(
                Finding("not-rehearsed", "warning", message, (), (remedy,), "environment")
            )
        rest: StageState = "skipped" if self._static or files.would_hang_vllm else "unknown"
        return Report(
            model=files.deployment.model,
            args=files.deployment.args,
            stages={**dict.fromkeys(STAGES, rest), "files": _files_state(files, files.findings)},
            findings=tuple(findings),
            vllm=self.engine.version if self.engine else None,
            gpu=self.card.capability,
            gpu_name=self.card.name,
            gpu_source=self.card.source,
            revision=files.target.revision,
            patches=self._patch_names if self.engine else (),
            static=self._static,
        )

    def _rehearsed(
        self, report: Report, files: Files, rehearsers: Rehearsers, offer_patches: bool
    ) -> Report:
        from vmend.checking import trials
        from vmend.checking.stage import staged
        from vmend.serving.conditions import runtime_faults

        deployment, engine = files.deployment, rehearsers.engine
        with staged(rehearsers, files) as stage:
            # What the files show foretells the patch to try, so its import can start now.
            for name in trials.worth_trying(stage, files.findings) if offer_patches else ():
                with suppress(RefusedError):
                    rehearsers.get(deployment.env, [name])
            diagnosis = stage.rehearse(f"Rehearsing on vLLM {engine.version}")
            found = trials.blame_the_split(stage, diagnosis.of_rehearsal)
            found = trials.blame_the_backend(stage, trials.blame_the_flags(stage, found))
            found = [*diagnosis.of_files, *found]
            if offer_patches:
                found = trials.offer_patches(stage, found, self._options)
        found += runtime_faults(
            files.target, deployment.flags, engine.package, self._patch_names, files.drafter
        )
        return replace(
            report,
            stages={"files": _files_state(files, diagnosis.of_files), **diagnosis.stages},
            findings=tuple(found),
            ranks=diagnosis.ranks,
            not_checked=tuple(diagnosis.left_out),
        )

    def _with_repair(self, finding: Finding, files: Files) -> Finding:
        repair = offer(finding, files.checkpoint_of(finding), files.deployment, self._options)
        return replace(finding, remedies=(repair, *finding.remedies)) if repair else finding


def _names_of(patches: Sequence[str]) -> tuple[str, ...]:
    if not patches:
        return ()
    from vmend.patching import load_patches

    return tuple(patch.name for patch in load_patches(patches))


def _files_state(files: Files, findings: Sequence[Finding]) -> StageState:
    if any(finding.severity == "error" for finding in findings):
        return "failed"
    return "unknown" if files.unsupported else "passed"
