"""A patch command loses nothing to a cut file, a full disk, a signal or a careless `-o`."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from trees import MATH, VMEND, diff, snapshot

from vmend.errors import InputError
from vmend.patching import baking, journal
from vmend.patching.core.patchfile import parse_patch

OLD = "".join(f"V{n} = {n}\n" for n in range(40))
NEW = OLD.replace("V5 ", "W5 ").replace("V9 ", "W9 ").replace("V30", "W30")
GIT = "diff --git a/vllm/v.py b/vllm/v.py\nindex 1234567..89abcde 100644\n"


def test_a_patch_that_is_cut_inside_a_hunk_is_refused():
    first = diff("new.py", None, "A = 1\nB = 2\n")
    lines = (first + GIT + diff("v.py", OLD, NEW)).splitlines(keepends=True)
    accepted = []
    for end in range(1, len(lines)):
        try:
            parse_patch("".join(lines[:end]).encode(), "p")
        except InputError:
            continue
        accepted.append(lines[end - 1])
    # At most two lines of context are missing, which an editor also does to blank ones.
    assert accepted == ["+B = 2\n", *(f" V{n} = {n}\n" for n in (10, 11, 12, 31, 32))]


def test_a_cut_patch_that_release_1_baked_is_still_reverted(package, vmend_patch):
    (package / "v.py").write_text(OLD)
    cut = diff("v.py", OLD, NEW).partition("+W5")[0].encode()
    baking.apply([parse_patch(cut, "cut", is_stored=True)], package)
    assert vmend_patch("status").status == vmend_patch("revert").status == 0
    assert (package / "v.py").read_text() == OLD


def test_a_huge_file_is_no_patch(vmend_patch, tmp_path):
    with open(tmp_path / "weights.patch", "wb") as file:
        file.truncate(4 << 30)
    assert "limit of 64 MiB" in vmend_patch("list", file.name).err


def test_no_signal_aborts_a_rollback(package, save, vmend_patch, monkeypatch):
    patch = save("p", "".join(diff(f"m{n}.py", None, "A = 1\n") for n in range(4)))
    before, put, calls = snapshot(package), journal._put, []

    def interrupted(folder, path, *rest):
        put(folder, path, *rest)
        calls.append(path)
        if "m1.py" in calls:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(journal, "_put", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert vmend_patch("apply", patch).status == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert calls[-4:] == ["m0.py", "m1.py"] * 2 and snapshot(package) == before


def test_a_mode_survives_a_rename_and_a_revert(package, save, vmend_patch):
    (tool := package / "tool.py").write_text("A = 1\n")
    tool.chmod(0o755)
    rename = (
        "diff --git a/vllm/tool.py b/vllm/t.py\nrename from vllm/tool.py\nrename to vllm/t.py\n"
    )
    for name, text in (("1", rename), ("2", diff("tool.py", None, "B = 2\n"))):
        assert vmend_patch("apply", save(name, text)).status == 0
    assert os.access(package / "t.py", os.X_OK) and not os.access(tool, os.X_OK)
    assert vmend_patch("revert").status == 0
    assert tool.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("output", ["script", "earlier", "link", "loop"])
def test_capture_overwrites_no_input(package, floor, vmend_patch, tmp_path, output):
    script, link, loop = (tmp_path / name for name in ("edit.sh", "link.patch", "loop"))
    script.write_text(f": <<'DIFF'\n{Path(floor).read_text()}DIFF\necho 'A = 1' >> $1/{MATH}\n")
    (package / "empty.py").touch()
    os.link(package / "empty.py", link)
    loop.symlink_to(loop)
    inputs = (script, Path(floor), package / "empty.py")
    before = [file.read_bytes() for file in inputs]
    out = {"script": script, "earlier": floor, "link": link, "loop": loop}[output]
    outcome = vmend_patch("capture", script, "-o", out, "--patch", floor, "--", "{vllm}")
    assert outcome.status == (0 if output == "link" else 2)
    assert [file.read_bytes() for file in inputs] == before


@pytest.mark.parametrize("action", ["export", "capture", "import", "rebase", "diff"])
def test_a_full_disk_leaves_nothing(package, save, tmp_path, action):
    table = "".join(f"ROW_{n} = {n}\n" for n in range(10_000))
    patch, site = save("large", diff("table.py", None, table)), package.parent
    (tmp_path / "table.py").write_text(table)
    (tmp_path / "edit.sh").write_text('for n in $(seq 20); do seq 2000 > "$1/t$n.py"; done\n')
    words = {
        "export": [patch, "-o", "new/out"],
        "capture": ["edit.sh", "-o", "new/out", "--", "{vllm}"],
        "import": ["table.py:vllm/table.py", "-o", "new/out"],
        "rebase": [patch, "--from", site, "-o", "new/out"],
        "diff": [patch],
    }[action]
    with open(tmp_path / "stdout", "wb") as stdout:
        result = subprocess.run(
            [*VMEND, "patch", action, "--vllm", site, *words],
            cwd=tmp_path,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            stdout=stdout,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16)),
        )
    assert result.returncode == 2 and result.stderr.endswith(b"File too large\n")
    assert not (tmp_path / "new").exists()
