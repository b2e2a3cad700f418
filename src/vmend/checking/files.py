"""A deployment's checkpoints, and what their files alone show."""

from __future__ import annotations

from dataclasses import dataclass

from vmend.cards import Card
from vmend.checkpoint import Checkpoint, open_checkpoint
from vmend.deployment import Deployment
from vmend.findings import Finding
from vmend.lint import lint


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
    flags, base = deployment.flags, deployment.base
    load_format = str(flags.get("load-format") or "auto")
    target = open_checkpoint(
        deployment.model, base=base, revision=flags.revision, load_format=load_format
    )
    findings = lint(target, flags, card, deep=deep)
    drafter = None
    if flags.drafter:
        revision = (flags.speculative or {}).get("revision")
        drafter = open_checkpoint(flags.drafter, base=base, revision=revision and str(revision))
        findings += lint(drafter, flags, card, deep=deep, role="drafter")
    return Files(deployment, target, drafter, findings)
