"""`vmend check` beside a real card: the same verdicts as without one, and nothing allocated."""

import json
import os
import subprocess
import tarfile
import threading
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpu.claims import Claim
from gpu.lab import VMEND, WITHOUT_FLASHINFER, Lab, side_by_side

DATA = Path(__file__).parent.parent / "tests" / "data"


def check_corpus(folder: Path, jobs: int, *options: str) -> dict[str, dict]:
    """The verdict and the error codes of each case of the test corpus."""
    with tarfile.open(DATA / "checkpoints.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    cases = [
        case | {"args": [*case["args"], *WITHOUT_FLASHINFER]}
        for case in json.loads((DATA / "cases.json").read_text())
    ]

    def check(share: int) -> dict[str, dict]:
        batch = folder / f"batch-{share}.json"
        batch.write_text(json.dumps(cases[share::jobs]))
        command = [*VMEND, "check", "--batch", batch, "--deep", "--json", *options]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        reports = zip(cases[share::jobs], map(json.loads, lines), strict=True)
        return {case["name"]: _outcome(report) for case, report in reports}

    shares = side_by_side(**{str(share): partial(check, share) for share in range(jobs)})
    return {name: outcome for share in shares.values() for name, outcome in share.items()}


def run(lab: Lab, reference: Path | None = None) -> Iterator[Claim]:
    idle, samples, done = _memory_in_use(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            samples.append(_memory_in_use())

    threading.Thread(target=watch, daemon=True).start()
    try:
        found = check_corpus(lab.folder / "corpus", os.cpu_count() or 1)
    finally:
        done.set()
    (lab.logs / "verdicts.json").write_text(json.dumps(found, indent=1))
    memory = {"idle_mib": idle, "peak_mib": max(samples), "samples": len(samples)}
    yield Claim("check allocates nothing on the card", max(samples) <= idle, memory)

    text = "check gives the same verdicts and errors as without a GPU"
    if reference is None:
        yield Claim(text, False, {"error": "no --reference; make one with --record"})
        return
    expected = json.loads(reference.read_text())
    differing = {name: [was, found[name]] for name, was in expected.items() if was != found[name]}
    verdicts = Counter(outcome["verdict"] for outcome in found.values())
    seen = {"verdicts": dict(verdicts), "compared": len(expected), "differing": differing}
    yield Claim(text, bool(expected) and not differing, seen)


def _outcome(report: dict) -> dict:
    errors = {f["code"] for f in report["findings"] if f["severity"] == "error"}
    return {"verdict": report["verdict"], "errors": sorted(errors)}


def _memory_in_use() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))
