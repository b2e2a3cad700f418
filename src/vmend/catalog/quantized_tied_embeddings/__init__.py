"""Needed when a ModelOpt model ties its lm_head to its embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags
    from vmend.findings import Finding


def may_cure(finding: Finding) -> bool:
    in_lm_head = any("vocab_parallel_embedding.py" in note for note in finding.notes)
    return (
        finding.code == "engine-error" and "NotImplementedError" in finding.message and in_lm_head
    )


def needed(checkpoint: Checkpoint, flags: Flags) -> bool:
    quantization = checkpoint.quantization
    if quantization is None or "modelopt" not in quantization.name.lower():
        return False
    configs = (checkpoint.config, checkpoint.config.get("text_config"))
    if any(isinstance(config, dict) and config.get("tie_word_embeddings") for config in configs):
        return True
    # Some families tie by default, and their configs do not say so.
    unstated = "tie_word_embeddings" not in checkpoint.config
    return unstated and not any("lm_head." in name for name in checkpoint.tensors)
