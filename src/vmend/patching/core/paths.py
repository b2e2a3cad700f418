"""Tell which file of the vLLM package a diff means, and which diffs cannot be taken."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .model import FileDiff
from .unified import Section

RECORD_FOLDER = ".vmend"

_SITE_FOLDERS = ("site-packages", "dist-packages")
_BUILD_FOLDERS = ("csrc", "cmake", "rust")
_COMPILED = (
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".inl", ".pyx", ".rs"),
    *(".cmake", "CMakeLists.txt", ".so", ".cubin", ".pyc"),
)
# Folders of vLLM's repository that no wheel holds. It has `benchmarks/` too, but so does the
# package, so that name is told apart by the diff's other paths.
_NEVER_SHIPPED = ("tests", "docs", "examples")
_REPOSITORY_FOLDERS = (*_NEVER_SHIPPED, "tools", "docker", "requirements", "scripts")
_REPOSITORY_FILES = (
    *("setup.py", "use_existing_torch.py", "pyproject.toml"),
    *("README.md", "mkdocs.yaml", "MANIFEST.in"),
)
_DOCUMENTS = (".md", ".rst", ".ipynb")
_BACKUP_SUFFIXES = (".orig", ".bak", ".old", ".new", ".patched", "~")


class Rooted(NamedTuple):
    diffs: tuple[FileDiff, ...]
    notes: tuple[str, ...]
    refusals: tuple[str, ...]


class _Dropped(Exception):
    """The file is no part of an installed vLLM."""


class _Refused(Exception):
    """The change matters, but no patch can make it."""


def root_sections(sections: Sequence[Section]) -> Rooted:
    names = [_names(section) for section in sections]
    from_repository = any(name.startswith("vllm/") for pair in names for name in pair if name)
    diffs, notes, refusals = [], [], []
    for section, (old, new) in zip(sections, names, strict=True):
        try:
            diff = _root_section(section, old, new, from_repository)
        except _Dropped:
            notes.append(f"left out {new or old}, which is no part of an installed vLLM")
        except _Refused as refusal:
            refusals.append(f"{new or old} {refusal}")
        else:
            if section.changes_mode:
                notes.append(f"left out the change of mode of {new}")
            if diff.hunks or diff.source != diff.target:
                diffs.append(diff)
    return Rooted(tuple(diffs), tuple(notes), tuple(refusals))


def package_path(name: str) -> str | None:
    """The path inside the package that a name stands for, if it stands for one."""
    try:
        return _inside_package(name, from_repository=False)
    except (_Dropped, _Refused):
        return None


def _root_section(
    section: Section, old: str | None, new: str | None, from_repository: bool
) -> FileDiff:
    if old and new and _may_be_a_module(old):
        # Diffs that were joined by hand can have different roots. Its content will tell.
        from_repository = False
    source, target = (_try_inside(name, from_repository) for name in (old, new))
    if source is None and target is None:
        raise _Dropped
    if section.is_binary:
        raise _Refused("is a binary file")
    if section.is_link:
        raise _Refused("is a symbolic link or a submodule")
    if section.move and not (source and target):
        raise _Refused(f"is a {section.move} of {old}, across the edge of the vLLM package")
    return FileDiff(source, target, section.hunks, section.move == "copy")


def _may_be_a_module(name: str) -> bool:
    return name.endswith(".py") and not name.startswith("benchmarks/")


def _try_inside(name: str | None, from_repository: bool) -> str | None:
    try:
        return None if name is None else _inside_package(name, from_repository)
    except _Dropped:
        return None


def _names(section: Section) -> tuple[str | None, str | None]:
    """Both names without `a/` and `b/`. Unless the file moves, they are made one."""
    old, new = section.old_name, section.new_name
    if section.move:
        return old, new
    if old and new and old != new:
        old = new = _one_name(old, new)
    return _strip_prefix(old), _strip_prefix(new)


def _one_name(old: str, new: str) -> str:
    """The name to trust, as in `diff x.py.orig x.py` or `diff vllm/x.py /tmp/mine.py`."""
    old_top, _, old_rest = old.partition("/")
    new_top, _, new_rest = new.partition("/")
    if old_rest and old_rest == new_rest and "vllm" not in (old_top, new_top):
        return f"b/{new_rest}"

    def trust(name: str) -> tuple[bool, ...]:
        is_backup = name.endswith(_BACKUP_SUFFIXES)
        return "vllm" in name.split("/"), not is_backup, not name.startswith("/")

    return max(new, old, key=trust)


def _strip_prefix(name: str | None) -> str | None:
    if name and name[:2] in ("a/", "b/", "i/", "w/", "c/"):
        name = name[2:]
    return name and name.removeprefix("./")


def _inside_package(name: str, from_repository: bool) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts or "\0" in name:
        raise _Refused("is not a file's name")
    installed = [at for at, part in enumerate(parts) if part in _SITE_FOLDERS]
    if ".." in parts[installed[-1] if installed else 0 :]:
        raise _Refused("may lead outside the vLLM package")
    if _is_repository_only(parts) or "__pycache__" in parts:
        raise _Dropped
    if _is_compiled(parts):
        raise _Refused("is compiled code, which only a new build of vLLM can change")
    roots = [at for at, part in enumerate(parts[:-1]) if part == "vllm"]
    if installed:
        roots = [at for at in roots if at == installed[-1] + 1]
    if roots:
        return _below_root(parts[roots[-1] + 1 :])
    if from_repository and (not parts[1:] or parts[0] == "benchmarks" or name.endswith(_DOCUMENTS)):
        raise _Dropped
    if from_repository or installed or name.startswith("/"):
        raise _Refused("is outside the vLLM package")
    return _below_root(parts)


def _below_root(parts: list[str]) -> str:
    if parts[0] == RECORD_FOLDER:
        raise _Refused("is part of vmend's undo record")
    if parts[0] in _NEVER_SHIPPED:  # the `vllm` above it was a checkout
        raise _Dropped
    if parts[0] in _BUILD_FOLDERS:
        raise _Refused("is compiled code, which only a new build of vLLM can change")
    return "/".join(parts)


def _is_repository_only(parts: list[str]) -> bool:
    top = parts[0]
    if top not in ("tests", "docs") and not {"vllm", *_SITE_FOLDERS}.isdisjoint(parts):
        return False
    is_hidden = top.startswith(".") and top != RECORD_FOLDER
    return is_hidden or top in (_REPOSITORY_FOLDERS if parts[1:] else _REPOSITORY_FILES)


def _is_compiled(parts: list[str]) -> bool:
    return parts[0] in _BUILD_FOLDERS or parts[-1].endswith(_COMPILED)
