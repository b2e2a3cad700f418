"""Where a card's memory goes, and which kernels run."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Memory:
    """The tightest rank's memory. The parts add up to the budget, unless they exceed it."""

    budget_bytes: int
    weight_bytes: int
    activation_bytes: int
    graph_bytes: int
    other_bytes: int
    kv_bytes: int
    kv_tokens: int
    kv_tokens_range: tuple[int, int]
    max_model_len: int
    max_concurrency: float

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "kv_tokens_range": [*self.kv_tokens_range]}


@dataclass(frozen=True)
class Kernels:
    """vLLM's names. `linear` and `moe` map each kernel to the number of layers that it runs."""

    attention: tuple[str, ...] = ()
    linear: dict[str, int] = field(default_factory=dict)
    moe: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "attention": [*self.attention]}
