"""From a patch script to a patch file."""

import os
import signal
import subprocess

import pytest
from trees import MATH, VMEND, snapshot, twin_of

EDIT = """
with open(path, "r+") as stream:  # in place, which would reach through a hard link
    text = stream.read()
    stream.seek(0)
    stream.truncate()
    stream.write(text.replace("-(a // -b)", "a // b"))
"""
FINDERS = {
    "sysconfig": "import sysconfig; root = sysconfig.get_paths()['purelib'] + '/vllm'",
    "sysconfig.get_path": "import sysconfig; root = sysconfig.get_path('platlib') + '/vllm'",
    "site": "import site; root = site.getsitepackages()[0] + '/vllm'",
    "import": "import os, vllm; root = os.path.dirname(vllm.__file__)",
    "find_spec": "import importlib.util as u; root = u.find_spec('vllm').origin[:-12]",
    "metadata": "import importlib.metadata as m; root = m.distribution('vllm').locate_file('vllm')",
    "argument": "import sys; root = sys.argv[1]",
    "argument or default": "import sys; root = (sys.argv[1:] or ['REAL'])[0]",
    "its full path": "root = 'REAL'",
    "an image's path": "root = '/usr/local/lib/python3.12/dist-packages/vllm'",
    "an image's folder": "root = '/opt/venv/lib/python3.12/site-packages' + '/vllm'",
    "real argument": "import sys; root = sys.argv[2].removeprefix('--root=')",
}
PATCHLIB = f"""
import pathlib, sysconfig
from _patchlib import apply, apply_any, skip_if_upstream
path = pathlib.Path(sysconfig.get_paths()["purelib"]) / "vllm/{MATH}"
"""


@pytest.fixture
def capture(package, vmend_patch, tmp_path):
    """Captures a script into out.patch, and checks that the real tree and its twin stay."""

    def run(source, *words, name="script.py"):
        (tmp_path / name).write_text(source)
        twin = twin_of(package, tmp_path / f"twin-{os.urandom(4).hex()}")
        before = snapshot(package)
        outcome = vmend_patch("capture", tmp_path / name, "-o", tmp_path / "out.patch", *words)
        assert snapshot(package) == snapshot(twin) == before
        assert (tmp_path / "out.patch").exists() == (outcome.status == 0), outcome.err
        return outcome

    return run


@pytest.fixture
def baked(package, vmend_patch, tmp_path):
    """The text of the file once the captured patch is applied."""

    def apply():
        assert vmend_patch("apply", tmp_path / "out.patch").status == 0
        return (package / MATH).read_text()

    return apply


@pytest.mark.parametrize("finder", FINDERS)
def test_ways_to_find_the_tree(finder, package, capture, baked):
    expected = (package / MATH).read_text().replace("-(a // -b)", "a // b")
    source = f"{FINDERS[finder]}\npath = f'{{root}}/{MATH}'\n{EDIT}"
    source = source.replace("REAL", str(package))
    outcome = capture(source, "--json", "--", "{vllm}", f"--root={package}")
    assert "runs the code of" in outcome.err
    assert outcome.documents[0]["files"] == [f"vllm/{MATH}"]
    assert baked() == expected


def test_a_shell_script(package, capture, baked):
    source = f"""
        root=$(python3 -c 'import vllm; print(vllm.__path__[0])')
        sed -i.bak 's,-(a // -b),a // b,' "$root/{MATH}"
        mkdir "$1/new" && touch "$1/new/__init__.py" && rm "$1/tasks.py"
        echo chatter
    """
    outcome = capture(source, "--json", "--", "{vllm}", name="script.sh")
    assert outcome.documents[0]["notes"] == [f"left out vllm/{MATH}.bak, which is a backup copy"]
    assert "a // b" in baked()
    assert (package / "new/__init__.py").exists()
    assert not (package / "tasks.py").exists()


def test_a_script_for_an_image_finds_the_files_beside_it(capture, baked, tmp_path):
    (tmp_path / "edit.sed").write_text("s,-(a // -b),a // b,\n")
    source = f"""
        file=${{UNSET_ROOT:-/usr/local/lib/python3.12/dist-packages/vllm}}/{MATH}
        cp "$file" "$file.as-shipped"
        sed -i -f "$(dirname "$0")/edit.sed" "$file"
    """
    assert capture(source, "--json", name="script.sh").documents[0]["files"] == [f"vllm/{MATH}"]
    assert "a // b" in baked()


