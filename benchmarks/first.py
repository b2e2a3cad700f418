"""A first check of a sound model, through every stage."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.check import MTP, over_the_floor, sound_check
from benchmarks.models import dense, moe
from benchmarks.ratios import Ratio
from benchmarks.trillion import trillion


def measure(scratch: Path) -> Iterator[Ratio]:
    return over_the_floor(_rows(scratch))


def _rows(scratch: Path) -> Iterator[tuple[str, float, float]]:
    # A release's very first check also compiles bytecode.
    yield "a first check, 27B with MTP", sound_check(dense(scratch), *MTP, repeat=2), 1.5
    yield "a first check, MoE of 74,739 tensors", sound_check(moe(scratch)), 2
    huge = trillion(scratch), "-tp", "8", "--card-memory", "141GiB"  # 80 GB cards are too small
    yield "a first check, 1T MoE of 312,444 tensors, TP 8", sound_check(*huge), 4
