"""Copies of an official vLLM that tests may patch, and ways to edit and compare them."""

import base64
import difflib
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

VMEND = [sys.executable, "-m", "vmend"]

MATH = "utils/math_utils.py"
COUNTER = "utils/counter.py"
# Real modules that import only the standard library.
LIGHT_FILES = ("_version.py", "version.py", "tasks.py", "exceptions.py", MATH, COUNTER)


def light_copy(real, site):
    """A few real modules, under empty `__init__` files, so that any Python imports them at once."""
    package = site / "vllm"
    (package / "utils").mkdir(parents=True)
    for path in LIGHT_FILES:
        shutil.copy(real / path, package / path)
    for path in ("__init__.py", "utils/__init__.py"):
        (package / path).write_text('"""Emptied, because the real one imports torch."""\n')
    write_wheel_record(package)
    return package


def write_wheel_record(package):
    """Declare the files, as they are now, to be the wheel's."""
    rows = []
    for path, content in snapshot(package).items():
        if content is not None and not path.startswith(".vmend"):
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            rows.append(f"vllm/{path},sha256={digest.decode()},{len(content)}\n")
    metadata = package.parent / "vllm-0.24.0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "RECORD").write_text("".join(rows))
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.24.0\n")


def twin_of(package, site):
    """A copy made of hard links, as uv makes between its cache and an environment."""
    return Path(shutil.copytree(package, site / "vllm", copy_function=os.link))


def snapshot(folder):
    """Every file's bytes, and None for every folder. Bytecode is left out."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
        if "__pycache__" not in path.parts
    }


def diff(path, old, new, context=3):
    """A diff that the code under test had no part in making. None stands for no file."""
    names = [f"{side}/vllm/{path}" for side in "ab"]
    names = ["/dev/null" if t is None else n for n, t in zip(names, (old, new), strict=True)]
    lines = ((text or "").splitlines(keepends=True) for text in (old, new))
    return "".join(difflib.unified_diff(*lines, *names, n=context))


def replacing(package, path, old, new, context=3):
    """The diff that replaces the first `old` in a file."""
    text = (package / path).read_text()
    assert old in text
    return diff(path, text, text.replace(old, new, 1), context)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def tool(name):
    """A program that a machine with only Python lacks. CI must have it."""
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"needs `{name}`, which is not on PATH")
    return name


def gnu_patch(site, patch):
    command = [tool("patch"), "-p1", "--fuzz=0", "--force", "--no-backup-if-mismatch", "-r", "-"]
    return subprocess.run(command, input=patch, cwd=site, capture_output=True).returncode == 0


def python(code, *path, program=sys.executable, **environ):
    """Run code with these folders as its PYTHONPATH."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **environ}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    words = code if isinstance(code, list) else ["-c", code]
    return subprocess.run([program, *words], env=env, capture_output=True, text=True, timeout=300)
