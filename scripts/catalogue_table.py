"""Judge the catalogue against vLLM releases, and print the table of docs/catalogue.md.

usage: python scripts/catalogue_table.py [--sites] [RELEASE | FOLDER]...

A folder holds vllm/. For a release number pip fetches the wheel, several hundred MB, and only its
Python files are unpacked. The exit status is 1 if any entry has drifted.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from itertools import groupby
from pathlib import Path

from vmend.installs.interpreter import install_at
from vmend.knowledge.releases import parse_release
from vmend.patching import catalogue, judge

RELEASES = ["0.22.1", "0.23.0", "0.24.0", "0.25.0", "0.25.1", "0.26.0", "0.27.0", "0.27.1"]
RELEASES += [f"0.{minor}.0" for minor in range(28, 37)]


def fetch(release: str, folder: Path) -> Path:
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=vllm",
    ]
    if subprocess.run(
        [*download, "--python-version=3.12", "-d", folder, f"vllm=={release}"]
    ).returncode:
        sys.exit(f"pip could not fetch vLLM {release}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    return folder


def states(source: str, *, by_site: bool) -> tuple[str, dict[str, str]]:
    """The release's number, and the state of each entry or site in it."""
    with tempfile.TemporaryDirectory() as scratch:
        release = None if Path(source).is_dir() else parse_release(source)
        package = (fetch(release, Path(scratch)) if release else Path(source)) / "vllm"
        if not package.is_dir():
            sys.exit(f"{source} is neither a release number nor a folder that holds vllm/")
        statuses = judge(catalogue(), package)
        version = install_at(Path(sys.executable), package).version
    if by_site:
        return version, {
            f"{s.name}: {site.label}": site.state for s in statuses for site in s.sites
        }
    return version, {f"`{status.name}`": status.state for status in statuses}


def table(judged: list[tuple[str, dict[str, str]]]) -> str:
    """One row for each run of releases that agree."""
    columns = list(judged[0][1])
    rows = [["vLLM", *columns], ["---"] * (len(columns) + 1)]
    for found, run in groupby(judged, key=lambda release: release[1]):
        rows.append([", ".join(version for version, _ in run), *(found[c] for c in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description="Judge the catalogue against vLLM releases.")
    parser.add_argument("sources", nargs="*", metavar="RELEASE|FOLDER", default=RELEASES)
    parser.add_argument("--sites", action="store_true", help="one column a site, not an entry")
    options = parser.parse_args()
    judged = [states(source, by_site=options.sites) for source in options.sources]
    print(table(judged))
    return int(any("drifted" in found.values() for _, found in judged))


if __name__ == "__main__":
    sys.exit(main())
