"""Check the entries of a batch or a compose file: one report each, whatever goes wrong."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vmend.deployment.entries import Entry
from vmend.errors import RefusedError, VmendError
from vmend.findings import STAGES, Fault, Finding, Remedy, Report, StageState
from vmend.verbs.check import Checker


@dataclass(frozen=True)
class Outcome:
    entry: Entry
    report: Report

    def exit_status(self, *, strict: bool) -> int:
        unresolved = any(finding.code == "compose-unresolved" for finding in self.report.findings)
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
) -> Generator[Outcome, None, None]:
    """With `keep_going`, an entry that cannot be read is an `unknown` report, not an error."""
    checkers: dict[str | None, Checker] = {}
    with ExitStack() as stack:
        for entry in entries:
            spec = vllm if vllm is not None or static else _engine_of_image(entry)
            if spec not in checkers:
                checker = Checker(vllm=spec, gpu=gpu, static=static, deep=deep, patches=patches)
                checkers[spec] = stack.enter_context(checker)
            with _hub_token(entry.deployment.env):
                if keep_going:
                    report = _check_or_explain(checkers[spec], entry)
                else:
                    report = checkers[spec].check(entry.deployment)
            report = _with_mistakes(report, entry)
            yield Outcome(
                entry, _with_unresolved(report, entry, may_stand_in=vllm is None and not static)
            )


def _engine_of_image(entry: Entry) -> str | None:
    if entry.release is None:
        return None
    from vmend.engine.find import engine_at_hand

    engine = engine_at_hand(entry.release)
    return str(engine.python) if engine else None


def _check_or_explain(checker: Checker, entry: Entry) -> Report:
    problem = entry.problem
    fault: Fault = "flag"
    if problem is None:
        try:
            return checker.check(entry.deployment)
        except RefusedError:  # a patch that does not fit is no entry's fault
            raise
        except (VmendError, OSError) as error:
            problem, fault = str(error), "checkpoint"
        except Exception as error:
            if os.environ.get("VMEND_DEBUG") == "1":
                raise
            problem, fault = f"vmend failed unexpectedly ({error!r})", "vmend"
    card = checker.card
    stages: dict[str, StageState] = dict.fromkeys(STAGES, "skipped")
    return Report(
        entry.deployment.model,
        {**stages, "files": "unknown"},
        (Finding("unreadable-entry", "warning", problem, fault=fault),),
        args=entry.deployment.args,
        vllm=checker.engine.version if checker.engine else None,
        gpu=card.capability,
        gpu_name=card.name,
        gpu_source=card.source,
    )


def _with_mistakes(report: Report, entry: Entry) -> Report:
    if not entry.mistakes:
        return report
    stages: dict[str, StageState] = {**report.stages, "config": "failed"}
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
    finding = Finding(
        "compose-unresolved",
        "warning",
        message,
        remedies=tuple(remedies),
        fault="environment",
        notes=tuple(notes),
    )
    return replace(report, findings=(*report.findings, finding))


@contextmanager
def _hub_token(env: Mapping[str, str]) -> Iterator[None]:
    """Read the Hub with the service's token, if it has one and we have none."""
    token = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN")
    if not token or "HF_TOKEN" in os.environ:
        yield
        return
    os.environ["HF_TOKEN"] = token
    try:
        yield
    finally:
        del os.environ["HF_TOKEN"]