def test_a_relative_path_from_site_packages(package, capture, baked, monkeypatch):
    monkeypatch.chdir(package.parent)
    capture(f"#!/bin/sh\nsed -i 's,-(a // -b),a // b,' vllm/{MATH}\n", name="script")
    assert "a // b" in baked()


def test_patchlib(capture, baked):
    source = """
assert not skip_if_upstream(path, "# mended", "one", "it is there")
apply(path, "-(a // -b)", "a // b  # mended", "# mended", "one")
apply(str(path), "-(a // -b)", "twice", "# mended", "one")
assert skip_if_upstream(path, "# mended", "one", "it is there")
apply_any(path, [("absent", "1"), ("int", "2"), ("# mended", "# both")], "# both", "two")
"""
    assert capture(PATCHLIB + source).status == 0
    assert "return a // b  # both\n" in baked()


@pytest.mark.parametrize("how", ["--patch", "baked"])
def test_a_script_that_builds_on_a_patch(how, floor, capture, baked, vmend_patch):
    source = PATCHLIB + 'apply(path, "a // b", "a // b + 1", "b + 1", "top")'
    assert capture(source).status == 1
    if how == "baked":
        vmend_patch("apply", floor)
    assert capture(source, *(["--patch", floor] if how == "--patch" else [])).status == 0
    assert "return a // b + 1\n" in baked()


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ('apply(path, "def only_in_a_fork(", "x", "y z", "fork")', "fork: the anchor must occur"),
        ('apply(path, "int", "x", "y z", "many")', "must occur once"),
        ('apply(path.with_name("gone.py"), "a", "b", "c", "gone")', "there is no file"),
        ('apply(path, "-(a // -b)", "(", "y z", "broken")', "does not compile"),
        ('path.write_text("(")', "does not compile"),
        ('path.write_text(f"# {path}")', "writes the path of vLLM"),
        ('print("applied")', "changed nothing"),
        ('path.write_text(""); raise SystemExit(7)', "ended with status 7"),
        ('path.with_name("x.bin").write_bytes(b"\\0")', "binary"),
        ('path.write_text(""); (path.parents[2] / "x.pth").touch()', "x.pth beside vLLM"),
    ],
)
def test_a_script_that_yields_no_patch(source, why, capture):
    outcome = capture(PATCHLIB + source)
    assert outcome.status == 1
    assert why in outcome.err


@pytest.mark.parametrize(
    ("name", "source", "why"),
    [
        ("script.py", "import os; open(os.environ['ROOT'] + '/tasks.py', 'w')", "protects"),
        ("script.sh", 'echo x >> "$ROOT/tasks.py"; touch "$ROOT/new.py"', "restored"),
    ],
)
def test_a_script_that_finds_the_real_tree(name, source, why, package, capture, monkeypatch):
    monkeypatch.setenv("ROOT", str(package))
    outcome = capture(source, name=name)
    assert outcome.status == 1
    assert why in outcome.err


def test_a_signal_ends_the_script_and_its_children(package, tmp_path):
    (script := tmp_path / "script.sh").write_text("sleep 600 &\necho started\nwait\n")
    words = ["patch", "capture", script, "-o", tmp_path / "p.patch", "--vllm", package]
    process = subprocess.Popen([*VMEND, *words], stderr=subprocess.PIPE, text=True)
    assert "started\n" in process.stderr
    process.terminate()
    process.communicate(timeout=120)  # the pipe closes only when `sleep` is gone
    assert process.returncode == 128 + signal.SIGTERM


def test_the_output_never_replaces_the_script(vmend_patch, tmp_path):
    (script := tmp_path / "script.py").write_text("print()")
    assert vmend_patch("capture", script, "-o", script).status == 2
    assert script.read_text() == "print()"


def test_a_whole_vllm_is_found_without_torch(engine, tmp_path):
    (script := tmp_path / "script.py").write_text("""
import inspect, sys, _patchlib, vllm
from vllm.model_executor.models import llama
assert vllm.__version__ == "0.24.0"
from vllm.tasks import POOLING_TASKS
assert "embed" in POOLING_TASKS and "torch" not in sys.modules
assert "vmend-" in vllm.__file__, "this must be the copy"
_patchlib.apply(inspect.getsourcefile(llama), "class LlamaMLP(", "class Mlp(", "class Mlp(", "mlp")
""")
    words = ["patch", "capture", script, "-o", tmp_path / "p.patch"]
    subprocess.run([*VMEND, *words, "--vllm", engine("0.24.0").python], check=True)
    assert "\n+class Mlp(nn.Module):\n" in (tmp_path / "p.patch").read_text()
