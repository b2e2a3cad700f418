"""Draft acceptance, from vLLM's Prometheus counters."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass

_SAMPLE = re.compile(
    r"^vllm:spec_decode_num_(drafts|draft_tokens|accepted_tokens|accepted_tokens_per_pos)"
    r"(?:_total)?(?:\{(.*)\})? +(\S+)",
    re.MULTILINE,
)
_POSITION = re.compile(r'(?:^|,)position="(\d{1,3})"')


@dataclass(frozen=True)
class Acceptance:
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    accepted_by_position: tuple[int, ...]

    @property
    def rate(self) -> float:
        """The share of draft tokens that were accepted."""
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else 0.0

    @property
    def by_position(self) -> tuple[float, ...]:
        """The share of drafts that were accepted at least as far as each position."""
        return tuple(n / self.drafts if self.drafts else 0.0 for n in self.accepted_by_position)

    def since(self, earlier: Acceptance) -> Acceptance:
        before = dict(enumerate(earlier.accepted_by_position))
        return Acceptance(
            self.drafts - earlier.drafts,
            self.draft_tokens - earlier.draft_tokens,
            self.accepted_tokens - earlier.accepted_tokens,
            tuple(n - before.get(at, 0) for at, n in enumerate(self.accepted_by_position)),
        )


def read_acceptance(exposition: str) -> Acceptance | None:
    """The counters, summed over the server's engines. None if it does not speculate."""
    totals: Counter[str] = Counter()
    positions: Counter[int] = Counter()
    for name, labels, value in _SAMPLE.findall(exposition):
        if position := _POSITION.search(labels):
            positions[int(position[1])] += _count(value)
        else:
            totals[name] += _count(value)
    if "drafts" not in totals:
        return None
    by_position = tuple(positions[at] for at in range(max(positions, default=-1) + 1))
    return Acceptance(
        totals["drafts"], totals["draft_tokens"], totals["accepted_tokens"], by_position
    )


def _count(text: str) -> int:
    try:
        value = float(text)
    except ValueError:
        return 0
    return int(value) if math.isfinite(value) else 0
