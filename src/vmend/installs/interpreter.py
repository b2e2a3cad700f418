"""Which vLLM an interpreter would import, learned without importing it."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from vmend.errors import UsageError

_ANSWER = b"vmend-found:"
# `-c` puts the current folder first on the path, where the `vllm` command would not have it.
_QUESTION = f"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util, os
spec = importlib.util.find_spec("vllm")
sys.stdout.buffer.write({_ANSWER!r} + os.fsencode(spec and spec.origin or "") + b"\\0")
"""


@dataclass(frozen=True)
class Install:
    """An installed vLLM."""

    python: Path  # absolute, but with links unresolved: the link is what selects a virtualenv
    package: Path  # the vllm/ folder
    version: str

    @property
    def installer(self) -> tuple[str, ...]:
        """The command that adds a package to this environment."""
        if (self.package.parent / "pip").is_dir():
            return str(self.python), "-m", "pip", "install"
        return "uv", "pip", "install", "--python", str(self.python)


def install_here() -> Install | None:
    """The vLLM that our own interpreter would import."""
    spec = find_spec("vllm")
    return (
        install_at(Path(sys.executable), Path(spec.origin).parent) if spec and spec.origin else None
    )


def install_of(python: Path) -> Install | None:
    """The vLLM that another interpreter would import."""
    try:
        run = subprocess.run(
            [python, "-c", _QUESTION], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"{python} did not answer within a minute") from None
    answer = re.search(re.escape(_ANSWER) + rb"([^\0]*)\0", run.stdout)
    if answer is None:
        raise UsageError(f"{python} is not a working Python 3 interpreter")
    return install_at(python, Path(os.fsdecode(answer[1])).parent) if answer[1] else None


def install_at(python: Path, package: Path) -> Install:
    return Install(python.absolute(), package.absolute(), _version(package))


def _version(package: Path) -> str:
    try:
        source = (package / "_version.py").read_text(errors="replace")
    except OSError:
        source = ""
    if built := re.search(r"""^__version__\b.*?['"]([^'"]+)['"]""", source, re.MULTILINE):
        return built[1]
    for record in package.parent.glob("vllm-*.dist-info"):
        return record.stem.removeprefix("vllm-")
    return "dev"  # vLLM's own word for a source tree that was never built
