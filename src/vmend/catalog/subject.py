"""What an entry's condition is asked about."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags

# The errors in which a layer that is built in the wrong precision can end.
OF_A_WRONG_BUILD = frozenset(
    {"engine-error", "no-kernel", "precision-mismatch", "shape-mismatch", "unexpected-tensor"}
)


@dataclass(frozen=True)
class Subject:
    """A deployment's flags, and its checkpoints as `check` opened them."""

    target: Checkpoint
    flags: Flags
    drafter: Checkpoint | None = None  # one with files of its own

    @property
    def is_modelopt(self) -> bool:
        quantization = self.target.quantization
        return quantization is not None and "modelopt" in quantization.name.lower()
