"""Needed when a model pools, and its config would quantize the lm_head that it leaves out."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmend.catalog.subject import Subject
    from vmend.findings import Finding


def may_cure(finding: Finding, subject: Subject) -> bool:
    return finding.code == "pooling-placeholder"


def needed(subject: Subject) -> bool:
    quantization = subject.target.quantization
    if quantization is None or not _pools(subject):
        return False
    # Only ModelOpt quantizes lm_head without being asked to.
    unasked = subject.is_modelopt and not quantization.excludes("lm_head")
    return unasked or subject.target.stored.get("lm_head", False)


def _pools(subject: Subject) -> bool:
    flags, target = subject.flags, subject.target
    if flags.pooling or flags.get("runner", "auto") != "auto":
        return flags.pooling
    architectures = target.config.get("architectures")
    return "modules.json" in target.top_files or any(
        str(name).endswith(("Model", "Classification"))
        for name in (architectures if isinstance(architectures, list) else ())
    )
