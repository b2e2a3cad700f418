"""Check the entries of a batch or a compose file: one report each, whatever goes wrong."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from vmend.deployment.entries import Entry
from vmend.errors import RefusedError, VmendError
from vmend.report import Fault, Remedy, Report, Stage, StageState, codes
from vmend.workflows.check import check_with, hide_secrets
from vmend.workflows.checker import Checker
from vmend.workflows.scope import Baseline


@dataclass(frozen=True)
class Outcome:
    entry: Entry
    report: Report

    def exit_status(self, *, strict: bool) -> int:
        unresolved = any(
            isinstance(finding, codes.ComposeUnresolved) for finding in self.report.findings
        )
        return self.report.exit_status(strict=strict) or (3 if strict and unresolved else 0)

    def to_dict(self) -> dict[str, Any]:
        if self.entry.service is None:
            return self.report.to_dict()
        return {**self.report.to_dict(), "service": self.entry.service, "image": self.entry.image}


def check_entries(
    entries: Sequence[Entry],
    *,
    vllm: str | None,
    gpu: str | None,
    static: bool,
    deep: bool,
    patches: Sequence[str],
    keep_going: bool,
    baseline: Baseline | None = None,
) -> Generator[Outcome, None, None]:
    """With `keep_going`, an entry that cannot be read is an `unknown` report, not an error."""
    checkers: dict[str | None, Checker] = {}
    with ExitStack() as stack:
        for entry in entries:
            spec = vllm if vllm is not None or static else _vllm_of_image(entry)
            if spec not in checkers:
                checker = Checker(vllm=spec, gpu=gpu, static=static, deep=deep, patches=patches)
                checkers[spec] = stack.enter_context(checker)
            if keep_going:
                report = _check_or_explain(checkers[spec], entry, baseline)
            else:
                report = check_with(checkers[spec], entry.deployment, baseline=baseline)
            report = _with_mistakes(report, entry)
            yield Outcome(
                entry, _with_unresolved(report, entry, may_stand_in=vllm is None and not static)
            )


def _vllm_of_image(entry: Entry) -> str | None:
    if entry.release is None:
        return None
    from vmend.installs.find import install_at_hand  # noqa: PLC0415 (--static skips it)

    vllm = install_at_hand(entry.release)
    return str(vllm.python) if vllm else None


def _check_or_explain(checker: Checker, entry: Entry, baseline: Baseline | None) -> Report:
    problem = entry.problem
    fault: Fault = "flag"
    if problem is None:
        try:
            return check_with(checker, entry.deployment, baseline=baseline)
        except RefusedError:  # concerns all entries, so it ends the batch
            raise
        except (VmendError, OSError) as error:
            problem, fault = str(error), "checkpoint"
        except Exception as error:
            if os.environ.get("VMEND_DEBUG") == "1":
                raise
            problem, fault = f"vmend failed unexpectedly ({error!r})", "vmend"
    report = checker.blank_report(entry.deployment)
    finding = codes.UnreadableEntry(problem, severity="warning", fault=fault)
    report = replace(report, stages={**report.stages, Stage.FILES: "unknown"}, findings=(finding,))
    return hide_secrets(report, entry.deployment.command)


def _with_mistakes(report: Report, entry: Entry) -> Report:
    if not entry.mistakes:
        return report
    stages: dict[str, StageState] = {**report.stages, Stage.CONFIG: "failed"}
    return replace(report, findings=(*entry.mistakes, *report.findings), stages=stages)


def _with_unresolved(report: Report, entry: Entry, *, may_stand_in: bool) -> Report:
    notes = list(entry.unresolved)
    remedies = []
    if entry.service and may_stand_in and not entry.problem:
        used = f"vLLM {report.vllm} stood in for it" if report.vllm else "no vLLM is at hand"
        if entry.release is None:
            notes.append(f"the image ({entry.image or 'built here'}) names no release; {used}")
        elif entry.release != (report.vllm or "").partition("+")[0]:
            notes.append(f"the image has vLLM {entry.release}, which is not installed; {used}")
            remedies.append(Remedy("flag", f"add `--vllm {entry.release}` to install it, once"))
    if not notes:
        return report
    message = f"service {entry.service} could not be reproduced exactly"
    finding = codes.ComposeUnresolved(
        message,
        severity="warning",
        remedies=tuple(remedies),
        fault="environment",
        notes=tuple(notes),
    )
    return replace(report, findings=(*report.findings, finding))
