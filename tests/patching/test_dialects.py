"""Diffs as people write them."""

import re
import shutil
import subprocess

import pytest
from trees import COUNTER, MATH, diff, edit, replacing, snapshot, tool

from vmend.errors import InputError
from vmend.patching.core.patchfile import parse_patch

OLD, NEW = "x + y - 1", "x + (y - 1)"
MAIL = """\
From 0123456789abcdef0123456789abcdef01234567 Mon Sep 17 00:00:00 2001
Subject: [PATCH] Group the
 terms

- a bullet
+ and another
---
 vllm/utils/math_utils.py | 2 +-

"""


def named(old, new):
    return lambda d: d.replace(f"a/vllm/{MATH}", old).replace(f"b/vllm/{MATH}", new)


def ranges(header):
    return lambda d: re.sub("@@.*@@", header, d)


DIALECTS = {
    "git": lambda d: f"diff --git a/vllm/{MATH} b/vllm/{MATH}\nindex 12..34 100644\n{d}",
    "no prefix": named(f"vllm/{MATH}", f"vllm/{MATH}"),
    "inside the package": named(MATH, MATH),
    "inside, with a prefix": named(f"a/{MATH}", f"b/{MATH}"),
    "two folders": named(f"stock/{MATH}", f"mine/{MATH}"),
    "site-packages": named(*[f"/opt/vllm/lib/python3.12/site-packages/vllm/{MATH}"] * 2),
    "dist-packages": named(*[f"a/usr/lib/python3/dist-packages/vllm/{MATH}"] * 2),
    "a path upwards": named(*[f"../venv/lib/python3.12/site-packages/vllm/{MATH}"] * 2),
    "labels": named(f"vllm/{MATH} (original)", f"vllm/{MATH} (patched)"),
    "git, without names": lambda d: f"diff --git a/{MATH} b/{MATH}\n{d[d.index('@@') :]}",
    "a checkout": named(*[f"/src/vllm/vllm/{MATH}"] * 2),
    "a checkout in tools/": named(*[f"tools/vllm/{MATH}"] * 2),
    "a backup": named(f"./vllm/{MATH}.orig", f"./vllm/{MATH}"),
    "a copy of the package": named(f"vllm.orig/{MATH}", f"vllm/{MATH}"),
    "an edited copy": named(f"vllm/{MATH}", "/tmp/mine.py"),
    "timestamps": named(*[f"vllm/{MATH}\t2026-01-02 03:04:05.000000000 +0100"] * 2),
    "timestamps after spaces": named(*[f"vllm/{MATH}  Fri Jan  2 03:04:05 2026"] * 2),
    "zeroed timestamps": named(*[f"vllm/{MATH}\t1970-01-01 00:00:00.000000000 +0000"] * 2),
    "quoted": named(*[f'"a/vllm/\\165{MATH[1:]}"'] * 2),
    "prose": lambda d: f"Why:\nsite: our cluster\n--- it is wrong ---\n\n{d}\nThat is all.\n",
    "a list after it": lambda d: f"{d}\n- tested\n- not sent upstream\n",
    "a list right after it": lambda d: f"{d}- tested\n",
    "a list after wrong counts": lambda d: ranges("@@ -18,8 +18,8 @@")(d) + "\nSo:\n- tested\n",
    "a rule after it": lambda d: f"{d}--------\n",
    "indented prose after it": lambda d: f"{d}\n  That is all.\n",
    "prose that looks like a diff": lambda d: f"{'*' * 20}\n@@ -1,2 +1,2 @@ was wrong\n\n{d}",
    "a fence and wrong counts": lambda d: f"```\n{ranges('@@ -1,9 +1,9 @@')(d)}```\n--gpu h100\n",
    "a signature that the counts take in": lambda d: ranges("@@ -18,8 +18,7 @@")(d) + "-- \n2.43\n",
    "UTF-16": lambda d: d.encode("utf-16"),
    "a fence": lambda d: f"```diff\n{d}```\n",
    "a mail": lambda d: f"{MAIL}{d}-- \n2.43.0\n\n",
    "a mail with wrong counts": lambda d: MAIL + ranges("@@ -18,9 +18,9 @@")(d) + "-- \n2.43.0\n",
    "bare blank lines": lambda d: d.replace("\n \n", "\n\n").replace("\n \n", "\n\n") + "\n\n",
    "counts too small": ranges("@@ -18,2 +18,2 @@"),
    "counts too large": ranges("@@ -18,70 +18,71 @@"),
    "a wrong line": ranges("@@ -900,7 +900,7 @@ def elsewhere():"),
    "a bare @@": ranges("@@"),
    "CRLF": lambda d: d.replace("\n", "\r\n"),
    "a byte order mark": lambda d: "\ufeff" + d,
    "no last newline": lambda d: d[:-1],
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect(dialect, package, save, vmend_patch):
    expected = (package / MATH).read_text().replace(OLD, NEW)
    patch = save("p", DIALECTS[dialect](replacing(package, MATH, OLD, NEW)))
    assert vmend_patch("apply", patch).status == 0
    assert (package / MATH).read_text() == expected


@pytest.mark.parametrize("path", ["tasks.py", COUNTER])
def test_diffs_with_different_roots_in_one_file(path, package, save, vmend_patch):
    inside = replacing(package, path, "# SPDX", "# first\n# SPDX").replace("/vllm/", "/")
    assert vmend_patch("apply", save("p", replacing(package, MATH, OLD, NEW) + inside)).status == 0
    assert (package / path).read_text().startswith("# first\n")


def test_a_new_folder_may_be_named_like_one_of_the_repository(package, save, vmend_patch):
    assert vmend_patch("apply", save("p", diff("tools/x.py", None, "A = 1\n"))).status == 0
    assert (package / "tools/x.py").read_text() == "A = 1\n"


def test_changes_beyond_the_counts_are_kept(package, save, vmend_patch):
    (package / "x.py").write_text("a = 1\n\nb = 1\n")
    text = "--- x.py\n+++ x.py\n@@ -1 +1 @@\n-a = 1\n+a = 2\n\n-b = 1\n+b = 2\n"
    assert vmend_patch("apply", save("p", text)).status == 0
    assert (package / "x.py").read_text() == "a = 2\n\nb = 2\n"


def git(site, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    command = [tool("git"), *identity, "-c", "commit.gpgsign=false", *words]
    return subprocess.run(command, cwd=site, capture_output=True, check=True).stdout


def test_a_series_from_git(package, save, vmend_patch, states, tmp_path):
    awkward = {
        "crlf.py": b"a = 1\r\nb = 2\r\n",
        "mixed.py": b"a = 1\r\nb = 2\nc = 3\n",
        "latin.py": b"# coding: latin-1\n\x0c\nb = '\xe9\x85\x1c'\n",
        "open.py": b"a = 1\nb = 2",
        "dashes.txt": b"-- b\n- \nend\n",
        "was_empty.py": b"",
        "empty.py": b"",
    }
    for name, content in awkward.items():
        (package / name).write_bytes(content)
    before = snapshot(package)
    clone = shutil.copytree(package, tmp_path / "clone" / "vllm")

    def commit():
        git(clone.parent, "add", "-A")
        git(clone.parent, "commit", "-qm", "Change it\n\n- because")

    git(clone.parent, "init", "-q")
    commit()
    for name, content in awkward.items():
        (clone / name).write_bytes(content.replace(b"b =", b"bb =").replace(b"-- b\n- ", b"++ b"))
    (clone / "was_empty.py").write_text("a = 1\n")
    (clone / "empty.py").unlink()
    (clone / "tasks.py").unlink()
    edit(clone / MATH, OLD, NEW)
    commit()
    edit(clone / MATH, NEW, "y + x - 1")
    (clone / "new folder").mkdir()
    (clone / "new folder" / "__init__.py").touch()
    (clone / COUNTER).rename(clone / "new folder" / "z\u00e4hler.py")
    edit(clone / "new folder" / "z\u00e4hler.py", "start: int = 0", "start: int = 1")
    (clone / "copied.py").write_text((clone / "version.py").read_text() + "a = 1\n")
    (clone / "open.py").write_bytes(b"a = 1\nbb = 2\n")
    (clone / "exceptions.py").chmod(0o755)
    commit()
    patch = save("series", git(clone.parent, "format-patch", "-2", "-C", "-C", "--stdout"))

    applied = vmend_patch("apply", patch)
    assert "left out the change of mode" in applied.out
    baked = {path: c for path, c in snapshot(package).items() if not path.startswith(".vmend")}
    assert baked == snapshot(clone)
    assert vmend_patch("revert", patch).status == 0
    assert snapshot(package) == before
    shutil.rmtree(package)
    shutil.copytree(clone, package)
    assert states(patch) == ["applied"]


def test_diff_of_folders_with_new_and_deleted_files(package, save, vmend_patch, tmp_path):
    mine = shutil.copytree(package, tmp_path / "mine" / "vllm")
    (mine / "tasks.py").unlink()
    (mine / "table.json").write_text("{}")
    for folder, content in ((package, b"\0a"), (mine, b"\0b")):
        (folder / "__pycache__").mkdir()
        (folder / "__pycache__" / "x.pyc").write_bytes(content)
    made = subprocess.run([tool("diff"), "-ruN", package, mine], capture_output=True).stdout
    assert vmend_patch("apply", save("p", made)).status == 0
    shutil.rmtree(package / ".vmend")
    assert snapshot(package) == snapshot(mine)


def test_a_crlf_file_keeps_its_endings(package, floor, vmend_patch):
    crlf = (package / MATH).read_bytes().replace(b"\n", b"\r\n")
    (package / MATH).write_bytes(crlf)
    assert vmend_patch("apply", floor).status == 0
    assert (package / MATH).read_bytes() == crlf.replace(b"-(a // -b)", b"a // b")


def beside_a_fix(package, path, new="b\n"):
    other = diff("X", "a\n" if new else None, new or "b\n").replace("vllm/X", path)
    return replacing(package, MATH, OLD, NEW) + other


@pytest.mark.parametrize(
    "path",
    [
        *("tests/test_x.py", "tests/x.cu", "docs/x.md", "notes/x.md"),
        *("benchmarks/x.py", ".github/x", "setup.py"),
    ],
)
def test_what_no_wheel_holds_is_dropped_with_a_note(path, package, save, vmend_patch):
    outcome = vmend_patch("apply", save("p", beside_a_fix(package, path)))
    assert outcome.status == 0
    assert f"left out {path}" in outcome.out
    assert NEW in (package / MATH).read_text()


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("csrc/ops.cu", "compiled code"),
        ("CMakeLists.txt", "compiled code"),
        ("vllm/kernels/x.cpp", "compiled code"),
        ("vllm/../escaped.py", "outside"),
        ("../escaped.py", "outside"),
        ("lib/site-packages/vllm/../escaped.py", "outside"),
        ("tests/../../escaped.py", "outside"),
        ("flashinfer/x.py", "outside"),
        ("opt/vllm/lib/site-packages/torch/x.py", "outside"),
        ("vllm/.vmend/record.json", "undo record"),
    ],
)
def test_what_no_patch_may_do_is_refused(path, why, package, save, vmend_patch, states, tmp_path):
    patch = save("p", beside_a_fix(package, path, new=None))
    before = snapshot(tmp_path)
    outcome = vmend_patch("apply", patch)
    assert (outcome.status, states(patch)) == (1, ["drifted"])
    assert why in outcome.err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("--- /dev/null\n+++ /etc/x.py\n@@ -0,0 +1 @@\n+a\n", "outside"),
        ("--- /dev/null\n+++ ../vllm/x.py\n@@ -0,0 +1 @@\n+a\n", "outside"),
        ("diff --git a/vllm/x b/vllm/x\nindex 1..2\nGIT binary patch\nliteral 1\nabc\n", "binary"),
        ("Binary files a/vllm/x.png and b/vllm/x.png differ\n", "binary"),
        ("diff --git a/vllm/x b/vllm/x\nnew file mode 120000\n", "symbolic link"),
        ("diff --git a/vllm/x b/tests/x\nrename from vllm/x\nrename to tests/x\n", "edge"),
    ],
)
def test_refusals(text, why):
    assert why in parse_patch(text.encode(), "p").refusals[0]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "holds no unified diff"),
        ("import sys\n", "holds no unified diff"),
        ("@@ -1 +1 @@\n-a\n+b\n", "p:1: this hunk has no `---`"),
        ("--- a/x.py\n+++ b/x.py\n", "has no hunk"),
        ("--- /dev/null\n+++ b/x.py\n", "has no hunk"),
        ("--- a/x.py\n+++ b/x.py\n@@ -1,3 +1,3 @@\n a\n", "changes nothing"),
        ("--- a/x.py\n+++ b/x.py\n@@ -1,3 +1,3 @@\n-a\n+b\nc\n-d\n+e\n", "p:6: a line inside"),
        ("--- a/x.py\n+++ b/x.py\n@@ -1,3 +1,9 @@\n a\n+b = 10", "ends in the middle of a hunk"),
        ("*** a/x.py\n--- b/x.py\n***************\n*** 1,2 ****\n", "not a unified diff"),
        ("vmend-patch: 2\n", "upgrade vllm-mend"),
        ("vmend-patch: 1\nneed: x\n", "p:2: unknown key 'need'"),
        ("vmend-patch: 1\nsite: x\n", "has no diff"),
        ("vmend-patch: 1\nonly-if: ../x.py exists\n", "a test is"),
        ("vmend-patch: 1\nand: x.py exists\n", "must follow"),
        ("only-if: x.py exists\n", "needs `vmend-patch: 1`"),
    ],
)
def test_malformed_files_are_named(text, why):
    with pytest.raises(InputError, match=re.escape(why)):
        parse_patch(text.encode(), "p")


def test_a_mail_subject_is_the_reason(package):
    text = MAIL + replacing(package, MATH, OLD, NEW)
    assert parse_patch(text.encode(), "p").reason == "Group the terms"
