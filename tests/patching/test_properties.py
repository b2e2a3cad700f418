"""Random edits of real vLLM files, against GNU patch and against each other."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from trees import gnu_patch, python, snapshot, tool

from vmend.patching import baking, load_patches, overlay
from vmend.patching.core.hunks import Mismatch, patch_text
from vmend.patching.core.model import Change
from vmend.patching.core.patchfile import parse_patch
from vmend.patching.core.syntax import Compiler
from vmend.patching.diffing import unified_diff


@pytest.fixture(scope="module")
def real_files(engine):
    files = sorted(engine("0.24.0").package.rglob("*.py"))
    return [file for file in files if 1_000 < file.stat().st_size < 40_000]


def mangled(rng, lines):
    """Edits with no regard for syntax. Copies of nearby lines make the hard cases."""
    lines = lines.copy()
    for _ in range(rng.randint(1, 4)):
        at = rng.choice([0, len(lines), *rng.choices(range(len(lines) + 1), k=6)])
        near = max(at + rng.randint(-5, 5), 0)
        fresh = [b"new_%d = 1\n" % rng.randrange(10**6)] * rng.randint(0, 2)
        lines[at : at + rng.randint(0, 4)] = rng.choice([fresh, fresh, lines[near : near + 4]])
    if lines and rng.random() < 0.1:
        lines[-1] = lines[-1].rstrip(b"\n")
    return lines


def commented(rng, text):
    """Edits after which the file still compiles."""
    lines = text.splitlines(keepends=True)
    places = [at for at, line in enumerate(lines) if not lines[at - 1].endswith(b"\\\n")]
    for at in sorted(rng.sample(places, 3), reverse=True):
        is_comment = lines[at].startswith(b"#") and b'"""' not in lines[at]
        lines[at : at + is_comment] = [b"# note %d\n" % rng.randrange(10**6)]
    return b"".join(lines)


def gnu_diff(folder, path, old, new, context=3):
    (folder / "old").write_bytes(old)
    labels = ["--label", f"a/vllm/{path}", "--label", f"b/vllm/{path}"]
    command = [tool("diff"), f"-U{context}", *labels, folder / "old", "-"]
    return subprocess.run(command, input=new, capture_output=True).stdout


def hunks_of(patch):
    return parse_patch(patch, "p").sites[0].variants[0].diffs[0].hunks


def occurrences(lines, block):
    return sum(tuple(lines[at : at + len(block)]) == block for at in range(len(lines)))


@pytest.mark.parametrize("seed", range(4))
def test_we_agree_with_gnu_patch(seed, real_files, tmp_path):
    rng, compared = random.Random(seed), 0
    (tmp_path / "vllm").mkdir()
    for file in rng.sample(real_files, 150):
        old = file.read_bytes().splitlines(keepends=True)
        new = b"".join(mangled(rng, old))
        patch = gnu_diff(tmp_path, "x.py", b"".join(old), new, rng.choice([1, 2, 3, 3, 3]))
        if not patch:
            continue
        hunks = hunks_of(patch)
        assert patch_text(b"".join(old), hunks) == new, file

        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(old))
            old[at : at + rng.randint(0, 2)] = [b"# moved\n"] * rng.randint(0, 9)
        (tmp_path / "vllm" / "x.py").write_bytes(b"".join(old))
        # Where a hunk's result is in the file as well, it is open whether it has been made.
        is_unique = all(occurrences(old, hunk.old) == 1 for hunk in hunks)
        is_unique &= not any(occurrences(old, h.new) for h in hunks if len(h.new) >= len(h.old))
        if is_unique and gnu_patch(tmp_path, patch):
            assert patch_text(b"".join(old), hunks) == (tmp_path / "vllm/x.py").read_bytes(), file
            compared += 1
        elif any(not occurrences(old, h.old) and not occurrences(old, h.new) for h in hunks):
            with pytest.raises(Mismatch):
                patch_text(b"".join(old), hunks)
    assert compared > 75


