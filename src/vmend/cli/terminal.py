"""Everything that vmend prints goes through here, so that a user's text stays text."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TextIO

Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "cyan"]

_SGR = {
    "bold": "1",
    "dim": "2",
    "red": "1;31",
    "green": "1;32",
    "yellow": "1;33",
    "blue": "1;34",
    "cyan": "1;36",
}
# Control characters (but tab and newline), marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile(r"(?:`[^`\n]{1,60}`|\[[\d, ]{1,40}\]|\S)+")


class Styled(NamedTuple):
    """A piece of a line, coloured where the stream takes colour."""

    text: str
    style: Style


def say(*parts: str | Styled) -> None:
    """Print one line of the answer, on stdout."""
    _write(sys.stdout, parts)


def log(*parts: str | Styled) -> None:
    """Print one line about the work, on stderr."""
    _write(sys.stderr, parts)


def log_error(message: str) -> None:
    log(Styled("error", "red"), ": ", message.replace("\n", "\n  "))


def emit(document: Mapping[str, object]) -> None:
    """Print a JSON document on one line of stdout."""
    say(json.dumps(document))


def printable(text: str) -> str:
    """The text, with whatever a terminal would obey spelled out as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def shell_line(command: Sequence[str]) -> str:
    """The command as one line that a shell reads back as the same words."""
    return " ".join(map(_quote, command))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of an error message that offers the nearest choice; empty if none is near."""
    from difflib import get_close_matches

    choices = list(choices)
    near = get_close_matches(word, choices, n=1) or [c for c in choices if word and word in c]
    return f"; did you mean {near[0]!r}?" if near else ""


def width() -> int:
    """The columns to wrap prose at: the terminal's, within reason, and 80 in a pipe."""
    try:
        columns = os.get_terminal_size(sys.stdout.fileno()).columns
    except (OSError, ValueError):
        return 80
    return min(max(columns or 80, 60), 100)


def say_wrapped(lead: Sequence[str | Styled], text: str, indent: str | None = None) -> None:
    """Print prose after `lead`, wrapped. Names, `code` and [shapes] are never broken."""
    used = sum(len(_text(part)) for part in lead)
    indent = " " * used if indent is None else indent
    columns = width()
    line: list[str] = []
    for word in _WORD.findall(printable(text)):
        if line and used + len(word) > columns:
            say(*lead, " ".join(line))
            lead, used, line = [indent], len(indent), []
        line.append(word)
        used += len(word) + 1
    say(*lead, " ".join(line))


def say_table(rows: Sequence[Sequence[str | Styled]]) -> None:
    """Print rows in aligned columns. The first row is the heading."""
    texts = [[one_line(_text(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    widths[-1] = 0
    for number, (row, words) in enumerate(zip(rows, texts, strict=True)):
        parts: list[str | Styled] = []
        for cell, text, room in zip(row, words, widths, strict=True):
            style = cell.style if isinstance(cell, Styled) else None if number else "bold"
            parts += [Styled(text, style) if style else text, " " * (room + 2 - len(text))]
        say(*parts[:-1])


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _takes_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or is_terminal(stream)


def _text(part: str | Styled) -> str:
    return part.text if isinstance(part, Styled) else part


def _write(stream: TextIO, parts: Iterable[str | Styled]) -> None:
    colour = _takes_colour(stream)
    line = "".join(
        f"\x1b[{_SGR[part.style]}m{printable(part.text)}\x1b[0m"
        if colour and isinstance(part, Styled)
        else printable(_text(part))
        for part in parts
    )
    encoding = stream.encoding or "utf-8"
    stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def _quote(word: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    if one_line(word) == word == word.encode(encoding, "replace").decode(encoding):
        return shlex.quote(word)
    # What cannot be shown is spelled byte by byte, in the $'...' form of bash and zsh.
    try:
        data = os.fsencode(word)
    except UnicodeEncodeError:
        data = word.encode(errors="backslashreplace")
    spelled = (chr(b) if 32 <= b < 127 and chr(b) not in "\\'" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelled)}'"
