"""What a checkpoint's files alone show: structure, precision and scales."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from vmend.checkpoint.checkpoint import paused_gc
from vmend.lint import (
    absent_scales,
    absent_weights,
    configs,
    fused,
    heads,
    indexing,
    names,
    precision,
    scales,
    shards,
    storage,
    tokenizer,
)
from vmend.lint.exclusions import explain_precision
from vmend.lint.subject import Subject

if TYPE_CHECKING:
    from vmend.cards import Card
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags
    from vmend.findings import Finding, Role

__all__ = ["explain_precision", "lint"]

# A rule passes over the layers that an earlier one has reported.
_RULES = (
    configs.rejected,
    tokenizer.unreadable,
    shards.unreadable,
    shards.missing,
    shards.duplicates,
    indexing.unindexed_files,
    indexing.mismatches,
    names.stray_prefixes,
    heads.missing_or_incomplete,
    absent_weights.missing,
    precision.undeclared,
    precision.mismatches,
    storage.other_formats,
    precision.pooling_placeholder,
    configs.unread_exclusions,
    configs.disagreements,
    absent_scales.missing,
    scales.bad_values,
    fused.differing_scales,
)


def lint(
    checkpoint: Checkpoint, flags: Flags, card: Card, *, deep: bool = False, role: Role = "target"
) -> list[Finding]:
    """Every finding, one a cause. `deep` reads the block scales as well as the scalar ones."""
    subject = Subject(checkpoint, flags, card, deep, role)
    with paused_gc():
        found = [*shards.no_safetensors(subject)] or [f for rule in _RULES for f in rule(subject)]
    return [replace(finding, role=role) for finding in found]
