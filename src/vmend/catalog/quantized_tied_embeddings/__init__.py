"""Needed when a ModelOpt model ties its lm_head to its embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmend.catalog.subject import Subject
    from vmend.findings import Finding


def may_cure(finding: Finding, subject: Subject) -> bool:
    in_lm_head = any("vocab_parallel_embedding.py" in note for note in finding.notes)
    return (
        finding.code == "engine-error" and "NotImplementedError" in finding.message and in_lm_head
    )


def needed(subject: Subject) -> bool:
    if not subject.is_modelopt:
        return False
    target = subject.target
    configs = (target.config, target.config.get("text_config"))
    if any(isinstance(config, dict) and config.get("tie_word_embeddings") for config in configs):
        return True
    # Some families tie by default, and their configs do not say so.
    unstated = "tie_word_embeddings" not in target.config
    return unstated and not any("lm_head." in name for name in target.tensors)
