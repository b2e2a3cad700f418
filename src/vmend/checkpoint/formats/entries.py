"""An exclusion list, indexed for look-up because some lists name every expert of a model."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cached_property

from vmend.checkpoint.formats.patterns import Regexes

_GLOB_SIGN = re.compile(r"[*?[]")
_REGEX_SIGN = re.compile(r"[*+?^$()[\]{}|\\]")
_SHORT_LIST = 500


def is_regex(entry: str) -> bool:
    return entry.startswith(("re:", "-:"))


class Entries:
    def __init__(self, entries: Iterable[str]) -> None:
        self.all = list(entries)
        self.exact = frozenset(self.all)
        self._named: dict[str, bool] = {}

    def names(self, name: str, regexes: Regexes) -> bool:
        """Whether an entry is the name, or is `re:` and a regex that matches it."""
        if name not in self._named:
            matches = (regexes.match(pattern, name) for pattern in self._regexes)
            self._named[name] = name in self.exact or any(matches)
        return self._named[name]

    @cached_property
    def _regexes(self) -> list[str]:
        return [entry[3:] for entry in self.all if entry.startswith("re:")]

    @cached_property
    def unmarked_regexes(self) -> list[str]:
        return [*filter(_REGEX_SIGN.search, self.all)]

    @cached_property
    def globs(self) -> list[str]:
        return [*filter(_GLOB_SIGN.search, self.all)]

    @cached_property
    def about_experts(self) -> str:
        return "\n".join(entry for entry in self.all if "experts" in entry)

    def has_part_of(self, name: str) -> bool:
        if len(self.all) < _SHORT_LIST:
            return any(map(name.__contains__, self.all))
        parts = (name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1))
        return not self.exact.isdisjoint(parts)

    def has_ending_of(self, name: str) -> bool:
        """Whether an entry is what follows one of the name's dots."""
        return any(name[at + 1 :] in self.exact for at, sign in enumerate(name) if sign == ".")

    def glob_for(self, name: str) -> str | None:
        """A glob that matches the name."""
        starts, others = self._sorted_globs
        for length in self._glob_lengths:
            if name[:length] in starts:
                return name[:length] + "*"
        return next((glob for glob, pattern in others if pattern.match(name)), None)

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self.all))

    @cached_property
    def _glob_lengths(self) -> list[int]:
        return sorted(set(map(len, self._sorted_globs[0])))

    @cached_property
    def _sorted_globs(self) -> tuple[set[str], list[tuple[str, re.Pattern[str]]]]:
        """Split the globs into plain prefixes, which most are, and compiled patterns."""
        starts, others = set(), []
        for glob in self.globs:
            if glob.endswith("*") and not _GLOB_SIGN.search(glob[:-1]):
                starts.add(glob[:-1])
            else:
                others.append((glob, re.compile(fnmatch.translate(glob))))
        return starts, others
