"""A vLLM tree with some patches on top, in memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from vmend.patching import journal
from vmend.patching.core.judging import judge_stack
from vmend.patching.core.model import Content, Patch, Status
from vmend.patching.core.paths import RECORD_FOLDER
from vmend.patching.core.record import RECORD, Record
from vmend.patching.core.syntax import Compiler
from vmend.patching.core.tree import Tree
from vmend.patching.rebase.source import Source, source_of
from vmend.patching.target import Target


class _Disk(Tree):
    @cached_property
    def paths(self) -> list[str]:
        found = []
        for folder, folders, names in os.walk(self.package):
            folders[:] = [name for name in folders if name not in ("__pycache__", RECORD_FOLDER)]
            prefix = f"{os.path.relpath(folder, self.package)}/".removeprefix("./")
            found += [prefix + name for name in names]
        return found


class Release:
    def __init__(self, disk: _Disk, python: Path | None, edits: Mapping[str, Content]) -> None:
        self._disk, self._python, self._edits = disk, python, edits
        self.package = disk.package
        self.compiler = Compiler(python=python)

    @classmethod
    def unpatched(cls, target: Target) -> Release:
        """The tree without the patches that vmend baked into it."""
        with journal.opened(target.package) as tree:
            record = Record(tree)
            baked = {path for entry in record.entries for path in entry.steps}
            originals = {path: record.original(path) for path in baked}
        return cls(_Disk(target.package), target.python, originals)

    def with_edits(self, edits: Mapping[str, Content]) -> Release:
        return Release(self._disk, self._python, {**self._edits, **edits})

    def after(self, status: Status) -> Release:
        return self.with_edits({path: change.after for path, change in status.changes.items()})

    def read(self, path: str) -> Content:
        return self._edits[path] if path in self._edits else self._disk.read(path)

    def source(self, path: str) -> Source:
        """Empty where there is no such file."""
        return source_of(path, self.read(path) or b"")

    def judge(self, patch: Patch) -> Status:
        tree = Tree(self.package, {**self._edits, RECORD: None})
        return judge_stack([patch], tree, Record(tree), self.compiler)[0]

    @cached_property
    def paths(self) -> list[str]:
        known = {*self._disk.paths, *self._edits}
        return sorted(path for path in known if self._edits.get(path, b"") is not None)

    @cached_property
    def folders(self) -> set[str]:
        return {path[: at.start()] for path in self.paths for at in re.finditer("/", path)}

    def search(self, word: str, pattern: str = "%s") -> Iterator[str]:
        """The modules in which `pattern` occurs, with `word` in the place of its `%s`."""
        needle = word.encode(errors="surrogateescape")
        regex = re.compile(pattern.encode().replace(b"%s", re.escape(needle)), re.MULTILINE)
        for path in self.paths:
            content = path.endswith(".py") and self.read(path)
            if content and needle in content and regex.search(content):
                yield path
