"""Small pieces of the findings' sentences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from functools import lru_cache

UNSET = "vLLM checks for missing weights only in unquantized models; it computes with unset memory"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def agree(names: Sized, singular: str, plural: str) -> str:
    return singular if len(names) == 1 else plural


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted with layer 2 before layer 10."""
    return tuple(sorted(names, key=lambda name: [*map(_padded, name.split("."))]))


@lru_cache(maxsize=4096)
def _padded(word: str) -> str:
    return word.zfill(8) if word.isdecimal() else word
