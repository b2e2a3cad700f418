"""The file rules: `--static` against importing vLLM."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.check import FLOOR, MTP, floor
from benchmarks.models import dense, moe
from benchmarks.ratios import VMEND, Ratio, Usage, run
from benchmarks.trillion import trillion

STATIC = (VMEND, "check", "--json", "--static", "--gpu", "h100")


def measure(scratch: Path) -> Iterator[Ratio]:
    least = floor()
    yield Ratio("`check --static`, 27B", check(dense(scratch), *MTP).seconds, least, FLOOR, 0.04)
    yield Ratio("`check --static`, the MoE", check(moe(scratch)).seconds, least, FLOOR, 0.15)
    huge = check(trillion(scratch))
    yield Ratio("`check --static`, the 1T MoE", huge.seconds, least, FLOOR)
    yield Ratio("its memory", huge.peak_bytes / 1e9, 2.5, "a whole check's limit", unit="GB")


def check(*arguments: str | Path, repeat: int = 3) -> Usage:
    usage = run([*STATIC, *arguments], repeat=repeat)
    assert json.loads(usage.stdout)["stages"]["files"] == "passed"
    return usage


def evict(shard: Path) -> None:
    with open(shard, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
