"""What several entries need to know about a deployment's drafter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vmend.errors import VmendError

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags


def separate_drafter(flags: Flags) -> Checkpoint | None:
    """The drafter's own checkpoint. `check` reports one that cannot be read."""
    from vmend.checkpoint import open_checkpoint

    if flags.drafter is None:
        return None
    try:
        return open_checkpoint(flags.drafter, revision=(flags.speculative or {}).get("revision"))
    except VmendError:
        return None


def plain_matrices(checkpoint: Checkpoint) -> Iterator[str]:
    """The names of the weight matrices that are stored unquantized."""
    for name, tensor in checkpoint.tensors.items():
        is_matrix = len(tensor.shape) > 1 and "scale" not in name.rpartition(".")[2]
        if is_matrix and tensor.dtype in ("BF16", "F16", "F32"):
            yield name
