"""Keep the few blocks of a log that matter. A search for bytes is quick; parsing lines is not."""

import codecs
import io
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from vmend.errors import InputError

_BLOCK = 32 << 10
_LONGEST_LINE = 256 << 10
_OF_A_START = (b"non-default args", b"LLM engine (v", b"init engine (", b"startup complete")
_OF_A_TRACEBACK = (b", line ",)
_OF_A_DEATH = (
    *(b"EngineCore failed", b"encountered a fatal", b"WorkerProc ", b"died unexpectedly"),
    *(b"Fatal Python error", b"Segfault encountered", b"terminate called"),
)
_ARCHIVES = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\3\4": "zip"}


class Block(NamedTuple):
    line: int  # the number of its first line
    lines: int
    data: bytes


class _Ends:
    """The first and the last blocks of one kind, each with its neighbours."""

    def __init__(self, words: tuple[bytes, ...], *, most: int, after: int) -> None:
        self._words, self._most, self._after = words, most, after
        self._owed = 0
        self.first: list[Block] = []
        self.last: deque[Block] = deque(maxlen=most)

    def offer(self, block: Block, before: Iterable[Block]) -> None:
        if any(word in block.data for word in self._words):
            new = [block] if self._owed else [*before, block]
            self._owed = self._after
        elif self._owed:
            new, self._owed = [block], self._owed - 1
        else:
            return
        (self.first if len(self.first) < self._most else self.last).extend(new)


def sift(file: IO[bytes], name: str) -> list[Block]:
    """At most a few megabytes, in order. A log of up to 2 MiB is kept whole."""
    ends = _Ends((b"",), most=32, after=0)
    starts = _Ends(_OF_A_START, most=32, after=1)
    tracebacks = _Ends(_OF_A_TRACEBACK, most=48, after=1)
    deaths = _Ends(_OF_A_DEATH, most=96, after=16)
    before: list[Block] = []
    for block in _blocks(_as_utf8(file, name)):
        for kind in (ends, starts, tracebacks):
            kind.offer(block, before)
        deaths.offer(block, _with_its_start(starts, before))
        before = [block]
    kinds = (ends, starts, tracebacks, deaths)
    return sorted({block for kind in kinds for block in (*kind.first, *kind.last)})


def _with_its_start(starts: _Ends, before: list[Block]) -> Iterator[Block]:
    yield from [*starts.last][-8:]
    yield from before


def _blocks(file: IO[bytes]) -> Iterator[Block]:
    line = 1
    while data := file.read(_BLOCK):
        data += (rest := file.readline(_LONGEST_LINE))
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(_LONGEST_LINE)
        if not data.endswith(b"\n"):
            data += b"\n"
        lines = data.count(b"\n")
        yield Block(line, lines, data)
        line += lines


def _as_utf8(file: IO[bytes], name: str) -> IO[bytes]:
    """PowerShell's `>` writes UTF-16."""
    buffered = io.BufferedReader(file, 1 << 20)  # type: ignore[type-var]
    start = buffered.peek(8)
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise InputError(f"{name} is compressed with {kind}; unpack it into `vmend diagnose -`")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.BufferedReader(_Recoded(io.TextIOWrapper(buffered, "utf-16", "replace", "\n")))
    return buffered


class _Recoded(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self._rest = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or self._text.read(_BLOCK).encode()
        given, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(given)] = given
        return len(given)
