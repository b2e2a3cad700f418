"""Regexes from a config, matched with the same regex library as in vLLM, under a time limit."""

import math
import re
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from vmend.checkpoint.limits import MAX_REGEX_SECONDS, MAX_REGEXES
from vmend.errors import InputError

# The compiler unrolls counted repeats, and takes no timeout.
_MAX_UNROLLED = 1_000_000
_COUNTED_REPEAT = re.compile(r"\{\s*([0-9]{1,30})")
_MAX_LENGTH = 100_000
_USUAL_MATCH_SECONDS = 0.0002
_MAX_SECONDS_IN_ALL = 5 * MAX_REGEX_SECONDS


class Regexes:
    """A regex that is invalid or too slow matches nothing, and is listed in `unusable`.

    After one is too slow, none matches: a list of slow regexes would otherwise take too long.
    """

    def __init__(self, *, invalid_is_harmless: bool = False) -> None:
        self._invalid_is_harmless = invalid_is_harmless
        self.unusable: dict[str, str] = {}
        self._compiled: dict[str, Any] = {}
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._spent_in_all = 0.0
        self._unrolled = 0
        self._gave_up = False
        self._guesses: Regexes | None = None

    def match(self, pattern: str, name: str, *, anywhere: bool = False) -> bool:
        compiled = None if self._gave_up else self._compile(pattern)
        if compiled is None:
            return False
        find = compiled.search if anywhere else compiled.match
        began = time.thread_time()
        try:
            found = find(name, timeout=MAX_REGEX_SECONDS) is not None
        except (TimeoutError, MemoryError):
            found, self._spent[pattern] = False, math.inf
        # Count only slow matches, so that a normal regex stays under the limit on any model.
        excess = max(0, time.thread_time() - began - _USUAL_MATCH_SECONDS)
        self._spent[pattern] += excess
        self._spent_in_all += excess
        if self._spent[pattern] > MAX_REGEX_SECONDS or self._spent_in_all > _MAX_SECONDS_IN_ALL:
            self._gave_up = True
            self.unusable[pattern] = f"it backtracks without end on names such as {name}"
        return found

    def try_match(self, pattern: str, name: str, *, whole: bool = False) -> bool:
        """Match text that vLLM does not treat as a regex. It is never listed in `unusable`."""
        if self._guesses is None:
            self._guesses = Regexes()
        with suppress(InputError):
            return self._guesses.match(f"(?:{pattern})$" if whole else pattern, name)
        return False

    def _compile(self, pattern: str) -> Any:
        if pattern not in self._compiled:
            if len(self._compiled) >= MAX_REGEXES:
                raise InputError(f"the config has more than the limit of {MAX_REGEXES:,} regexes")
            self._compiled[pattern] = self._try_to_compile(pattern)
        return self._compiled[pattern]

    def _try_to_compile(self, pattern: str) -> Any:
        import regex  # noqa: PLC0415 (slow, and most configs hold no regex)

        counts = (max(1, int(count)) for count in _COUNTED_REPEAT.findall(pattern))
        self._unrolled += 0 if len(pattern) > _MAX_LENGTH else math.prod(counts) - 1
        if len(pattern) > _MAX_LENGTH or self._unrolled > _MAX_UNROLLED:
            self._gave_up = True
            self.unusable[pattern] = "it is too long, or repeats too often, to compile"
            return None
        try:
            return regex.compile(pattern)
        except Exception as error:  # the parser also lets KeyError and RecursionError through
            if not self._invalid_is_harmless:
                self.unusable[pattern] = f"it is not a valid regex: {error}"
            return None
