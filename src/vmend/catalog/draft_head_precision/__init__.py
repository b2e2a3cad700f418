"""Needed when a drafter stores a projection in 16 bits that its config would quantize."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from vmend.catalog.subject import OF_A_WRONG_BUILD

if TYPE_CHECKING:
    from vmend.catalog.subject import Subject
    from vmend.findings import Finding

_PROJECTION = re.compile(r"(?<!eh)_proj$|\.experts\b|\.w(\d|[qkvo]\w*)$")


def may_cure(finding: Finding, subject: Subject) -> bool:
    if finding.role != "drafter":
        return False
    if finding.code == "precision-mismatch" and finding.found:
        return finding.found.startswith(("BF16", "F16", "F32"))
    return finding.code in OF_A_WRONG_BUILD and needed(subject)


def needed(subject: Subject) -> bool:
    source = subject.target if subject.flags.uses_head else subject.drafter
    if source is None or source.quantization is None:
        return False
    plain = [module for module, quantized in source.stored.items() if not quantized]
    if source is subject.target:
        plain = [module for module in plain if source.head and source.head.owns(f"{module}.")]
    # vLLM builds embeddings, routers and the head's input projection unquantized in many models.
    projections = (m for m in plain if _PROJECTION.search(m))
    return not all(map(source.quantization.excludes, projections))