def test_gnu_patch_reads_our_diffs(real_files, tmp_path):
    rng = random.Random(0)
    (tmp_path / "vllm").mkdir()
    changes = {"empty.py": Change(None, b""), 'odd "name".txt': Change(None, b"a")}
    for number, file in enumerate(rng.sample(real_files, 60)):
        old = Path(shutil.copy(file, tmp_path / "vllm" / f"{number}.txt")).read_bytes()
        changes[f"{number}.txt"] = Change(old, b"".join(mangled(rng, old.splitlines(True))))
    (tmp_path / "p.diff").write_bytes(unified_diff(changes))
    expected = {path: change.after for path, change in changes.items()}
    [status] = baking.judge(load_patches([str(tmp_path / "p.diff")]), tmp_path / "vllm")
    assert {
        path: change.after for path, change in status.changes.items()
    }.items() <= expected.items()
    assert status.state == "applies"
    assert gnu_patch(tmp_path, unified_diff(changes))
    assert snapshot(tmp_path / "vllm") == expected


def test_the_quick_syntax_check_agrees_with_the_full_one(real_files):
    rng, broken = random.Random(0), 0
    for file in rng.sample(real_files, 400):
        lines = file.read_bytes().splitlines(keepends=True)
        at = rng.randrange(len(lines))
        other = rng.choice([[], [rng.choice(lines)], [lines[at].lstrip()], [b'"""\n']])
        change = Change(b"".join(lines), b"".join([*lines[:at], *other, *lines[at + 1 :]]))
        full = Compiler().problem("x.py", change)
        assert Compiler(quick=True).problem("x.py", change) == full, (file, at)
        broken += full is not None
    assert 100 < broken < 350


READ_BACK = """
import importlib.util, linecache, pathlib, sys
for name in sys.argv[2:]:
    spec = importlib.util.find_spec(f"vllm.{name}")
    text = spec.loader.get_source(spec.name)
    assert "".join(linecache.getlines(spec.origin)) == text
    assert spec.loader.get_code(spec.name) == compile(text, spec.origin, "exec")
    pathlib.Path(sys.argv[1], f"{name}.py").write_text(text)
"""


@pytest.mark.parametrize("seed", range(4))
def test_baked_equals_overlaid_and_reverts_exactly(seed, real_files, package, save, tmp_path):
    rng = random.Random(seed)
    texts = {f"m{n}": file.read_bytes() for n, file in enumerate(rng.sample(real_files, 8))}
    for name, text in texts.items():
        (package / f"{name}.py").write_bytes(text)
    before, files = snapshot(package), []
    for number in range(12):
        old = {name: texts[name] for name in rng.sample(sorted(texts), 3)}
        texts |= {name: commented(rng, text) for name, text in old.items()}
        diffs = (gnu_diff(tmp_path, f"{name}.py", old[name], texts[name]) for name in old)
        files.append(save(f"p{number}", b"".join(diffs)))
    patches = load_patches(files)
    expected = {f"{name}.py": text for name, text in texts.items()}

    overlay.export(patches, tmp_path / "overlay")
    (tmp_path / "served").mkdir()
    words = ["-c", READ_BACK, tmp_path / "served", *texts]
    result = python(words, tmp_path / "overlay", package.parent)
    assert result.returncode == 0, result.stderr
    assert snapshot(tmp_path / "served") == expected
    assert snapshot(package) == before

    cut = rng.randrange(1, 12)
    baking.apply(patches[:cut], package)
    baking.apply(patches, package)
    assert expected.items() <= snapshot(package).items()
    baking.revert(files[cut:], package)
    baking.revert(files[:cut], package)
    assert snapshot(package) == before


def test_the_diff_between_two_releases(engine):
    """scripts/replay_releases.py takes any number of releases. One pair is enough here."""
    tool("git")
    script = Path(__file__).parents[2] / "scripts" / "replay_releases.py"
    later = engine("0.24.0")
    words = ["--python", later.python, "0.23.0", later.package.parent]
    result = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "exact both ways" in result.stdout
