"""Where a checkpoint's bytes come from: a local folder here, or a repository in `hub`."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from vmend.checkpoint.header import Tensor
from vmend.checkpoint.limits import MAX_JSON_BYTES
from vmend.errors import InputError
from vmend.system.files import read_file
from vmend.system.waiting import in_threads

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 8 << 20
_LOCAL_READERS = 4  # a disk is faster with several reads under way, however few the cores
_PRIVATE_FOLDERS = (".git", ".cache")  # of the tools that fetched the checkpoint


class Source(Protocol):
    folder: Path | None
    revision: str | None
    token: str | None  # for the Hub, if the user named one
    gap: int  # reading this many unwanted bytes is cheaper than a second read
    span: int  # the most bytes of neighbouring tensors to join into one read
    max_reads: int | None  # how many scattered reads one check may make

    def top_files(self) -> list[str]:
        """The files of the top folder, which is where vLLM looks."""

    def all_files(self) -> list[str]: ...

    def listed_files(self) -> list[str]:
        """The files that vLLM sees listed. A snapshot in the Hub's cache may hold only some."""

    def size(self, name: str) -> int | None:
        """None for a broken link."""

    def read_file(self, name: str) -> bytes: ...

    def stream(self, name: str, start: int, end: int, chunk: int = CHUNK) -> Iterator[bytes]:
        """Those bytes of the file, in pieces of `chunk` bytes but for the last."""

    def gather(self, tensors: Sequence[Tensor], buffer: memoryview) -> memoryview:
        """Read tensors of one file, in its order, end to end into `buffer`; return that part."""

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like the built-in, with as many reads at once as suits this source."""


def read_range(source: Source, name: str, start: int, end: int) -> bytes:
    return b"".join(source.stream(name, start, end))


class Folder:
    """A folder on disk, or just one file of it."""

    gap = 16 << 10
    span = 2 << 20  # still in the processor's cache when it is scanned
    max_reads: int | None = None
    token: str | None = None

    def __init__(self, path: Path, *, only: str | None = None, revision: str | None = None) -> None:
        self.folder: Path | None = path
        self.revision = revision
        self._path = path
        self._only = only
        self.on_the_hub: list[str] = []  # for a snapshot: the files of its repository

    def top_files(self) -> list[str]:
        if self._only:
            return [self._only]
        try:
            with os.scandir(self._path) as entries:
                return sorted(entry.name for entry in entries if _is_file(entry.path))
        except OSError as error:
            raise _unreadable(self._path, error) from None

    def all_files(self) -> list[str]:
        return [self._only] if self._only else list_folder(self._path).files

    def listed_files(self) -> list[str]:
        if self.on_the_hub or self._only:
            return self.on_the_hub
        # As vLLM's own listing, this follows no link to a folder and passes over unreadable ones.
        found = (Path(top, name) for top, _, names in os.walk(self._path) for name in names)
        return sorted(path.relative_to(self._path).as_posix() for path in found)

    def size(self, name: str) -> int | None:
        try:
            return (self._path / name).stat().st_size
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _unreadable(self._path / name, error) from None

    def read_file(self, name: str) -> bytes:
        return read_file(self._path / name, MAX_JSON_BYTES)

    def stream(self, name: str, start: int, end: int, chunk: int = CHUNK) -> Iterator[bytes]:
        path = os.path.join(self._path, name)
        try:
            with open(path, "rb", buffering=0) as file:
                for position in range(start, end, chunk):
                    wanted = min(chunk, end - position)
                    piece = os.pread(file.fileno(), wanted, position)
                    if len(piece) < wanted:
                        raise _cut_short(path, end)
                    yield piece
        except OSError as error:
            raise _unreadable(path, error) from None

    def gather(self, tensors: Sequence[Tensor], buffer: memoryview) -> memoryview:
        path, filled = os.path.join(self._path, tensors[0].file), 0
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for start, end in _runs(tensors):
                    if os.preadv(descriptor, [buffer[filled:][: end - start]], start) < end - start:
                        raise _cut_short(path, end)
                    filled += end - start
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(path, error) from None
        return buffer[:filled]

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        items = list(items)
        threads = min(_LOCAL_READERS, len(items) // 16)
        return in_threads(work, items, threads) if threads > 1 else map(work, items)


class Listing(NamedTuple):
    """Names relative to a checkpoint's folder."""

    files: list[str]
    folders: list[str]  # sentence-transformers has empty ones


def list_folder(folder: Path) -> Listing:
    """Links to folders are followed, as in vLLM, unless they point to a parent folder."""
    listing = Listing([], [])
    try:
        _walk(folder, "", frozenset(), listing)
    except OSError as error:
        raise _unreadable(error.filename, error) from None
    return Listing(sorted(listing.files), sorted(listing.folders))


def _walk(folder: Path, prefix: str, above: frozenset[Path], listing: Listing) -> None:
    real = folder.resolve()
    above |= {real, *real.parents}
    for path in folder.iterdir():
        name = prefix + path.name
        if os.path.isdir(path):
            if path.name not in _PRIVATE_FOLDERS and path.resolve() not in above:
                listing.folders.append(name)
                _walk(path, f"{name}/", above, listing)
        elif _is_file(path):
            listing.files.append(name)


def _runs(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The contiguous byte ranges that these tensors occupy."""
    start = end = tensors[0].start
    for tensor in tensors:
        if tensor.start != end:
            yield start, end
            start = tensor.start
        end = tensor.end
    yield start, end


def _is_file(path: str | Path) -> bool:
    """Pipes and devices would block a read. A broken link counts, since vLLM would try it."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return True


def _cut_short(path: str, end: int) -> InputError:
    return InputError(f"{path} is cut short: it ends before byte {end:,}")


def _unreadable(path: str | Path, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror or error}")
