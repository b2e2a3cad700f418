"""Serve patched modules in place of those on disk, and keep every view of their source true."""

from __future__ import annotations

import linecache
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import machinery
from importlib.util import MAGIC_NUMBER, decode_source, source_hash
from types import CodeType, ModuleType
from typing import Any

from . import graphs, resources
from .model import Content

_STOCK_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class Sources:
    """The patched files by their full paths. None hides a file that a patch deletes."""

    def __init__(
        self, files: Mapping[str, Content], bytecode: str, stop: Callable[[str], None]
    ) -> None:
        self.files = files
        self._bytecode = bytecode
        self._stop = stop

    def text(self, file: str) -> str | None:
        content = self.files.get(file)
        return None if content is None else decode_source(content)

    def code(self, file: str) -> CodeType:
        """Compiled once into a cache of our own. `__pycache__` belongs to the files on disk."""
        source = self.files[file] or b""
        key = b"%s%d%s\0%s" % (MAGIC_NUMBER, sys.flags.optimize, os.fsencode(file), source)
        cached = os.path.join(self._bytecode, source_hash(key).hex())
        with suppress(OSError, EOFError, ValueError, TypeError), open(cached, "rb") as stream:
            if isinstance(code := marshal.loads(stream.read()), CodeType):
                return code
        try:
            code = compile(source, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            self._stop(f"the patched {file} does not compile: {error}")
            raise
        partial = f"{cached}.{os.urandom(6).hex()}"
        try:
            os.makedirs(self._bytecode, exist_ok=True)
            with open(partial, "wb") as stream:
                marshal.dump(code, stream)
            os.replace(partial, cached)
        except OSError:
            with suppress(OSError):
                os.unlink(partial)
        return code


class PatchedLoader(machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, sources: Sources) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_data(self, path: str) -> bytes:
        content = self._sources.files.get(path)
        return super().get_data(path) if content is None else content

    def get_code(self, fullname: str | None) -> CodeType | None:
        if self.path in self._sources.files:
            return self._sources.code(self.path)
        return super().get_code(self.name)

    def get_resource_reader(self, name: str | None = None) -> Any:
        folder = os.path.dirname(self.path)
        if os.path.isdir(folder):
            return super().get_resource_reader(name)
        return resources.reader(folder, self._sources.files)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if self.name == graphs.MODULE:
            graphs.hash_patched_text(module, self._sources.text)


class _FolderFinder(machinery.FileFinder):
    """Finds the modules of one folder of the package.

    It works below `sys.meta_path`, so other people's import hooks get the patched modules too.
    """

    def __init__(self, folder: str, sources: Sources) -> None:
        self._folder = os.path.abspath(folder)
        super().__init__(self._folder, *_STOCK_LOADERS)
        self._sources = sources

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        files, base = self._sources.files, os.path.join(self._folder, name)
        spec = super().find_spec(fullname, target)
        for file, search in ((f"{base}/__init__.py", [base]), (f"{base}.py", None)):
            if files.get(file) is not None:
                return self._patched_spec(fullname, file, search)
        if spec is None or spec.origin is None or spec.origin in files:
            return self._namespace_spec(fullname, base)
        if fullname == graphs.MODULE:
            return self._patched_spec(fullname, spec.origin, spec.submodule_search_locations)
        return spec

    def _patched_spec(self, name: str, file: str, search: list[str] | None) -> machinery.ModuleSpec:
        spec = machinery.ModuleSpec(name, PatchedLoader(name, file, self._sources), origin=file)
        spec.has_location = True
        spec.submodule_search_locations = search
        return spec

    def _namespace_spec(self, name: str, folder: str) -> machinery.ModuleSpec | None:
        files = self._sources.files
        on_disk = os.listdir(folder) if os.path.isdir(folder) else []
        kept = [each for each in on_disk if f"{folder}/{each}" not in files]
        added = any(f.startswith(f"{folder}/") and text is not None for f, text in files.items())
        if not added and kept in ([], ["__pycache__"]):
            return None
        loader: Any = None if os.path.isdir(folder) else resources.AddedFolder(folder, files)
        spec = machinery.ModuleSpec(name, loader)
        spec.submodule_search_locations = [folder]
        return spec

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """What `pkgutil.iter_modules` lists."""
        import pkgutil

        stock = pkgutil.iter_importer_modules(  # type: ignore[attr-defined]
            machinery.FileFinder(self._folder, *_STOCK_LOADERS)
        )
        names = {name for name, _ in stock}
        for file in self._sources.files:
            if file.startswith(f"{self._folder}/"):
                names.add(file[len(self._folder) + 1 :].partition("/")[0].removesuffix(".py"))
        for name in sorted(names - {"__init__"}):
            if (spec := self.find_spec(name)) and spec.origin:
                yield prefix + name, spec.submodule_search_locations is not None


class _FolderImporter:
    """Wraps the finder, because `pkgutil` would list any `FileFinder` from the disk alone."""

    def __init__(self, finder: _FolderFinder) -> None:
        self.path = finder.path
        self.find_spec = finder.find_spec
        self.iter_modules = finder.iter_modules
        self.invalidate_caches = finder.invalidate_caches


def serve(package: str, sources: Sources) -> None:
    """From now on, this process imports the patched files."""

    def is_ours(folder: object) -> bool:
        return isinstance(folder, str) and f"{os.path.abspath(folder)}/".startswith(f"{package}/")

    def path_hook(folder: str) -> Any:
        if not is_ours(folder):
            raise ImportError("not a folder of vLLM")
        return _FolderImporter(_FolderFinder(folder, sources))

    sys.path_hooks.insert(0, path_hook)
    for folder in [*filter(is_ours, sys.path_importer_cache)]:
        del sys.path_importer_cache[folder]
    _show_patched_lines(sources)
    if sys.version_info < (3, 13):
        _print_tracebacks_in_python()


def _show_patched_lines(sources: Sources) -> None:
    """Tracebacks, `inspect`, Triton and TorchDynamo all read source through `linecache`."""
    read_from_disk = linecache.updatecache

    def updatecache(filename: str, module_globals: Any = None) -> list[str]:
        text = sources.text(filename)
        if text is None:
            return read_from_disk(filename, module_globals)
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
        # With no time of change, `checkcache` leaves the entry alone.
        linecache.cache[filename] = len(text), None, lines, filename
        return lines

    linecache.updatecache = updatecache
    for file in sources.files:
        linecache.cache.pop(file, None)


def _print_tracebacks_in_python() -> None:
    """Before Python 3.13, the default hooks are C code that reads the lines from disk."""

    def excepthook(*error: Any) -> None:
        import traceback

        traceback.print_exception(*error)

    def thread_excepthook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit and sys.stderr:
            print(f"Exception in thread {failure.thread and failure.thread.name}:", file=sys.stderr)
            excepthook(failure.exc_type, failure.exc_value, failure.exc_traceback)

    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = excepthook
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = thread_excepthook
