"""What a check reports, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
Fault = Literal["checkpoint", "flag", "environment", "vllm", "vmend"]
Effect = Literal["crashes", "misloads"]
Role = Literal["target", "drafter"]
Verdict = Literal["ok", "crashes", "misloads", "unknown"]
StageState = Literal["passed", "failed", "skipped", "unknown"]

STAGES = ("files", "config", "build", "load", "post-process", "forward")


@dataclass(frozen=True)
class Remedy:
    kind: Literal["repair", "flag", "package", "patch", "upgrade"]
    description: str
    command: tuple[str, ...] = ()
    patch: str | None = None  # the catalogue entry, for kind "patch"

    def to_dict(self) -> dict[str, Any]:
        document = {"kind": self.kind, "description": self.description, "command": [*self.command]}
        return {**document, "patch": self.patch} if self.patch else document


@dataclass(frozen=True)
class Finding:
    """One cause, with every tensor that it touches."""

    code: str
    severity: Severity
    message: str
    tensors: tuple[str, ...] = ()  # checkpoint names
    remedies: tuple[Remedy, ...] = ()
    fault: Fault = "checkpoint"
    effect: Effect = "misloads"  # what an error does to vLLM
    role: Role = "target"
    file: str | None = None
    expected: str | None = None
    found: str | None = None
    notes: tuple[str, ...] = ()
    # What a repair needs to know. Private: never printed, and free to change.
    _facts: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "tensors": [*self.tensors],
            "remedies": [remedy.to_dict() for remedy in self.remedies],
            "fault": self.fault,
            "effect": self.effect if self.severity == "error" else None,
            "role": self.role,
            "file": self.file,
            "expected": self.expected,
            "found": self.found,
            "notes": [*self.notes],
        }


@dataclass(frozen=True)
class RankWeights:
    """The weights that one worker holds, beside its card's memory."""

    rank: int
    weight_bytes: int
    card_bytes: int


@dataclass(frozen=True)
class Report:
    model: str
    stages: Mapping[str, StageState]
    findings: tuple[Finding, ...] = ()
    args: tuple[str, ...] = ()
    vllm: str | None = None
    gpu: str | None = None  # a capability, as in "sm90"
    gpu_name: str | None = None
    gpu_source: Literal["flag", "local", "default"] | None = None
    revision: str | None = None  # the commit that was checked, for a Hub id
    patches: tuple[str, ...] = ()
    ranks: tuple[RankWeights, ...] = ()
    not_checked: tuple[str, ...] = ()
    static: bool = False

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def verdict(self) -> Verdict:
        if any(error.effect == "crashes" for error in self.errors):
            return "crashes"
        if self.errors:
            return "misloads"
        return "ok" if self.stages["load"] == "passed" else "unknown"

    @property
    def complete(self) -> bool:
        """Whether every stage ran to its end."""
        return all(state in ("passed", "failed") for state in self.stages.values())

    def exit_status(self, *, strict: bool = False) -> int:
        if self.errors:
            return 1
        if "unknown" in self.stages.values() and (strict or self.verdict == "unknown"):
            return 3
        return 3 if self.verdict == "unknown" and not self.static else 0

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return {
            "schema": 1,
            "model": self.model,
            "args": [*self.args],
            "revision": self.revision,
            "vllm": self.vllm,
            "gpu": self.gpu,
            "gpu_name": self.gpu_name,
            "gpu_source": self.gpu_source,
            "patches": [*self.patches],
            "verdict": self.verdict,
            "complete": self.complete,
            "stages": dict(self.stages),
            "findings": [finding.to_dict() for finding in self.findings],
            "ranks": [dict(vars(rank)) for rank in self.ranks],
            "not_checked": [*self.not_checked],
        }
