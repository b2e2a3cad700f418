"""Needed when a DFlash or DSpark drafter's attention is quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmend.catalog.drafters import plain_matrices, separate_drafter

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags
    from vmend.findings import Finding


def may_cure(finding: Finding) -> bool:
    return finding.code == "drafter-raw-weight"


def needed(checkpoint: Checkpoint, flags: Flags) -> bool:
    drafter = separate_drafter(flags)
    if drafter is None:
        return False
    speculative = flags.speculative or {}
    # vLLM infers the method from the drafter when the flags leave it out.
    kind = f"{speculative.get('method')} {drafter.config.get('architectures')}".lower()
    if "dflash" not in kind and "dspark" not in kind:
        return False
    if speculative.get("quantization"):
        return True
    plain = set(plain_matrices(drafter))
    return any(
        name not in plain
        for name, tensor in drafter.tensors.items()
        if len(tensor.shape) > 1 and (".k_proj." in name or ".qkv_proj." in name)
    )
