"""Patch files: a diff gives its result however it was saved, and damage gives a clear error."""

import re
from contextlib import suppress

from generated import damaged
from hypothesis import assume, example, given
from hypothesis import strategies as st

from vmend.errors import InputError
from vmend.patching.core.hunks import Mismatch, patch_text
from vmend.patching.core.model import Change
from vmend.patching.core.patchfile import parse_patch
from vmend.patching.diffing import unified_diff
from vmend.patching.loading import catalogue

# Lines that look like a diff's own, once they have their mark.
LINES = [b"a", b"b", b"c", b"", b" ", b"- ", b"-", b"-- a/x", b"++ b/x", b"@@ -1 +1 @@", b"\\ x"]
LINES += [b"diff --git a b", b"site: x", b"\xff", b"```", b"a\rb", b"2.43"]
PIECES = [b"\n", b"\r", b"@@", b"--- ", b"+++ ", b"\\", b'"', b"\0", b"../", b"/", b"9" * 5000]
PIECES += [b"\nsite: x\n", b"\nand: x exists\n", b"/dev/null", b"\nrename from a\nrename to b\n"]


@st.composite
def changes(draw):
    lines = st.lists(st.sampled_from(LINES), max_size=4)
    parts = draw(st.lists(st.tuples(lines, lines, lines), min_size=1, max_size=3))
    sides = ([line for part in parts for line in (*part[0], *part[side])] for side in (1, 2))
    old, new = (b"\n".join(side) + draw(st.sampled_from([b"\n", b"\n", b""])) for side in sides)
    assume(old and new and old != new)
    return old, new


def diff_of(change, path="x.py"):
    return unified_diff({path: Change(*change)})


def diffs_in(source):
    return parse_patch(source, "p").sites[0].variants[0].diffs


@example((b"\n", b"a\rb"))
@given(changes())
def test_a_diff_gives_the_new_text_and_its_reverse_the_old(change):
    (diff,) = diffs_in(diff_of(change))
    assert patch_text(change[0], diff.hunks) == change[1]
    assert patch_text(change[1], diff.reversed().hunks) == change[0]


@given(changes(), st.sampled_from(["crlf", "bom", "mail", "twice"]))
def test_how_it_was_saved_changes_nothing(change, way):
    source = diff_of(change)
    saved = {
        "crlf": source.replace(b"\n", b"\r\n"),
        "bom": b"\xef\xbb\xbf" + source,
        "mail": b"Subject: [PATCH] x\n\n- a list\n---\n" + source + b"-- \n2.43.0\n",
        "twice": source + diff_of(change, "y.py"),
    }
    assert diffs_in(saved[way])[0] == diffs_in(source)[0]


@given(st.text('aé "\\\t\n(1)', min_size=1, max_size=6))
def test_a_file_keeps_its_name(stem):
    (diff,) = diffs_in(diff_of((b"a\n", b"b\n"), f"d/{stem}.py"))
    assert diff.paths == (f"d/{stem}.py",)


@given(changes(), st.data())
def test_a_damaged_patch_is_refused_or_stays_inside_the_package(change, data):
    sources = st.sampled_from([diff_of(change), min((p.source for p in catalogue()), key=len)])
    with suppress(InputError, Mismatch):
        patch = parse_patch(data.draw(damaged(sources, st.sampled_from(PIECES))), "p")
        assert not any(re.search(r"^/|(^|/)\.\.(/|$)|\0", path) for path in patch.paths)
        for diff in patch.sites[0].variants[0].diffs:
            patch_text(change[0], diff.hunks)


def test_a_line_number_of_any_length_counts_as_none():
    source = diff_of((b"a\n", b"b\n")).replace(b"@@ -1", b"@@ -" + b"9" * 5000)
    assert patch_text(b"a\n", diffs_in(source)[0].hunks) == b"b\n"
