"""Needed when a model pools, and its config would quantize the lm_head that it leaves out."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags
    from vmend.findings import Finding


def may_cure(finding: Finding) -> bool:
    return finding.code == "pooling-placeholder"


def needed(checkpoint: Checkpoint, flags: Flags) -> bool:
    quantization = checkpoint.quantization
    if quantization is None or "modelopt" not in quantization.name.lower():
        return False
    return _pools(checkpoint, flags) and not quantization.excludes("lm_head")


def _pools(checkpoint: Checkpoint, flags: Flags) -> bool:
    if flags.pooling or flags.get("runner", "auto") != "auto":
        return flags.pooling
    architectures = checkpoint.config.get("architectures") or ()
    return "modules.json" in checkpoint.files or any(
        str(name).endswith(("Model", "Classification")) for name in architectures
    )
