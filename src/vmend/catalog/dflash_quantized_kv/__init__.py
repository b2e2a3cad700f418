"""Needed when a DFlash or DSpark drafter's attention is quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmend.catalog.subject import OF_A_WRONG_BUILD

if TYPE_CHECKING:
    from vmend.catalog.subject import Subject
    from vmend.findings import Finding


def may_cure(finding: Finding, subject: Subject) -> bool:
    if finding.code == "drafter-raw-weight":
        return True
    return finding.role == "drafter" and finding.code in OF_A_WRONG_BUILD and needed(subject)


def needed(subject: Subject) -> bool:
    drafter, speculative = subject.drafter, subject.flags.speculative or {}
    if drafter is None:
        return False
    # vLLM infers the method from the drafter when the flags leave it out.
    kind = f"{speculative.get('method')} {drafter.config.get('architectures')}".lower()
    if "dflash" not in kind and "dspark" not in kind:
        return False
    return bool(speculative.get("quantization")) or any(
        quantized and module.endswith((".k_proj", ".qkv_proj"))
        for module, quantized in drafter.stored.items()
    )
