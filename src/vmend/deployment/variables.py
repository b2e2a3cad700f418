"""`$NAME` and `${NAME:-default}`, which compose files and shell scripts share, and `.env` files."""

import re
from collections.abc import Mapping
from pathlib import Path

from vmend.deployment.files import read_text

_BARE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*])", re.ASCII)
_BRACED = re.compile(r"(\w+|[@*])(?:(:?)([-=+?])(.*))?", re.ASCII | re.DOTALL)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*[=:][ \t]*(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))""",
    re.MULTILINE,
)


class Variables:
    """Values by name. What cannot be expanded is empty, as in compose, and goes to `unresolved`."""

    def __init__(self, values: Mapping[str, str], unresolved: list[str]) -> None:
        self.values = dict(values)
        self.unresolved = unresolved

    def expand(self, text: str) -> str:
        pieces, at = [], 0
        while (dollar := text.find("$", at)) >= 0:
            pieces.append(text[at:dollar])
            value, at = self.expand_at(text, dollar)
            pieces.append(value)
        return "".join(pieces) + text[at:]

    def expand_at(self, text: str, dollar: int) -> tuple[str, int]:
        """The value of the reference that starts at `dollar`, and where the reference ends."""
        if text.startswith("$$", dollar):
            return "$", dollar + 2
        if bare := _BARE.match(text, dollar):
            return self._value(bare[1]), bare.end()
        if text.startswith("${", dollar) and (end := closing(text, dollar + 1)):
            return self._braced(text[dollar + 2 : end - 1]), end
        return "$", dollar + 1

    def _braced(self, body: str) -> str:
        match = _BRACED.fullmatch(body)
        if match is None:
            self.unresolved.append(f"${{{body}}} is not understood, and was read as empty")
            return ""
        name, colon, operator, alternative = match.groups()
        present = bool(self.values.get(name)) if colon else name in self.values
        if operator == "+":
            return self.expand(alternative) if present else ""
        if operator in ("-", "=") and not present:
            return self.expand(alternative)
        return self._value(name)

    def _value(self, name: str) -> str:
        if name not in self.values:
            self.unresolved.append(f"the variable {name} is not set, and was read as empty")
        return self.values.get(name, "")


def closing(text: str, opening: int) -> int | None:
    """The place just after the bracket that closes the one at `opening`."""
    opener = text[opening]
    steps, depth = {opener: 1, {"{": "}", "(": ")"}[opener]: -1}, 0
    for at in range(opening, len(text)):
        depth += steps.get(text[at], 0)
        if depth == 0:
            return at + 1
    return None


def read_env_file(path: Path, outer: Mapping[str, str]) -> dict[str, str]:
    """The assignments in a `.env` file. A value may refer to `outer`, and to earlier lines."""
    values: dict[str, str] = {}
    for match in _ASSIGNMENT.finditer(read_text(path).replace("\r\n", "\n")):
        name, literal, quoted, plain = match.groups()
        if literal is None:
            text = re.sub(r"\s#.*", "", plain).strip() if quoted is None else _unescape(quoted)
            literal = Variables({**values, **outer}, []).expand(text)
        values[name] = literal
    return values


def _unescape(text: str) -> str:
    meanings = {"n": "\n", "t": "\t", "r": "\r", '"': '"', "\\": "\\", "$": "$$"}
    return re.sub(r"\\(.)", lambda match: meanings.get(match[1], match[0]), text)
