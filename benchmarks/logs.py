"""`vmend diagnose` on logs of 1 GB, against reading their lines in Python."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.ratios import VMEND, Ratio, run

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import server_logs as logs

_READ = "import sys\nfor line in open(sys.argv[1]): pass"


def measure(scratch: Path) -> Iterator[Ratio]:
    up = logs.opening() + logs.UP
    crash = logs.dies_serving("torch.OutOfMemoryError: CUDA out of memory.")
    shapes = {
        "requests, then a crash": (up, logs.BUSY, crash),
        "`EngineDeadError` after a crash": (up + crash, logs.engine_dead(), ""),
        "a server that restarts and dies": ("", up + crash + logs.engine_dead(), ""),
    }
    path, peak = scratch / "log", 0
    for name, (first, repeated, last) in shapes.items():
        megabyte = repeated * (10**6 // len(repeated) + 1)
        with open(path, "w") as log:
            log.writelines([first, *[megabyte] * 1000, last])
        floor = run([sys.executable, "-c", _READ, path], repeat=2).seconds
        usage = run([VMEND, "diagnose", "--json", path], repeat=2, statuses=(1,))
        assert [each["code"] for each in json.loads(usage.stdout)["findings"]] == ["out-of-memory"]
        yield Ratio(f"`diagnose`, 1 GB of {name}", usage.seconds, floor, "reading its lines", 5)
        peak = max(peak, usage.peak_bytes)
    yield Ratio("its memory", peak / 1e6, 1000, "the log", 0.15, unit="MB")
