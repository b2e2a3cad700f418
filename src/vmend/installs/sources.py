"""A release's source files alone, for commands that only read them. They take about 70 MB."""

import http.client
import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from vmend import progress
from vmend.errors import NoVllmError
from vmend.installs import cache, wheel
from vmend.installs.install import unpack_wheel

_PYPI = "https://pypi.org/simple"
_LARGEST = 8 << 20
_COMPILED = (".so", ".a", ".cubin", ".h", ".hpp", ".cuh", ".cu", ".cpp", ".inl", ".pyc")


def fetch_sources(release: str) -> Path:
    """The `vllm/` folder of that release, fetched once."""
    folder = cache.sources_folder() / release
    with cache.workspace(release) as scratch:
        if not folder.is_dir():  # another process may have fetched it while we waited for the lock
            try:
                _save(_by_ranges(release), staged := scratch / "ranges")
            except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error):
                _save(_through_uv(release, scratch), staged := scratch / "whole")
            if not (staged / "vllm" / "__init__.py").is_file():
                raise NoVllmError(f"the wheel of vLLM {release} holds no `vllm` package")
            folder.parent.mkdir(exist_ok=True)
            staged.rename(folder)
    return folder / "vllm"


def _is_source(name: str, size: int) -> bool:
    top = posixpath.normpath(name).partition("/")[0]
    if top != "vllm":
        return top.startswith("vllm-") and name == f"{top}/RECORD"
    return name.endswith(".py") or (size <= _LARGEST and not name.endswith((*_COMPILED, "/")))


def _by_ranges(release: str) -> Iterator[tuple[str, bytes]]:
    named = map(os.environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    index = next(filter(None, named), _PYPI)
    is_uvs = any(map(os.environ.get, ("UV_OFFLINE", "UV_NO_INDEX", "UV_INDEX", "UV_FIND_LINKS")))
    if is_uvs or "@" in index or not index.startswith(("https://", "http://")):
        raise wheel.NoRangesError("only uv knows how to reach this index")
    doing = f"Fetching the source files of vLLM {release}"
    return wheel.read_wheel(wheel.find_wheel(index, release), _is_source, doing)


def _through_uv(release: str, scratch: Path) -> Iterator[tuple[str, bytes]]:
    with progress.task(f"Downloading the wheel of vLLM {release}, for its source files"):
        unpack_wheel(release, site := scratch / "site")
    for file in site.rglob("*"):
        name = str(file.relative_to(site))
        if file.is_file() and _is_source(name, file.stat().st_size):
            yield name, file.read_bytes()


def _save(files: Iterator[tuple[str, bytes]], folder: Path) -> None:
    for name, content in files:
        file = folder / posixpath.normpath(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
