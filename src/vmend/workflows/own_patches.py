"""The changes that a deployment makes to its vLLM, as patches for the rehearsal."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from vmend.deployment.entries import Entry
from vmend.errors import VmendError
from vmend.installs import Install
from vmend.patching import load_patches, startup
from vmend.patching.core.model import Change
from vmend.patching.diffing import unified_diff
from vmend.patching.overlay import require_fit

_MOST_FILES = 200


def own_patches(
    entry: Entry, vllm: Install, scratch: Path, *, stands_in: bool
) -> tuple[list[str], list[str]]:
    """The patches, and a note on each change that is not among them.

    `stands_in` means that the image holds another vLLM than this one.
    """
    groups, notes = [], []
    if entry.mounted and stands_in:  # a whole file of another release would fail in its own way
        notes.append("the files mounted over vLLM were not applied, since they are for the image's")
    elif len(files := dict(_mounted_files(entry))) > _MOST_FILES:
        notes.append(f"more than {_MOST_FILES} files are mounted over vLLM, so none was applied")
    elif diff := unified_diff({path: _change(vllm, path, file) for path, file in files.items()}):
        patch = scratch / hashlib.sha256(diff).hexdigest()[:12] / "mounted-files.patch"
        patch.parent.mkdir(exist_ok=True)
        patch.write_bytes(diff)
        groups.append([str(patch)])
    for folder in reversed(entry.overlays):
        try:
            manifest = startup.read_manifest(str(folder))
        except ValueError as error:
            notes.append(str(error))
            continue
        if manifest:
            groups.append(manifest[1])
        elif any((folder / name).exists() for name in ("vllm", "sitecustomize.py")):
            notes.append(f"the code in {folder}, on the server's PYTHONPATH, was not applied")
    patches: list[str] = []
    for group in filter(None, (*groups, [*entry.patches])):
        try:
            require_fit(load_patches([*patches, *group]), vllm.package)
        except VmendError as error:
            notes.append(f"the deployment's patches were not applied: {error}")
        else:
            patches += group
    return patches, notes


def _mounted_files(entry: Entry) -> Iterator[tuple[str, Path]]:
    for path, source in sorted(entry.mounted.items()):
        for file in source.rglob("*.py") if source.is_dir() else [source]:
            inside = Path(path, file.relative_to(source))
            if inside.suffix == ".py":
                yield str(inside), file


def _change(vllm: Install, path: str, file: Path) -> Change:
    installed = vllm.package / path
    return Change(installed.read_bytes() if installed.is_file() else None, file.read_bytes())
