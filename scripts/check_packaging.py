"""Install vmend as a user would, from a new wheel and from a git URL, and run the demo.

    python scripts/check_packaging.py python3.10 python3.13

The git install takes the last commit, not the working tree. tests/cli/test_packaging.py runs one
cell of this matrix.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from vmend.installs import find_install

CHECKOUT = Path(__file__).resolve().parent.parent
RELEASES = ("0.24.0", "0.35.0")


def run(*command: str | Path, folder: Path) -> subprocess.CompletedProcess[str]:
    """Run a command in `folder`, with no way back to the checkout's source."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def build_wheel(folder: Path) -> Path:
    """Build the sdist, and the wheel from it, as a release would be built."""
    run(find_uv_bin(), "build", "--python", sys.executable, "-o", folder, CHECKOUT, folder=folder)
    return next(folder.glob("*.whl"))


def install(requirement: str | Path, python: str, folder: Path) -> Path:
    """Install into a new virtualenv in `folder`, and return its `vmend`."""
    run(find_uv_bin(), "venv", "--python", python, "venv", folder=folder)
    run(find_uv_bin(), "pip", "install", "--python", "venv", requirement, folder=folder)
    return folder / "venv/bin/vmend"


def packages_changed(wheel: Path, python: Path) -> list[str]:
    """What installing the wheel there would remove or replace. Nothing is installed."""
    command = ("pip", "install", "--color", "never", "--dry-run", "--python", python, wheel)
    plan = run(find_uv_bin(), *command, folder=wheel.parent).stderr
    if " + vllm-mend" not in plan:
        raise RuntimeError(f"uv would not install vllm-mend:\n{plan}")
    return [line[3:] for line in plan.splitlines() if line.startswith((" - ", " ~ "))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="an interpreter or a version")
    pythons = parser.parse_args().pythons
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(Path(scratch))
        for release in RELEASES:
            changed = packages_changed(wheel, find_install(release).python)
            print(
                f"beside vLLM {release}: changes {', '.join(changed) or 'no package'}", flush=True
            )
            if changed:
                return 1
        for python in pythons:
            for requirement, release in zip(
                (wheel, f"git+{CHECKOUT.as_uri()}"), RELEASES, strict=True
            ):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                run(install(requirement, python, folder), "demo", "--vllm", release, folder=folder)
                print(f"{python}, from {requirement}: the demo passes on {release}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
