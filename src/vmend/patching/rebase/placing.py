"""Find the lines of NEW that a step changes, within one definition. In doubt there are none."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from vmend.patching.rebase.source import Name, Scope, Source, Unit
from vmend.patching.rebase.steps import Step

_ALIKE = 0.6  # of two versions of one statement
_DISTINCTIVE = 16  # a shorter statement, such as `return None`, marks no place by itself


class Splice(NamedTuple):
    """NEW's lines from `start` to `end` become `lines`."""

    start: int
    end: int
    lines: tuple[bytes, ...]


class Doubt(Exception):
    """Why a step has no certain place."""


def place(step: Step, scope: Scope, new: Source, home: Scope) -> list[Splice]:
    """`home` is what `scope` has become. No splice means that NEW has the step already."""
    try:
        return Alignment(step, scope, new, home).splices()
    except Doubt as doubt:
        if not step.removed or not step.added or len(step.removed + step.added) == 2:
            raise
        try:
            parts = (Alignment(part, scope, new, home, by_line=True) for part in step.by_line())
            return [splice for part in parts for splice in part.splices()]
        except Doubt:
            raise doubt from None


def shifted(step: Step, columns: int) -> tuple[bytes, ...]:
    """The step's added lines, indented by that much more."""
    lines = []
    for at, line in enumerate(step.added, step.new_start):
        if columns and line.strip() and at not in step.patched.string_lines:
            if line[: max(-columns, 0)].strip():
                raise Doubt("NEW indents this code less than the patch allows")
            line = b" " * columns + line[max(-columns, 0) :]
        lines.append(line)
    return tuple(lines)


