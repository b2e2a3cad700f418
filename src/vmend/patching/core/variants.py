"""Work out what a variant does to a tree, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .hunks import Mismatch, patch_text, raise_together
from .model import Content, FileDiff, Reader, Variant

Edits = dict[str, Content]


def edited(read: Reader, edits: Mapping[str, Content]) -> Reader:
    """The tree with `edits` on top, later additions to them included."""
    return lambda path: edits[path] if path in edits else read(path)


def make(variant: Variant, read: Reader) -> Edits:
    """The new content of each of the variant's files. Raises Mismatch if it does not fit."""
    try:
        return _make_diffs(variant.diffs, read)
    except Mismatch:
        # In a series of commits, a later one may have rewritten the lines of an earlier one.
        is_series = sum(len(diff.paths) for diff in variant.diffs) > len(variant.paths)
        if is_series and unmake(variant, read) is not None:
            return {path: read(path) for path in variant.paths}
        raise


def unmake(variant: Variant, read: Reader) -> Edits | None:
    """The files as they were before the variant, if all of it is in them."""
    try:
        before = _make_diffs((diff.reversed() for diff in reversed(variant.diffs)), read)
        after = _make_diffs(variant.diffs, edited(read, before))
    except Mismatch:
        return None
    return before if changes_nothing(after, read) and not changes_nothing(before, read) else None


def is_made(variant: Variant, read: Reader) -> bool:
    try:
        return changes_nothing(make(variant, read), read)
    except Mismatch:
        return False


def changes_nothing(edits: Edits, read: Reader) -> bool:
    return all(read(path) == content for path, content in edits.items())


def _make_diffs(diffs: Iterable[FileDiff], read: Reader) -> Edits:
    edits: Edits = {}
    mismatches: list[Mismatch] = []
    failed: set[str] = set()
    for diff in diffs:
        if failed.intersection(diff.paths):  # a later commit, which builds on the one that failed
            continue
        # Git states a copy against the tree as it was, even if it also edits the original.
        view = read if diff.is_copy and diff.source and read(diff.source) else edited(read, edits)
        try:
            edits.update(_make_diff(diff, view))
        except Mismatch as mismatch:
            for each in (mismatch, *mismatch.others):
                each.path = each.path or diff.paths[0]
            mismatches.append(mismatch)
            failed.update(diff.paths)
    raise_together(mismatches)
    return edits


def _make_diff(diff: FileDiff, read: Reader) -> Edits:
    if diff.source is None:
        return _create(diff.paths[0], b"".join(b"".join(h.new) for h in diff.hunks), read)
    text = read(diff.source)
    if diff.target is None:
        if text is not None and patch_text(text, diff.hunks):
            raise Mismatch("the file to delete holds more than the patch expects")
        return {diff.source: None}
    if diff.source != diff.target:
        return _move(diff, diff.source, diff.target, read)
    if text is not None:
        return {diff.source: patch_text(text, diff.hunks)}
    if all(not hunk.old and hunk.old_start == 0 for hunk in diff.hunks):
        # `diff -N` and hand-written diffs add a file without naming /dev/null.
        return {diff.source: patch_text(b"", diff.hunks)}
    raise Mismatch("there is no such file")


def _create(path: str, content: bytes, read: Reader) -> Edits:
    if read(path) not in (None, content):
        mismatch = Mismatch("the file to add exists already, with other content")
        mismatch.path = path
        raise mismatch
    return {path: content}


def _move(diff: FileDiff, source: str, target: str, read: Reader) -> Edits:
    text, moved = read(source), read(target)
    if moved is not None and (text is None or (diff.is_copy and diff.hunks)):
        edits: Edits = {target: patch_text(moved, diff.hunks)}
    elif text is not None:
        edits = _create(target, patch_text(text, diff.hunks), read)
    else:
        raise Mismatch("there is no such file")
    return edits if diff.is_copy else {**edits, source: None}
