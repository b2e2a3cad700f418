"""Small pieces of sentences."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Sized


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def size(number: int) -> str:
    """A number of bytes, as in "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if number >= 1 << power:
            return f"{number / (1 << power):.1f} {unit}"
    return f"{number} B"


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def agree(names: Sized, singular: str, plural: str) -> str:
    return singular if len(names) == 1 else plural


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=natural_order))
