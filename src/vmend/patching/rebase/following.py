"""Find what a definition or a file of OLD has become in NEW.

Code counts as moved only to a place where OLD did not have it. vLLM is full of near copies, and
one that was there all along is other code.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from vmend.patching.rebase.placing import Doubt
from vmend.patching.rebase.release import Release
from vmend.patching.rebase.source import Name, Scope, Source
from vmend.patching.rebase.steps import Step
from vmend.patching.rebase.symbols import Place, Symbols

# From 0.34.0 vLLM keeps one copy of a model for each of these, and imports the card's.
_PLATFORMS = {"nvidia", "amd", "xpu", "cpu", "tpu"}
_DEFINES = r"^[ \t]*(?:(?:class|def|async def) %s\b|%s *[:=])"
# The share of its statements that a definition must keep to be known again.
_UNDER_ITS_NAME, _UNDER_ANOTHER = 0.5, 0.8
_CLEARLY_NEARER = 0.25
_MOST_CLUES = 4
_COMMON = 40  # text that this many files hold is no clue


class Gone(Doubt):
    """NEW has nothing like this code."""


class Home(NamedTuple):
    path: str
    scope: Scope


class Follower:
    """Follows the code of one file."""

    def __init__(self, path: str, old: Release, new: Release) -> None:
        self._path, self._old, self._new = path, old, new
        self._source = old.source(path)
        self._homes: dict[Name, list[Home]] = {}

    def homes(self, name: Name) -> list[Home]:
        """One place, or one for each platform. Raises if there is none, or no telling which."""
        if name not in self._homes:
            self._homes[name] = self._inner(name) if name[1:] else self._outer(name)
        if not self._homes[name]:
            what = f"`{'.'.join(name)}`" if name else "this file"
            raise Gone(f"NEW no longer has {what}, nor code that is clearly the same")
        return self._homes[name]

    def helper(self, step: Step, home: Home) -> Home | None:
        """The one new function that `home` now calls, if the step's lines have moved into it."""
        old, new, scope = self._source, self._new.source(home.path), step.scope
        around = [*old.units(scope.start, step.start)[1:][-1:], *old.units(step.end, scope.end)[:1]]
        units = old.units(step.start, step.end) or around
        clues = {unit.key for unit in units if not unit.is_comment}
        if not scope.name or not clues or not clues.isdisjoint(_keys(new, home.scope)):
            return None
        used = _words(new, home.scope) - {home.scope.name[-1]}
        named = _words(new, new.scopes[home.scope.name[:1]])
        found = [
            each
            for each in self._newcomers(old.lines[units[0].start : units[-1].end])
            if each.scope.name[-1] in used and each.scope.name[0] in named
            if _kind(self._new.source(each.path), each.scope) == b"def"
            if clues.issubset(_keys(self._new.source(each.path), each.scope))
        ]
        return found[0] if len(found) == 1 else None

    def _outer(self, name: Name) -> list[Home]:
        if not name:
            return [Home(path, self._new.source(path).whole) for path in self._files()]
        namesakes = [
            Home(path, scope)
            for path in self._new.search(name[0].rstrip("'"), _DEFINES)
            if path != self._path and (scope := self._new.source(path).scopes.get(name))
            if name not in self._old.source(path).scopes
        ]
        ours = _family(self._path)
        copies = [
            home
            for home in namesakes
            if (theirs := _family(home.path)) and (ours is None or ours[1] == theirs[1])
            if self._is_copy(name, home)
        ]
        if stayed := self._new.source(self._path).scopes.get(name):
            return [Home(self._path, stayed), *copies]
        moved = [
            home
            for home in namesakes
            if home not in copies and self._likeness(name, home) >= _UNDER_ITS_NAME
        ]
        # If the old file now imports the name, that says where the definition went.
        imported = Symbols(self._new).lookup(name[0], Place(self._path))
        if isinstance(imported, Place):
            return copies + [home for home in moved if home.path == imported.path]
        moved = [home for home in moved if self._is_unique(name) or self._company(name, home)]
        if copies:
            return _one_or_each(copies) + _one_or_each(moved)
        others = [home for home in self._lookalikes(name) if home.scope.name != name]
        return _one_or_each(moved + [h for h in others if not moved or h.path == self._path])

    def _inner(self, name: Name) -> list[Home]:
        homes: list[Home] = []
        for outer in self.homes(name[:-1]):
            new = self._new.source(outer.path)
            if scope := new.scopes.get((*outer.scope.name, name[-1])):
                homes.append(Home(outer.path, scope))
                continue
            # It was renamed, or moved to a base class or a function that the class now names.
            named = _words(new, outer.scope)
            near = [h for h in self._lookalikes(name) if h.scope.name[0] in named]
            near = [h for h in near if h.path == outer.path] or near
            if not near:
                return []
            homes += _one_or_each(near)
        return [*dict.fromkeys(homes)]

    def _is_copy(self, name: Name, home: Home) -> bool:
        """Whether a platform's namesake stands for this definition, and not for another's."""
        if _kind(self._source, self._source.scopes[name]) == b"class" and self._is_unique(name):
            return True
        return self._company(name, home) >= 0.5 and self._likeness(name, home) >= _UNDER_ITS_NAME

    def _is_unique(self, name: Name) -> bool:
        others = (p for p in self._old.search(name[0].rstrip("'"), _DEFINES) if p != self._path)
        return not any(name in self._old.source(path).scopes for path in others)

    def _company(self, name: Name, home: Home) -> float:
        """The share of the file's other classes and functions that are in the same new file."""
        scopes = self._source.scopes
        ours = {n for n in scopes if len(n) == 1 and n != name and _kind(self._source, scopes[n])}
        return len(ours & self._new.source(home.path).scopes.keys()) / len(ours) if ours else 1

    def _files(self) -> list[str]:
        if self._new.read(self._path) is not None:
            return [self._path]
        lines = {*map(bytes.strip, self._source.lines)}
        suffix, basename = posixpath.splitext(self._path)[1], posixpath.basename(self._path)
        known = set(self._old.paths)
        found = []
        for path in self._new.paths:
            if path not in known and path.endswith(suffix or basename):
                theirs = {*map(bytes.strip, (self._new.read(path) or b"").splitlines())}
                least = _UNDER_ITS_NAME if path.endswith(f"/{basename}") else _UNDER_ANOTHER
                if len(lines & theirs) >= least * len(lines):
                    found.append(Home(path, self._source.whole))
        return [home.path for home in _one_or_each(found)]

    def _lookalikes(self, name: Name) -> list[Home]:
        """The definitions that only NEW has, and that are about as near as the nearest."""
        scope, found = self._source.scopes[name], {}
        for home in self._newcomers(self._source.lines[scope.start : scope.end]):
            # The class around a method holds its statements too.
            if _kind(self._new.source(home.path), home.scope) != _kind(self._source, scope):
                continue
            is_near = home.scope.name[-1] == name[-1] or home.path == self._path
            likeness = self._likeness(name, home)
            if likeness >= (_UNDER_ITS_NAME if is_near else _UNDER_ANOTHER):
                found[home] = likeness
        least = max(found.values(), default=0) - _CLEARLY_NEARER
        return [home for home in found if found[home] > least or _family(home.path)]

    def _newcomers(self, lines: list[bytes]) -> Iterator[Home]:
        """The definitions that only NEW has, in the files that share a rare text with `lines`."""
        stripped = {line.strip().decode(errors="surrogateescape") for line in lines}
        words = {word for line in stripped for word in re.findall(r"[\w.]+", line)}
        clues = [
            clue
            for texts in (stripped, words)
            for clue in sorted(texts, key=lambda text: (-len(text), text))[:_MOST_CLUES]
        ]
        sightings = ([*islice(self._new.search(clue), _COMMON)] for clue in clues)
        rare = [paths for paths in sightings if 0 < len(paths) < _COMMON]
        hits = Counter(path for paths in (*rare, [self._path]) for path in paths)
        for path, count in hits.items():
            is_likely = 2 * count >= len(rare) or path == self._path
            if is_likely and self._old.read(path) != self._new.read(path):
                known = self._old.source(path).scopes
                scopes = self._new.source(path).scopes.values()
                yield from (Home(path, scope) for scope in scopes if scope.name not in known)

    def _likeness(self, name: Name, home: Home) -> float:
        ours = _keys(self._source, self._source.scopes[name])
        theirs = _keys(self._new.source(home.path), home.scope)
        if home.scope.name[-1] == name[-1] and ours.total() == 1:  # an assignment, or a one-liner
            ours, theirs = (Counter(re.findall(r"\w+", "".join(keys))) for keys in (ours, theirs))
        return (ours & theirs).total() / max(ours.total(), theirs.total() // 2, 1)


def _keys(source: Source, scope: Scope) -> Counter[str]:
    """Its statements, without the `def` or `class` line that a new name would change."""
    units = [unit for unit in source.units(scope.start, scope.end) if not unit.is_comment]
    return Counter(unit.key for unit in units if not units[1:] or unit.indent > units[0].indent)


def _kind(source: Source, scope: Scope) -> bytes:
    found = re.search(rb"^\s*(?:async )?(def|class) ", source.text(scope.start, scope.end), re.M)
    return found[1] if found else b""


def _words(source: Source, scope: Scope) -> set[str]:
    return set(re.findall(r"\w+", source.text(scope.start, scope.end).decode(errors="replace")))


def _family(path: str) -> tuple[str, str] | None:
    """For a platform's copy of a file: the folder that holds the copies, and the platform."""
    parts = path.split("/")
    at = next((at for at, part in enumerate(parts[:-1]) if part in _PLATFORMS), None)
    return None if at is None else ("/".join(parts[:at]), parts[at])


def _one_or_each(homes: list[Home]) -> list[Home]:
    families = {_family(home.path) or ("", "") for home in homes}
    is_one_each = len(families) == len(homes) and len({folder for folder, _ in families}) == 1
    if homes[1:] and not (is_one_each and ("", "") not in families):
        places = ", ".join(
            f"vllm/{home.path} {'.'.join(home.scope.name)}".strip() for home in homes
        )
        raise Doubt(f"NEW has this code in several places: {places}")
    return homes
