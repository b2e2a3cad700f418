"""Write changes as a diff that vmend, git and GNU patch all read."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from vmend.patching.core.hunks import find_all
from vmend.patching.core.judging import net_changes
from vmend.patching.core.model import Change, Content, Status
from vmend.patching.core.unified import split_lines

# More context only where it takes more to tell a place from its twin.
_CONTEXTS = (3, 6, 12, 24)


def diff_of_stack(statuses: Sequence[Status]) -> bytes:
    """One diff, or several in a row where something else changed a file between two patches."""
    runs: list[list[Status]] = [[]]
    left: dict[str, Content] = {}
    for status in statuses:
        if any(left.get(path, c.before) != c.before for path, c in status.changes.items()):
            runs.append([])
        runs[-1].append(status)
        left.update({path: change.after for path, change in status.changes.items()})
    return b"".join(unified_diff(net_changes(run)) for run in runs)


def unified_diff(changes: Mapping[str, Change]) -> bytes:
    changed = (item for item in sorted(changes.items()) if item[1].before != item[1].after)
    return b"".join(line for path, change in changed for line in _file_diff(path, change))


def _file_diff(path: str, change: Change) -> Iterator[bytes]:
    old_name, new_name = _quoted(f"a/vllm/{path}"), _quoted(f"b/vllm/{path}")
    yield b"diff --git %s %s\n" % (old_name, new_name)
    if change.before is None:
        old_name = b"/dev/null"
        yield b"new file mode 100644\n"
    if change.after is None:
        new_name = b"/dev/null"
        yield b"deleted file mode 100644\n"
    if change.before or change.after:
        yield b"--- %s\n+++ %s\n" % (old_name, new_name)
        yield from _hunks(split_lines(change.before or b""), split_lines(change.after or b""))


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for context in _CONTEXTS:
        groups = [*SequenceMatcher(None, old, new).get_grouped_opcodes(context)]
        if all(len(find_all(old, old[group[0][1] : group[-1][2]])) <= 1 for group in groups):
            break
    for group in groups:
        first, last = group[0], group[-1]
        yield b"@@ -%s +%s @@\n" % (_range(first[1], last[2]), _range(first[3], last[4]))
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _rows(b" " if tag == "equal" else b"-", old[old_start:old_end])
            yield from _rows(b"+", [] if tag == "equal" else new[new_start:new_end])


def _rows(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _quoted(path: str) -> bytes:
    name = os.fsencode(path)
    spelled = b"".join(
        b"%c" % c if 32 < c < 127 and c not in b'"\\' else b"\\%03o" % c for c in name
    )
    return name if spelled == name else b'"%s"' % spelled
