"""A GPU, as far as a check depends on it. Each vendor's folder lists its own cards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    vendor: str  # the name of its folder in rehearsal/worker/platforms
    name: str
    capability: str  # the instruction set, as in "sm90"
    memory: int  # bytes
    # The formats that this card runs with 16-bit activations, each with the first capability
    # that quantizes the activations too.
    weight_only: Mapping[str, str] = field(default_factory=dict, compare=False)
    source: Literal["flag", "local", "default"] = "flag"
