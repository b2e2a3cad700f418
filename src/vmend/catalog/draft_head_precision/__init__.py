"""Needed when a drafter stores a projection in 16 bits that its config would quantize."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmend.catalog.drafters import plain_matrices, separate_drafter

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags
    from vmend.findings import Finding


def may_cure(finding: Finding) -> bool:
    return finding.role == "drafter" and finding.code in (
        "precision-mismatch",
        "exclusion-not-read",
    )


def needed(checkpoint: Checkpoint, flags: Flags) -> bool:
    source = checkpoint if flags.uses_head else separate_drafter(flags)
    if source is None or source.quantization is None:
        return False
    names = list(plain_matrices(source))
    if source is checkpoint:
        names = [name for name in names if checkpoint.head and checkpoint.head.owns(name)]
    # vLLM builds embeddings, routers and the head's input projection unquantized in many models.
    modules = (name.removesuffix(".weight") for name in names)
    projections = (m for m in modules if m.endswith("_proj") and not m.endswith("eh_proj"))
    return not all(map(source.quantization.excludes, projections))
