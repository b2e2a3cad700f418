"""What every benchmark shares: a ratio, and ways to measure its two sides."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# The console script, which is what users start, beside the interpreter that runs the benchmarks.
VMEND = str(Path(sys.executable).with_name("vmend"))


@dataclass(frozen=True)
class Ratio:
    """Our figure over a baseline's, both measured in the same run."""

    name: str  # the work, as in "`vmend --help`"
    measured: float
    baseline: float
    baseline_name: str  # as in "`python -c pass`"
    target: float | None = None  # the largest ratio that is good enough
    unit: str = "s"  # of both figures
    at_least: bool = False  # the target is the smallest good ratio instead, as for a speed

    @property
    def value(self) -> float:
        return self.measured / self.baseline

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.value >= self.target if self.at_least else self.value <= self.target


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the largest process among the command and those that it waited for
    stdout: str


def best_time(work: Callable[[], object], repeat: int = 3) -> float:
    """The shortest of several runs, in seconds: noise only ever adds time."""
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def run(
    command: Sequence[str | Path],
    *,
    repeat: int = 1,
    env: Mapping[str, str] | None = None,
    statuses: Collection[int] = (0,),
) -> Usage:
    """The fastest of `repeat` runs of a command, which must end with one of `statuses`."""
    runs = (_run_once(command, {**os.environ, **(env or {})}, statuses) for _ in range(repeat))
    return min(runs, key=lambda usage: usage.seconds)


def _run_once(
    command: Sequence[str | Path], env: Mapping[str, str], statuses: Collection[int]
) -> Usage:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr)
        _, status, used = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode not in statuses:
            raise RuntimeError(f"{command} ended with {child.returncode}:\n{stderr.read()[-2000:]}")
        return Usage(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss << 10, stdout.read())
