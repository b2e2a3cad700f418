"""Enough of a shell's grammar to find a command in a start-up script. Nothing is ever run."""

import re
from collections.abc import Iterator, Sequence

from vmend.deployment.variables import Variables, closing

_REDIRECTION = re.compile(r"(?:\d|&)?(?:>>|>&|<&|<<-?|>|<)[ \t]*[^\s;&|]*")
_ALL_ARGUMENTS = re.compile(r'"\$@"|"\$\{@\}"|\$[@*]')
_COMMENT = re.compile(r"#.*")
_SINGLE_QUOTED = re.compile(r"'([^']*)'?")
_BACKTICKS = re.compile(r"`[^`]*`?")
_ASSIGNED = re.compile(r"[A-Za-z_]\w*=")


def commands(script: str, variables: Variables, arguments: Sequence[str]) -> Iterator[list[str]]:
    """The words of each simple command. Each is expanded only when asked for, so the caller can
    carry out the assignments in one before it takes the next."""
    variables.values.update({str(number): word for number, word in enumerate(arguments, 1)})
    reader = _Reader(script, variables, arguments)
    while not reader.finished:
        if words := reader.command():
            yield words


def is_assignment(word: str) -> bool:
    return _ASSIGNED.match(word) is not None


class _Reader:
    def __init__(self, script: str, variables: Variables, arguments: Sequence[str]) -> None:
        self._script = script
        self._variables = variables
        self._arguments = arguments
        self._at = 0
        self._words: list[str] = []
        self._word: str | None = None  # None between words; "" is the word ''

    @property
    def finished(self) -> bool:
        return self._at >= len(self._script)

    def command(self) -> list[str]:
        self._words = []
        while not self.finished:
            if self._word is None and self._between_words():
                continue
            if self._script[self._at] in ";&|()\n":
                self._at += 1
                break
            self._piece()
        self._end_word()
        return self._words

    def _between_words(self) -> bool:
        if self._take(_ALL_ARGUMENTS):
            self._words += self._arguments
            return True
        return bool(self._take(_COMMENT) or self._take(_REDIRECTION))

    def _piece(self) -> None:
        character = self._script[self._at]
        if character in "<>":
            self._end_word()
        elif character in "$`":
            self._add_unquoted(self._substitution())
        elif quoted := self._take(_SINGLE_QUOTED):
            self._add(quoted[1])
        elif self._next() == '"':
            self._double_quoted()
        elif character == "\\":
            if (escaped := self._next()) != "\n":
                self._add(escaped)
        elif character.isspace():
            self._end_word()
        else:
            self._add(character)

    def _double_quoted(self) -> None:
        self._add("")
        while not self.finished:
            if self._script[self._at] in "$`":
                self._add(self._substitution())
            elif (character := self._next()) == '"':
                return
            elif character == "\\" and self._script.startswith(tuple('"\\$`\n'), self._at):
                self._add(self._next().strip("\n"))
            else:
                self._add(character)

    def _substitution(self) -> str:
        start = self._at
        if self._script.startswith("$(", start):
            self._at = closing(self._script, start + 1) or len(self._script)
        elif not self._take(_BACKTICKS):
            value, self._at = self._variables.expand_at(self._script, start)
            return value
        source = self._script[start : self._at]
        self._variables.unresolved.append(f"{source} was not run, and was read as empty")
        return ""

    def _add_unquoted(self, value: str) -> None:
        if is_assignment(self._word or ""):
            self._add(value)
            return
        for number, field in enumerate(re.split(r"\s+", value)):
            if number:
                self._end_word()
            if field:
                self._add(field)

    def _add(self, text: str) -> None:
        self._word = (self._word or "") + text

    def _end_word(self) -> None:
        if self._word is not None:
            self._words.append(self._word)
        self._word = None

    def _next(self) -> str:
        self._at += 1
        return self._script[self._at - 1 : self._at]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._script, self._at):
            self._at = match.end()
        return match
