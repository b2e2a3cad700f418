"""Block, group and channel scales, streamed. Without the sign, a float's bits sort like its value,
so the least and the greatest bit pattern of a tensor are enough to judge it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from vmend.checkpoint import Checkpoint, Tensor
from vmend.checkpoint.floats import Flaw
from vmend.checkpoint.source import CHUNK
from vmend.progress import task


class Bits(NamedTuple):
    word: str
    sign: int
    infinity: int | None
    first_nan: int
    first_normal: int  # 0 where a denormal is a valid scale


_E8M0 = Bits("u1", 0, None, 0xFF, 0)  # a bare exponent
BITS = {
    "F32": Bits("<u4", 1 << 31, 0x7F80_0000, 0x7F80_0001, 0x0080_0000),
    "BF16": Bits("<u2", 1 << 15, 0x7F80, 0x7F81, 0x0080),
    "F16": Bits("<u2", 1 << 15, 0x7C00, 0x7C01, 0),
    "F8_E4M3": Bits("u1", 1 << 7, None, 0x7F, 0),
    "F8_E8M0": _E8M0,
    "U8": _E8M0,
}


class Extremes(NamedTuple):
    least: int  # both without their sign
    greatest: int
    negative: bool

    def joined(self, other: Extremes) -> Extremes:
        least, greatest = min(self.least, other.least), max(self.greatest, other.greatest)
        return Extremes(least, greatest, self.negative or other.negative)


class BlockFlaw(NamedTuple):
    flaw: Flaw
    throughout: bool = False


def scan(checkpoint: Checkpoint, tensors: list[Tensor]) -> Iterator[tuple[Tensor, BlockFlaw]]:
    source = checkpoint.source
    tensors = [tensor for tensor in tensors if tensor.dtype in BITS]
    readers = threading.local()

    def examine(batches: list[list[Tensor]]) -> tuple[int, list[tuple[str, Extremes]]]:
        if not hasattr(readers, "buffer"):
            readers.buffer = memoryview(bytearray(source.span))
        size, suspects = 0, []
        for batch in batches:
            data = source.gather(batch, readers.buffer)
            size += len(data)
            suspects += _suspects(batch, data)
        return size, suspects

    batches = [*_batches(tensors, source.span)]
    step = max(CHUNK // source.span, 1)  # enough work to repay a thread's overhead
    turns = (batches[at : at + step] for at in range(0, len(batches), step))
    found: dict[str, Extremes] = {}
    with task("Reading scales", total=sum(each.end - each.start for each in tensors)) as advance:
        for size, suspects in source.map(examine, turns):
            for name, extremes in suspects:
                found[name] = found[name].joined(extremes) if name in found else extremes
            advance(size)
    for tensor in tensors:
        if tensor.name in found and (flaw := _judge(tensor.dtype, found[tensor.name])):
            yield tensor, flaw


def _batches(tensors: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Up to `limit` bytes of one dtype from one file. A larger tensor comes in pieces."""
    kind = attrgetter("file", "dtype")
    for _, alike in groupby(sorted(tensors, key=attrgetter("file", "dtype", "start")), kind):
        batch: list[Tensor] = []
        room = limit
        for tensor in alike:
            size = tensor.end - tensor.start
            if size > limit:
                for start in range(tensor.start, tensor.end, limit):
                    yield [tensor._replace(start=start, end=min(start + limit, tensor.end))]
                continue
            if size > room:
                yield batch
                batch, room = [], limit
            batch.append(tensor)
            room -= size
        if batch:
            yield batch


def _suspects(batch: list[Tensor], data: memoryview) -> list[tuple[str, Extremes]]:
    """The extremes of each tensor, unless all are sound. Those of a piece are always kept."""
    dtype = batch[0].dtype
    whole = _extremes(data, BITS[dtype])
    if len(batch) == 1 or not whole.greatest:
        return [(tensor.name, whole) for tensor in batch]
    if whole.least and not _judge(dtype, whole):
        return []
    spans = pairwise([0, *accumulate(tensor.nbytes for tensor in batch)])
    pairs = zip(batch, spans, strict=True)
    return [(each.name, _extremes(data[start:end], BITS[dtype])) for each, (start, end) in pairs]


def _extremes(data: Any, bits: Bits) -> Extremes:
    words = np.frombuffer(data, bits.word)
    greatest = int(np.maximum.reduce(words))
    negative = False
    if greatest & bits.sign:
        negative = greatest > bits.sign  # minus zero is just zero
        words = words & words.dtype.type(bits.sign - 1)
        greatest = int(np.maximum.reduce(words))
    return Extremes(int(np.minimum.reduce(words)) if greatest else 0, greatest, negative)


@lru_cache(maxsize=256)
def _judge(dtype: str, found: Extremes) -> BlockFlaw | None:
    bits = BITS[dtype]
    if found.greatest >= bits.first_nan:
        return BlockFlaw("NaN")
    if found.greatest == bits.infinity:
        return BlockFlaw("infinite")
    # Integer formats may use a negative scale to gain a level. FP4 kernels have no sign for it.
    if found.negative and dtype == "F8_E4M3":
        return BlockFlaw("negative")
    if found.greatest < max(bits.first_normal, 1):
        return BlockFlaw("denormal" if found.greatest else "zero", throughout=True)
    # E8M0 has no zero: a block of zeros is stored with the least exponent.
    if bits is not _E8M0 and found.least < max(bits.first_normal, 1):
        return BlockFlaw("denormal" if found.least else "zero")
    return None
