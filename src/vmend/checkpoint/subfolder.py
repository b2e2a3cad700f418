"""A folder inside a Hub repository, as a source of its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vmend.checkpoint.header import Tensor
from vmend.checkpoint.source import CHUNK, Source


class Subfolder:
    folder: Path | None = None

    def __init__(self, whole: Source, name: str) -> None:
        self._whole, self._prefix = whole, f"{name}/"
        self.revision, self.token, self.map = whole.revision, whole.token, whole.map
        self.gap, self.span, self.max_reads = whole.gap, whole.span, whole.max_reads

    def top_files(self) -> list[str]:
        return [name for name in self.all_files() if "/" not in name]

    def all_files(self) -> list[str]:
        inside = (name for name in self._whole.all_files() if name.startswith(self._prefix))
        return [name.removeprefix(self._prefix) for name in inside]

    def listed_files(self) -> list[str]:
        return self.all_files()

    def size(self, name: str) -> int | None:
        return self._whole.size(self._prefix + name)

    def read_file(self, name: str) -> bytes:
        return self._whole.read_file(self._prefix + name)

    def stream(self, name: str, start: int, end: int, chunk: int = CHUNK) -> Iterator[bytes]:
        return self._whole.stream(self._prefix + name, start, end, chunk)

    def gather(self, tensors: Sequence[Tensor], buffer: memoryview) -> memoryview:
        moved = [tensor._replace(file=self._prefix + tensor.file) for tensor in tensors]
        return self._whole.gather(moved, buffer)
