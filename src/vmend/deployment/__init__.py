"""What the user will run: a model, vLLM's flags and an environment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vmend.deployment.flags import Flags
from vmend.deployment.words import split_model

__all__ = ["Deployment", "Flags"]


@dataclass(frozen=True)
class Deployment:
    model: str
    args: tuple[str, ...] = ()  # what follows `vllm serve MODEL`
    env: Mapping[str, str] = field(default_factory=dict)  # on top of our own environment
    base: Path | None = None  # where relative paths start; None is the current folder

    @classmethod
    def from_command(cls, words: Sequence[str], *, base: Path | None = None) -> Deployment:
        """Read the arguments of `vllm serve`, wherever the model stands among them."""
        model, args = split_model(words, base)
        return cls(model, args, base=base)

    @cached_property
    def flags(self) -> Flags:
        return Flags(self.args, model=self.model, base=self.base)
