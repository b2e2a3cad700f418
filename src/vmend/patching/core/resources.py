"""What `importlib.resources` sees of a folder that a patch adds, which is not on disk."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from .model import Content


def reader(folder: str, files: Mapping[str, Content]) -> Any:
    """A zip archive in memory is the standard library's one tree of files that needs no disk."""
    import zipfile
    from importlib import import_module

    archive = zipfile.ZipFile(io.BytesIO(), "w")
    archive.filename, name = os.path.split(folder)
    for file, content in files.items():
        if content is not None and file.startswith(f"{folder}/"):
            archive.writestr(name + file.removeprefix(folder), content)
    found = import_module("importlib.readers").FileReader(SimpleNamespace(path=f"{folder}/_"))
    found.path = zipfile.Path(archive, f"{name}/")
    return found


class AddedFolder:
    """The loader of such a folder if it has no `__init__.py`."""

    def __init__(self, folder: str, files: Mapping[str, Content]) -> None:
        self._folder, self._files = folder, files

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = None  # as Python sets it for a namespace package

    def get_resource_reader(self, name: str) -> Any:
        return reader(self._folder, self._files)
