"""The undo record: which patches are baked into a package, and what each replaced.

It lies in the package's own `.vmend/`, so it travels with the tree into an image's next layer.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from .model import Content, Patch
from .patchfile import parse_patch
from .paths import RECORD_FOLDER
from .tree import Tree, fingerprint

FORMAT = 1
RECORD = f"{RECORD_FOLDER}/record.json"
JOURNAL = f"{RECORD_FOLDER}/journal.json"
OBJECTS = f"{RECORD_FOLDER}/objects"


class Step(NamedTuple):
    """What one patch did to one file, in fingerprints. None stands for no file."""

    before: str | None
    after: str | None
    mode: int | None = None  # of the file before


class Entry(NamedTuple):
    name: str
    digest: str
    source: str  # the fingerprint of the patch file
    steps: dict[str, Step]
    is_whole: bool = True  # false once something else has put back some of its files


class Record:
    """The entries in the order they were baked, less what a reinstall has wiped out since."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.entries: list[Entry] = []
        self.wiped: list[Entry] = []  # those that lost all their files, or some
        if (text := tree.read(RECORD)) is not None:
            build, self.entries = _decode(text, tree.package / RECORD)
            self._forget_restored_files(is_new_build=build != tree.build)

    def find(self, patch: Patch) -> Entry | None:
        whole = (entry for entry in reversed(self.entries) if entry.is_whole)
        return next((entry for entry in whole if entry.digest == patch.digest), None)

    def is_untouched(self, entry: Entry) -> bool:
        """Whether only later entries have changed this entry's files."""
        later = self.entries[self.entries.index(entry) :]
        return all(
            any(each is entry for each in self._unbroken(path, later)) for path in entry.steps
        )

    def history(self, path: str) -> list[Entry]:
        """The entries that made the file what it is now, the latest first."""
        return list(self._unbroken(path, self.entries))

    def original(self, path: str) -> Content:
        """The file without the patches that are baked into it."""
        history = self.history(path)
        return self.content(history[-1].steps[path].before) if history else self._tree.read(path)

    def content(self, name: str | None) -> Content:
        return read_object(self._tree, name)

    def patch(self, entry: Entry) -> Patch:
        return parse_patch(self.content(entry.source) or b"", entry.name, is_stored=True)

    def _unbroken(self, path: str, entries: list[Entry]) -> Iterator[Entry]:
        state = fingerprint(self._tree.read(path))
        for entry in reversed(entries):
            if step := entry.steps.get(path):
                if step.after != state:
                    return
                state = step.before
                yield entry

    def _forget_restored_files(self, *, is_new_build: bool) -> None:
        paths = {path for entry in self.entries for path in entry.steps}
        cuts = {path: self._first_lost(path, is_new_build) for path in paths}
        kept = []
        for at, entry in enumerate(self.entries):
            steps = {path: step for path, step in entry.steps.items() if at < cuts[path]}
            if len(steps) < len(entry.steps):
                entry = entry._replace(steps=steps, is_whole=False)
            if not entry.is_whole:
                self.wiped.append(entry)
            if steps:
                kept.append(entry)
        self.entries = kept

    def _first_lost(self, path: str, is_new_build: bool) -> int:
        """The index of the first entry whose work on this file has been undone by other means."""
        content = self._tree.read(path)
        state = fingerprint(content)
        steps = [(at, e.steps[path]) for at, e in enumerate(self.entries) if path in e.steps]
        is_ours = state == steps[-1][1].after
        if is_ours and not is_new_build:
            return len(self.entries)
        if self._tree.is_as_shipped(path, content) or (is_new_build and not is_ours):
            return 0
        undone = (at for at, step in reversed(steps) if step.before == state != step.after)
        return len(self.entries) if is_ours else next(undone, len(self.entries))


def read_object(tree: Tree, name: str | None) -> Content:
    content = None if name is None else tree.read(f"{OBJECTS}/{name}")
    if fingerprint(content) != name:
        raise _damaged(tree.package / OBJECTS / str(name), "it is missing or changed")
    return content


def encode(entries: list[Entry], tree: Tree) -> bytes:
    patches = [
        {
            "name": entry.name,
            "digest": entry.digest,
            "source": entry.source,
            "whole": entry.is_whole,
            "files": {path: step._asdict() for path, step in entry.steps.items()},
        }
        for entry in entries
    ]
    document = {"format": FORMAT, "build": tree.build, "patches": patches}
    return json.dumps(document, indent=1).encode() + b"\n"


def _decode(text: bytes, file: Path) -> tuple[str | None, list[Entry]]:
    document = read_document(text, file)
    try:
        return document["build"], [
            Entry(p["name"], p["digest"], p["source"], read_steps(p["files"], file), p["whole"])
            for p in document["patches"]
        ]
    except (KeyError, TypeError) as error:
        raise _damaged(file, repr(error)) from None


def read_document(text: bytes, file: Path) -> dict[str, Any]:
    """The record or the journal, if it has a format that we know."""
    try:
        document: dict[str, Any] = json.loads(text)
        version = document["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(file, repr(error)) from None
    if version != FORMAT:
        raise InputError(
            f"{file} has format {version!r}, but this vmend reads format {FORMAT}; "
            "upgrade vllm-mend"
        )
    return document


def read_steps(files: Any, file: Path) -> dict[str, Step]:
    try:
        steps = {path: Step(**step) for path, step in files.items()}
    except (AttributeError, TypeError) as error:
        raise _damaged(file, repr(error)) from None
    for path in steps:
        if path.startswith("/") or ".." in path.split("/"):
            raise _damaged(file, f"{path} is outside the package")
    return steps


def _damaged(file: Path, why: str) -> InputError:
    return InputError(
        f"the undo record is damaged at {file} ({why}); "
        f"reinstall vLLM and delete its {RECORD_FOLDER} folder"
    )
