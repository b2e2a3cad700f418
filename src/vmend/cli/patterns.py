"""Fold thousands of tensor names into a few patterns."""

import re
from collections import defaultdict
from collections.abc import Iterable
from math import prod

_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_MOST_RUNS = 4


def fold(names: Iterable[str]) -> list[tuple[str, int]]:
    """Patterns such as `layers.{0..47}.experts.{0..127}.weight`, each with its number of names.

    Braces stand for exactly the names that were given. Where they would claim more, or grow long,
    the index is `*`.
    """
    groups: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    for name in names:
        parts = _INDEX.split(name)
        groups[tuple(parts[::2])].add(tuple(parts[1::2]))
    return [(_pattern(texts, indices), len(indices)) for texts, indices in groups.items()]


def _pattern(texts: tuple[str, ...], indices: set[tuple[str, ...]]) -> str:
    axes = [sorted(map(int, set(axis))) for axis in zip(*indices, strict=True)]
    exact = prod(map(len, axes)) == len(indices)
    slots = [str(axis[0]) if len(axis) == 1 else _braces(axis) if exact else "*" for axis in axes]
    return "".join(text + slot for text, slot in zip(texts, [*slots, ""], strict=True))


def _braces(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    runs = [f"{a}..{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return f"{{{','.join(runs)}}}" if len(runs) <= _MOST_RUNS else "*"
