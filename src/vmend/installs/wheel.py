"""Read some files of a wheel on a package index, by range requests."""

import io
import re
import urllib.request
import zipfile
from collections.abc import Callable, Generator, Iterator
from html import unescape
from urllib.parse import unquote, urljoin, urlsplit

from vmend import progress
from vmend.system import waiting
from vmend.version import __version__

_PIECE = 1 << 16
_LARGEST_PAGE = 32 << 20
_GAP = 1 << 20  # reading this many unwanted bytes is cheaper than a second request


class NoRangesError(OSError):
    """The index or its file server does not offer what is needed."""


def find_wheel(index: str, release: str) -> str:
    """The address of the release's wheel. Its source files are the same on every machine."""
    page = f"{index.rstrip('/')}/vllm/"
    links = re.findall(r'href="([^"#]+)', _get(page, None)[1].decode(errors="replace"))
    wanted = re.compile(rf"vllm-{re.escape(release)}-[^/]+\.whl$")
    wheels = [urljoin(page, unescape(link)) for link in links]
    wheels = [url for url in wheels if wanted.search(unquote(urlsplit(url).path))]
    wheels = [url for url in wheels if url.startswith(("https://", "http://"))]
    if not wheels:
        raise NoRangesError(f"the index lists no wheel of vLLM {release}")
    return max(wheels, key=lambda url: "x86_64" in url)


def read_wheel(
    url: str, is_wanted: Callable[[str, int], bool], doing: str
) -> Iterator[tuple[str, bytes]]:
    """The name and content of each wanted file. zipfile checks each against its CRC."""
    remote = _Remote(url)
    with zipfile.ZipFile(remote) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        ends = [*(member.header_offset for member in members[1:]), archive.start_dir]
        spans: list[tuple[int, int, list[zipfile.ZipInfo]]] = []
        for member, end in zip(members, ends, strict=True):
            if is_wanted(member.filename, member.file_size):
                joins = bool(spans) and member.header_offset - spans[-1][1] < _GAP
                start, _, group = spans.pop() if joins else (member.header_offset, 0, [])
                group.append(member)
                spans.append((start, end, group))
        with progress.task(doing, sum(end - start for start, end, _ in spans)) as advance:
            for start, end, group in spans:
                remote.load(start, end, advance)
                yield from ((member.filename, archive.read(member)) for member in group)


class _Remote(io.RawIOBase):
    """A file on a server, of which one range at a time is in memory."""

    def __init__(self, url: str) -> None:
        self._url, self._position, self._start, self._held = url, 0, 0, b""
        self._size = int(_get(url, (0, 1))[0].rpartition("/")[2])

    def load(self, start: int, end: int, advance: progress.Advance | None = None) -> None:
        self._start, self._held = start, _get(self._url, (start, end), advance)[1]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = end = self._size if size < 0 else min(start + size, self._size)
        if start < end and not self._start <= start < end <= self._start + len(self._held):
            self.load(start, end)
        return self._held[start - self._start : end - self._start]


def _get(
    url: str, span: tuple[int, int] | None, advance: progress.Advance | None = None
) -> tuple[str, bytes]:
    """The reply's Content-Range and its body."""
    headers = {"User-Agent": f"vmend/{__version__}", "Accept": "text/html, */*;q=0.1"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"

    def parts() -> Generator[bytes, None, None]:
        request = urllib.request.Request(url, headers=headers)
        with urllib.request.urlopen(request, timeout=waiting.DOWNLOAD_SECONDS) as response:
            yield response.headers.get("Content-Range", "").encode()
            yield from iter(lambda: response.read1(_PIECE), b"")

    reply = waiting.within(waiting.DOWNLOAD_SECONDS, parts(), rate=waiting.DOWNLOAD_RATE)
    served, body = next(reply).decode(), bytearray()
    if span and not served.startswith(f"bytes {span[0]}-{span[1] - 1}/"):
        raise NoRangesError("the server does not serve ranges")
    for piece in reply:
        body += piece
        if advance:
            advance(len(piece))
        if len(body) > (span[1] - span[0] if span else _LARGEST_PAGE):
            raise NoRangesError("the server sent more than was asked for")
    return served, bytes(body)
