"""The file rules: `--static` against importing vLLM, and `--deep` against reading the scales."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.check import FLOOR, MTP, floor
from benchmarks.models import dense, moe
from benchmarks.ratios import VMEND, Ratio, Usage, best_time, run
from benchmarks.trillion import trillion
from vmend.checkpoint import Tensor, open_checkpoint
from vmend.rules.files.blocks import scan

STATIC = (VMEND, "check", "--json", "--static", "--gpu", "h100")
READING = "just reading the scales"


def measure(scratch: Path) -> Iterator[Ratio]:
    least = floor()
    yield Ratio("`check --static`, 27B", _check(dense(scratch), *MTP).seconds, least, FLOOR, 0.04)
    yield Ratio("`check --static`, the MoE", _check(moe(scratch)).seconds, least, FLOOR, 0.15)
    huge = _check(trillion(scratch))
    yield Ratio("`check --static`, the 1T MoE", huge.seconds, least, FLOOR)
    yield Ratio("its memory", huge.peak_bytes / 1e9, 2.5, "a whole check's limit", unit="GB")
    for name, write in (("27B", dense), ("MoE", moe)):
        model = write(scratch / "filled", block_scales=True)
        yield from _deep(name, model)
        shutil.rmtree(model)


def _deep(name: str, model: Path) -> Iterator[Ratio]:
    checkpoint, shard = open_checkpoint(str(model)), model / "model.safetensors"
    scales = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype == "F8_E4M3"]
    gigabytes = sum(tensor.nbytes for tensor in scales) / 1e9

    def speeds(work: str, ours: float, theirs: float, target: float | None) -> Ratio:
        pair = gigabytes / ours, gigabytes / theirs
        return Ratio(f"`--deep`, {name}: {work}", *pair, READING, target, "GB/s", at_least=True)

    reading = best_time(lambda: _read(shard, scales))
    yield speeds("the scan, cached", best_time(lambda: [*scan(checkpoint, scales)]), reading, 0.5)
    # At the speed of memory, starting Python and parsing the headers take as long as the scan.
    yield speeds("the whole command, cached", _check(model, "--deep").seconds, reading, None)
    ours, theirs = [], []
    for _ in range(3):
        _evict(shard)
        theirs.append(best_time(lambda: _read(shard, scales), repeat=1))
        _evict(shard)
        ours.append(_check(model, "--deep", repeat=1).seconds)
    yield speeds("the whole command, from disk", min(ours), min(theirs), 0.5)


def _check(*arguments: str | Path, repeat: int = 3) -> Usage:
    usage = run([*STATIC, *arguments], repeat=repeat)
    assert json.loads(usage.stdout)["stages"]["files"] == "passed"
    return usage


def _read(shard: Path, tensors: list[Tensor]) -> None:
    """They lie side by side, so the fastest way is one pass through one small buffer."""
    buffer = bytearray(1 << 20)
    with open(shard, "rb", buffering=0) as file:
        for position in range(tensors[0].start, tensors[-1].end, len(buffer)):
            os.preadv(file.fileno(), [buffer], position)


def _evict(shard: Path) -> None:
    with open(shard, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