class Alignment:
    """The units of a definition in OLD, matched with those in NEW."""

    def __init__(
        self, step: Step, scope: Scope, new: Source, home: Scope, *, by_line: bool = False
    ) -> None:
        self._step, self._new, self._home = step, new, home
        removed = step.old.units(step.start, step.end, by_line=by_line)
        added = step.patched.units(step.new_start, step.new_end, by_line=by_line)
        # Comments count only where the step is about them.
        comments = any(u.is_comment for u in removed) or all(u.is_comment for u in added + removed)

        def units(source: Source, name: Name, start: int, end: int) -> list[Unit]:
            found = source.units(start, end, by_line=by_line)
            kept = (unit for unit in found if comments or not unit.is_comment)
            return [unit._replace(owner=unit.owner[len(name) :]) for unit in kept]

        self._olds, self._news = units(step.old, *scope), units(new, *home)
        self._added = units(step.patched, scope.name, step.new_start, step.new_end)
        self._first = sum(unit.end <= step.start for unit in self._olds)
        self._last = sum(unit.end <= step.end for unit in self._olds)

    @cached_property
    def _match(self) -> dict[int, int]:
        """The index in NEW of each unit of OLD that is still there, and of the scope's two ends."""
        blocks = SequenceMatcher(
            None, _keys(self._olds), _keys(self._news), autojunk=False
        ).get_matching_blocks()
        pairs = {a + n: b + n for a, b, size in blocks for n in range(size)}
        return {-1: -1, **pairs, len(self._olds): len(self._news)}

    def splices(self) -> list[Splice]:
        if self._is_made():
            return []
        return [self._replacement() if self._last > self._first else self._insertion()]

    def region(self) -> tuple[int, int]:
        """The lines of NEW between the nearest units around the step that are still there."""
        before = self._match[max(at for at in self._match if at < self._first)]
        after = self._match[min(at for at in self._match if at >= self._last)]
        start = self._news[before].end if before >= 0 else self._home.start
        return start, self._news[after].start if after < len(self._news) else self._home.end

    def _is_made(self) -> bool:
        first, last = self._first + 1, self._last + 1
        shape, theirs = _shape(self._olds, self._olds), _shape(self._news, self._news)
        removed, added = shape[first:last], _shape(self._added, self._olds)[1:-1]
        if removed == added:  # only layout, or comments at the ends of lines
            return False
        patched = [*shape[:first], *added, *shape[last:]]
        if removed and len(_find(theirs, removed)) > len(_find(patched, removed)):
            return False
        before, after = shape[first - 1], shape[last]
        signs = [[before, *added], [*added, after]] if added else [[before, after]]
        if removed and added and len(_find(patched, added)) == 1:
            signs.append(added)
        return any(len(_find(theirs, sign)) > len(_find(shape, sign)) for sign in signs)

    def _replacement(self) -> Splice:
        first, last, step = self._first, self._last, self._step
        at = self._match.get(first, -2)
        if any(self._match.get(n) != at + n - first for n in range(first, last)):
            raise Doubt("NEW changed or removed the lines that the patch changes")
        olds, news = self._olds[first:last], self._news[at : at + last - first]
        shift = self._shift(*range(first, last))
        start, end = news[0].start, news[-1].end
        if not any(unit.is_comment for unit in olds) and any(
            unit.is_comment for unit in self._new.units(start, end)[1:] if news[1:]
        ):
            raise Doubt("NEW added a comment among the lines that the patch changes")
        following = (*self._olds[last : last + 1], *self._news[at + len(news) :][:1])
        if following[1:] and following[1].indent - shift > max(following[0].indent, olds[0].indent):
            raise Doubt("NEW continues the block that the patch changes")
        self._require_one_place(first, last, at)
        start -= self._blanks(range(start - 1, -1, -1)[: olds[0].start - step.start])
        end += self._blanks(range(end, len(self._new.lines))[: step.end - olds[-1].end])
        return Splice(start, end, shifted(step, shift))

    def _insertion(self) -> Splice:
        at, match = self._first, self._match
        if at - 1 in match and (match.get(at) == match[at - 1] + 1 or self._is_edited(at, -1)):
            there = match[at - 1] + 1
        elif at in match and self._is_edited(at - 1, 1):
            there = match[at]
        else:
            raise Doubt("NEW changed the lines between which the patch adds its own")
        added = [unit.key for unit in self._added]
        olds, news = ([unit.key for unit in units] for units in (self._olds, self._news))
        if len("".join(added)) >= _DISTINCTIVE and _find(news, added) and not _find(olds, added):
            raise Doubt("NEW has the lines that the patch adds, but in another place")
        self._require_one_place(at, at, there)
        start, end = self._within_gap(there)
        return Splice(start, end, shifted(self._step, self._shift(at - 1, at)))

    def _is_edited(self, index: int, side: int) -> bool:
        """Whether NEW has another version of this unit, right beside its neighbour on that side."""
        there = self._match[index + side] - side
        if not (0 <= index < len(self._olds) and 0 <= there < len(self._news)):
            return False
        if index in self._match or there in self._match.values():
            return False
        old, new = self._olds[index], self._news[there]
        likeness = [
            SequenceMatcher(None, old.key, unit.key, autojunk=False).ratio()
            for unit in (new, *self._news[max(there - side, 0) :][:1])
        ]
        is_level = new.indent - old.indent == self._shift(index + side)
        return is_level and likeness[0] >= max(_ALIKE, *likeness)

    def _shift(self, *indexes: int) -> int:
        """By how much NEW indents these units more."""
        known = (at for at in indexes if 0 <= at < len(self._olds) and at in self._match)
        shifts = {self._news[self._match[at]].indent - self._olds[at].indent for at in known}
        if len(shifts) > 1:
            raise Doubt("NEW nests these lines differently")
        return shifts.pop() if shifts else _margin(self._news) - _margin(self._olds)

    def _require_one_place(self, first: int, last: int, there: int) -> None:
        """With its neighbours, the place must occur as often as it did, and in the same turn."""
        offset = there - first
        first -= first > 0 and self._match.get(first - 1) == there - 1
        last += last < len(self._olds) and self._match.get(last) == last + offset
        olds, news = _keys(self._olds), _keys(self._news)
        window = olds[first:last]
        if len(window) == 1 < len(olds) and len(window[0][1]) < _DISTINCTIVE:
            raise Doubt("NEW changed the lines around the patch's, and those mark no place alone")
        before, now = _find(olds, window), _find(news, window)
        if window and (len(before) != len(now) or now[before.index(first)] != first + offset):
            raise Doubt("NEW has these lines more or less often, so their place is ambiguous")

    def _within_gap(self, there: int) -> tuple[int, int]:
        """Where among the blank lines and comments before NEW's unit `there` the step goes."""
        step, at = self._step, self._first
        start = self._news[there - 1].end if there else self._home.start
        end = self._news[there].start if there < len(self._news) else start
        passed = step.old.lines[self._olds[at - 1].end : step.start] if at else []
        gap = self._new.lines[start:end]
        if [*map(bytes.strip, gap[: len(passed)])] == [*map(bytes.strip, passed)]:
            start += len(passed)
        elif any(map(bytes.strip, passed)):
            start = end
        else:
            start += self._blanks(range(start, end))
        return start, start + self._blanks(range(start, end)[: len(step.removed)])

    def _blanks(self, lines: range) -> int:
        return next((n for n, at in enumerate(lines) if self._new.lines[at].strip()), len(lines))


def _keys(units: list[Unit]) -> list[tuple[Name, str]]:
    return [(unit.owner, unit.key) for unit in units]


def _margin(units: list[Unit]) -> int:
    return units[0].indent if units else 0


def _shape(units: list[Unit], scope: list[Unit]) -> list[object]:
    """The code and its nesting, without comments at the ends of lines, between two end marks."""
    rows = ((u.owner, u.indent - _margin(scope), u.key.partition("\0")[0]) for u in units)
    return ["start", *rows, "end"]


def _find(items: Sequence[object], run: Sequence[object]) -> list[int]:
    starts = (at for at, item in enumerate(items) if run and item == run[0])
    return [at for at in starts if items[at : at + len(run)] == run]
