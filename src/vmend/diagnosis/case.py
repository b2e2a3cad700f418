"""What a diagnosis knows besides the ledgers."""

from __future__ import annotations

from dataclasses import dataclass, field

from vmend.cards import Card
from vmend.checkpoint import Checkpoint


@dataclass(frozen=True)
class Case:
    target: Checkpoint
    drafter: Checkpoint | None  # None when there is none, or it lies in the target's files
    card: Card
    version: str
    installer: tuple[str, ...]  # the command that adds a package to vLLM's environment
    architectures: dict[str, str] = field(default_factory=dict)  # by role

    def checkpoint(self, role: str) -> Checkpoint:
        return self.drafter if role == "drafter" and self.drafter else self.target
