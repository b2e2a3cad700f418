"""A command line with its environment. Show or store commands through this, to hide secrets."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from vmend.deployment.words import flag_name, is_flag
from vmend.errors import UsageError, VmendError
from vmend.wording import one_line

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|[-_.]|api|access|auth|client|secret)"
    r"(key|token|password|passwd|secret|authorization|credentials?)$",
    re.IGNORECASE,
)
# A tokenizer's special tokens, and vLLM's switch for CORS.
_HARMLESS_NAME = re.compile(
    r"(^|[-_.])(bos|eos|pad|unk|sep|cls|mask|image|video|audio|start|end|per|from)[-_]token$"
    r"|allow[-_]credentials$"
)
# Secrets inside a longer text: in a URL's user part or query, and in JSON or a Python dict.
_EMBEDDED = (
    re.compile(r"""://[^\s/:@"']*:(?P<secret>[^\s/"]+)@"""),
    re.compile(r"""https?://(?P<secret>[^\s/:@"']+)@"""),
    re.compile(r"""[?&](?P<name>[\w-]+)=(?P<secret>[^\s&"']+)"""),
    re.compile(r'''"(?P<name>[\w.-]+)"\s*:\s*"(?P<secret>(?:[^"\\]|\\.)+)"'''),
    re.compile(r"""'(?P<name>[\w.-]+)'\s*:\s*'(?P<secret>(?:[^'\\]|\\.)+)'"""),
)
_TAKES_SEVERAL = ("api-key",)
_SHORTEST_IN_PROSE = 4  # a shorter secret would also match parts of ordinary words
_SHORTEST_INHERITED = 8  # our own environment has variables such as SORT_KEY=name


@dataclass(frozen=True, repr=False)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # on top of our own environment

    @property
    def shown(self) -> tuple[str, ...]:
        """The words, with `***` for each secret."""
        words = [*map(_hide_embedded, self.argv)]
        for at, secret in self._secret_values():
            words[at] = self.argv[at].removesuffix(secret) + HIDDEN
        return tuple(words)

    @property
    def shown_env(self) -> dict[str, str]:
        return {n: HIDDEN if _is_secret(n) else _hide_embedded(v) for n, v in self.env.items()}

    def __str__(self) -> str:
        """The command as one shell-quoted line, with `***` for each secret."""
        assignments = (f"{name}={_quote(value)}" for name, value in self.shown_env.items())
        return " ".join([*assignments, *map(_quote, self.shown)])

    def __repr__(self) -> str:
        return f"Command({str(self)!r})"

    def without_secrets(self) -> tuple[str, ...]:
        """The words, less every flag that takes a secret, and with `***` inside other values."""
        secret = {at for at, _ in self._secret_values()}
        return tuple(
            word
            for at, word in enumerate(self.shown)
            if at not in secret and not (is_flag(word) and _is_secret(_setting(word)))
        )

    def hide(self, text: str) -> str:
        """Text that may quote this command, such as an error of vLLM's, without the secrets."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            if len(secret) >= _SHORTEST_IN_PROSE and secret in text:
                text = re.sub(rf"(?<![\w./-]){re.escape(secret)}(?![\w/-]|\.\w)", HIDDEN, text)
        return _hide_embedded(text)

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """For the Python API, whose errors end up in its caller's logs."""
        try:
            yield
        except VmendError as error:
            if (message := self.hide(str(error))) == str(error):
                raise
            error.args = (message,)
            raise error from None

    def _secrets(self) -> set[str]:
        secrets = {secret for _, secret in self._secret_values()}
        secrets |= {value for name, value in self.env.items() if _is_secret(name)}
        inherited = (os.environ[name] for name in os.environ if _is_secret(name))
        secrets |= {value for value in inherited if len(value) >= _SHORTEST_INHERITED}
        texts = (*self.argv, *self.env.values())
        return secrets | {match["secret"] for text in texts for match in _embedded(text)}

    def _secret_values(self) -> Iterator[tuple[int, str]]:
        """The position and the value of each secret that is a flag's whole value."""
        name = ""
        for at, word in enumerate(self.argv):
            if is_flag(word):
                name, (_, equals, value) = _setting(word), word.partition("=")
                if equals and _is_secret(name):
                    yield at, value
                name = "" if equals else name
            elif _is_secret(name):
                yield at, word
                name = name if name in _TAKES_SEVERAL else ""


def words_of(given: Iterable[str | os.PathLike[str]], name: str) -> tuple[str, ...]:
    """A list that the Python API was given. One string would be taken apart into its letters."""
    if isinstance(given, str | bytes | os.PathLike):
        raise UsageError(f"`{name}` must be a list of words, not one string")
    return tuple(map(str, given))


def _setting(flag: str) -> str:
    """What a flag sets. vLLM reads `--some-config.a.b VALUE` as the key `b` of a JSON value."""
    _, dot, key = flag.partition("=")[0].rpartition(".")
    name = key if dot else flag_name(flag)
    # vLLM accepts any unambiguous prefix of a flag.
    meant = (full for full in ("api-key", "hf-token") if len(name) > 3 and full.startswith(name))
    return next(meant, name)


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _embedded(text: str) -> Iterator[re.Match[str]]:
    for pattern in _EMBEDDED:
        for match in pattern.finditer(text):
            if "name" not in pattern.groupindex or _is_secret(match["name"]):
                yield match


def _hide_embedded(text: str) -> str:
    pieces, position = [], 0
    for start, end in sorted(match.span("secret") for match in _embedded(text)):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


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
