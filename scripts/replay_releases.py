"""Bake the diff between each two vLLM releases, compare every byte, and revert it.

    python scripts/replay_releases.py 0.23.0 0.24.0 some/folder ...

Each argument is a release number, whose wheel is fetched, or a folder that holds vllm/.
Only Python files are compared. Needs git, which makes the diffs.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from uv import find_uv_bin

from vmend.patching import baking, load_patches


def python_files(package: Path) -> dict[str, bytes]:
    return {str(file.relative_to(package)): file.read_bytes() for file in package.rglob("*.py")}


def sources_of(release: str, scratch: Path, python: str) -> dict[str, bytes]:
    if Path(release).is_dir():
        return python_files(Path(release, "vllm"))
    wheel = scratch / "wheel"
    fetch = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary", "vllm"]
    subprocess.run([*fetch, "-p", python, "--target", wheel, f"vllm=={release}"], check=True)
    files = python_files(wheel / "vllm")
    shutil.rmtree(wheel)
    return files


def lay_out(files: dict[str, bytes], package: Path) -> Path:
    for path, content in files.items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        (package / path).write_bytes(content)
    return package


def replay(old: dict[str, bytes], new: dict[str, bytes], scratch: Path, python: str) -> str:
    package = lay_out(old, scratch / "old" / "vllm")
    entries = set(package.rglob("*"))
    later = lay_out(new, scratch / "new" / "vllm")
    git = ["git", "diff", "--no-index", "--no-color", "--no-ext-diff", "-M", "old/vllm", "new/vllm"]
    diff = subprocess.run(git, cwd=scratch, capture_output=True).stdout
    (scratch / "release.diff").write_bytes(diff)
    patches = load_patches([str(scratch / "release.diff")])

    baking.apply(patches, package, Path(python))
    if python_files(package) != new:
        sys.exit("the baked tree is not the later release")
    if (state := baking.judge(patches, later)[0].state) != "upstream":
        sys.exit(f"on the later release the diff is {state}, not upstream")
    baking.revert([], package)
    if python_files(package) != old or set(package.rglob("*")) != entries:
        sys.exit("the reverted tree is not the earlier release")
    diffs = patches[0].sites[0].variants[0].diffs
    return f"{len(diffs)} files, {sum(len(diff.hunks) for diff in diffs)} hunks, exact both ways"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("releases", nargs="+", metavar="RELEASE")
    parser.add_argument("--python", default=sys.executable, help="one that all of them support")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as fetched:
        trees = ((r, sources_of(r, Path(fetched), chosen.python)) for r in chosen.releases)
        for (earlier, old), (later, new) in pairwise(trees):
            print(f"{earlier} -> {later}: ", end="", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                print(replay(old, new, Path(scratch), chosen.python), flush=True)


if __name__ == "__main__":
    main()
