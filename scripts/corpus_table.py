"""Check the corpus on vLLM releases, and print the table of docs/releases.md.

usage: python scripts/corpus_table.py [--gpu G] [RELEASE]...

A release that is not cached is installed, at about 10 GB. The exit status is 1 if any stage of any
case could not be rehearsed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

RELEASES = ["0.24.0", "0.27.1", "0.30.0", "0.33.0", "0.35.0"]
VERDICTS = ("ok", "misloads", "crashes", "unknown")
DATA = Path(__file__).parent.parent / "tests" / "data"

Reports = dict[str, dict[str, Any]]  # by the case's name


def check(batch: Path, release: str, gpu: str) -> Reports:
    command = [sys.executable, "-m", "vmend", "check", "--batch", str(batch), "--deep", "--json"]
    run = subprocess.run([*command, "--vllm", release, "--gpu", gpu], stdout=subprocess.PIPE)
    names = [case["name"] for case in json.loads(batch.read_text())]
    if len(run.stdout.splitlines()) != len(names):
        sys.exit(f"vmend could not check the corpus on {release}")
    return dict(zip(names, map(json.loads, run.stdout.splitlines()), strict=True))


def unfinished(reports: Reports) -> list[str]:
    return [name for name, report in reports.items() if "unknown" in report["stages"].values()]


def outcome(report: dict[str, Any]) -> str:
    codes = [each["code"] for each in report["findings"] if each["severity"] == "error"]
    return report["verdict"] + (f" ({', '.join(codes)})" if codes else "")


def print_counts(results: dict[str, Reports]) -> None:
    print(f"| vLLM | {' | '.join(VERDICTS)} | with a stage not rehearsed |\n|---|{'--:|' * 5}")
    for release, reports in results.items():
        counts = Counter(report["verdict"] for report in reports.values())
        cells = [*(counts[verdict] for verdict in VERDICTS), len(unfinished(reports))]
        print(f"| {release} | {' | '.join(map(str, cells))} |")


def print_changes(results: dict[str, Reports]) -> None:
    print("\n| From | Before | After | Cases |\n|---|---|---|---|")
    for earlier, release in zip(results, list(results)[1:], strict=False):
        changes = defaultdict(list)
        for name, report in results[release].items():
            changes[outcome(results[earlier][name]), outcome(report)].append(f"`{name}`")
        for (before, after), names in changes.items():
            if before != after:
                print(f"| {release} | {before} | {after} | {', '.join(names)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", metavar="RELEASE", default=RELEASES)
    parser.add_argument("--gpu", default="h100")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(DATA / "checkpoints.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        batch = Path(shutil.copy(DATA / "cases.json", folder))
        results = {release: check(batch, release, options.gpu) for release in options.releases}
    print_counts(results)
    print_changes(results)
    gaps = [f"{name} on {release}" for release, of in results.items() for name in unfinished(of)]
    if gaps:
        print(f"not rehearsed to the end: {', '.join(gaps)}", file=sys.stderr)
    return 1 if gaps else 0


if __name__ == "__main__":
    sys.exit(main())
