"""Small pieces of the findings' sentences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

from vmend.checkpoint.index import natural_order


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def agree(names: Sized, singular: str, plural: str) -> str:
    return singular if len(names) == 1 else plural


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=natural_order))
