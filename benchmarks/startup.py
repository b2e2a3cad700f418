"""How long the command takes to start."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.ratios import VMEND, Ratio, run


def measure(scratch: Path) -> Iterator[Ratio]:
    floor = run([sys.executable, "-c", "pass"], repeat=20).seconds
    helped = run([VMEND, "--help"], repeat=20).seconds
    yield Ratio("`vmend --help`", helped, floor, "`python -c pass`", target=5)
