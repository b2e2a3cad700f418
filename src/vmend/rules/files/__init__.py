"""What a checkpoint's files alone show: structure, precision and scales."""

from dataclasses import replace

from vmend.checkpoint.checkpoint import paused_gc
from vmend.report import Role, Typed
from vmend.rules.files import (
    absent_scales,
    absent_weights,
    adapters,
    configs,
    flags,
    fused,
    heads,
    indexing,
    names,
    precision,
    scales,
    shards,
    storage,
    tokenizer,
    unquantized,
)
from vmend.rules.subject import Subject

# The order matters: a rule skips the layers that an earlier one has reported.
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
    unquantized.nothing_quantized,
)


def file_findings(subject: Subject) -> list[Typed]:
    """Everything that can be told without vLLM, with one finding for each cause."""
    if adapter := [*adapters.is_adapter(subject.target)]:
        return adapter
    found = [*flags.unquoted_json(subject), *checkpoint_findings(subject, "target")]
    found += tokenizer.absent(subject)
    return found + (checkpoint_findings(subject, "drafter") if subject.drafter else [])


def checkpoint_findings(subject: Subject, role: Role) -> list[Typed]:
    subject = replace(subject, role=role)
    with paused_gc():
        found = [*shards.no_safetensors(subject)] or [f for rule in _RULES for f in rule(subject)]
        if subject.deep:
            from vmend.rules.files import values  # noqa: PLC0415 (it imports numpy)

            found += [*values.bad_values(subject, found)]
    return [replace(finding, role=role) for finding in found]
