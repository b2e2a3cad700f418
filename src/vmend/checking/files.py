"""A deployment's checkpoints, and what their files alone show."""

from __future__ import annotations

from dataclasses import dataclass

from vmend.cards import Card
from vmend.checking.opening import open_drafter, open_target
from vmend.checkpoint import Checkpoint
from vmend.deployment import Deployment, Flags
from vmend.findings import Finding, Remedy
from vmend.lint import lint, tokenizer


@dataclass(frozen=True)
class Files:
    deployment: Deployment
    target: Checkpoint
    drafter: Checkpoint | None  # one with files of its own
    findings: list[Finding]

    def checkpoint_of(self, finding: Finding) -> Checkpoint:
        return self.drafter if finding.role == "drafter" and self.drafter else self.target

    @property
    def unsupported(self) -> bool:
        return any(finding.code == "unsupported-format" for finding in self.findings)

    @property
    def would_hang_vllm(self) -> bool:
        formats = (each.quantization for each in (self.target, self.drafter) if each)
        return any(each and each.regexes.unusable for each in formats)


def read_files(deployment: Deployment, card: Card, *, deep: bool) -> Files:
    flags, target, drafter = deployment.flags, open_target(deployment), open_drafter(deployment)
    findings = _broken_json(flags) + lint(target, flags, card, deep=deep)
    findings += tokenizer.absent(target, flags)
    if drafter:
        findings += lint(drafter, flags, card, deep=deep, role="drafter")
    return Files(deployment, target, drafter, findings)


def _broken_json(flags: Flags) -> list[Finding]:
    """Without this, the file rules would pass over the drafter in silence."""
    text = flags.get("speculative-config")
    text = " ".join(text) if isinstance(text, list) else text  # the shell split it
    if not isinstance(text, str) or text in ("", "None", "null"):
        return []
    message = f"--speculative-config is not a JSON object: {text}"
    remedy = Remedy(
        "flag", "put the JSON in single quotes, so that the shell keeps the double ones"
    )
    return [Finding("flags-rejected", "error", message, (), (remedy,), "flag", "crashes")]
