"""A command line with its environment. Show or store commands through this, to hide secrets."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vmend.deployment.words import flag_name, is_flag
from vmend.wording import one_line

HIDDEN = "***"

_SECRET_NAME = re.compile(r"(^|[-_])(key|token|password|secret)$", re.IGNORECASE)
_TAKES_SEVERAL = ("api-key",)
_SHORTEST_IN_PROSE = 4  # a shorter secret would also match parts of ordinary words


@dataclass(frozen=True, repr=False)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # on top of our own environment

    @property
    def shown(self) -> tuple[str, ...]:
        """The words, with `***` for each secret."""
        words = [*self.argv]
        for at, secret in self._secret_values():
            words[at] = words[at].removesuffix(secret) + HIDDEN
        return tuple(words)

    @property
    def shown_env(self) -> dict[str, str]:
        return {name: HIDDEN if _SECRET_NAME.search(name) else v for name, v in self.env.items()}

    def __str__(self) -> str:
        """The command as one shell-quoted line, with `***` for each secret."""
        assignments = (f"{name}={_quote(value)}" for name, value in self.shown_env.items())
        return " ".join([*assignments, *map(_quote, self.shown)])

    def __repr__(self) -> str:
        return f"Command({str(self)!r})"

    def without_secrets(self) -> tuple[str, ...]:
        """The words, less every flag that takes a secret. They still form a valid command."""
        secret = {at for at, _ in self._secret_values()}
        return tuple(
            word
            for at, word in enumerate(self.argv)
            if at not in secret and not (is_flag(word) and _SECRET_NAME.search(flag_name(word)))
        )

    def hide(self, text: str) -> str:
        """Text that may quote this command, such as an error of vLLM's, without the secrets."""
        secrets = [secret for _, secret in self._secret_values()]
        secrets += [value for name, value in self.env.items() if _SECRET_NAME.search(name)]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_IN_PROSE:
                text = re.sub(rf"(?<![\w./-]){re.escape(secret)}(?![\w/-])", HIDDEN, text)
        return text

    def _secret_values(self) -> Iterator[tuple[int, str]]:
        """The position and the value of each secret."""
        name = ""
        for at, word in enumerate(self.argv):
            if is_flag(word):
                name, (_, equals, value) = flag_name(word), word.partition("=")
                if equals and _SECRET_NAME.search(name):
                    yield at, value
                name = "" if equals else name
            elif _SECRET_NAME.search(name):
                yield at, word
                name = name if name in _TAKES_SEVERAL else ""


def _quote(word: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    if one_line(word) == word == word.encode(encoding, "replace").decode(encoding):
        return shlex.quote(word)
    # Escape unprintable text byte by byte, in the $'...' form of bash and zsh.
    try:
        data = os.fsencode(word)
    except UnicodeEncodeError:
        data = word.encode(errors="backslashreplace")
    spelled = (chr(b) if 32 <= b < 127 and chr(b) not in "\\'" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelled)}'"
