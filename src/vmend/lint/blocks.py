"""Block, group and channel scales, streamed. A float's bits sort as its size does, so the least
and the greatest pattern of a tensor tell all that we ask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vmend.checkpoint import Checkpoint, Tensor
from vmend.checkpoint.source import Source
from vmend.checkpoint.spans import Span, merge_spans
from vmend.lint.values import Flaw
from vmend.progress import task


class Bits(NamedTuple):
    word: str
    sign: int
    infinity: int | None
    first_nan: int
    first_normal: int  # 0 where a denormal is a fair scale


_E8M0 = Bits("u1", 0, None, 0xFF, 0)  # a bare exponent
BITS = {
    "F32": Bits("<u4", 1 << 31, 0x7F800000, 0x7F800001, 0x00800000),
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


class BlockFlaw(NamedTuple):
    flaw: Flaw
    throughout: bool = False


def scan(checkpoint: Checkpoint, tensors: list[Tensor]) -> Iterator[tuple[Tensor, BlockFlaw]]:
    source = checkpoint.source
    spans = merge_spans(source, (tensor for tensor in tensors if tensor.dtype in BITS))
    with task("Reading scales", total=sum(span.end - span.start for span in spans)) as advance:
        results = source.map(lambda span: _scan_span(source, span), spans)
        for span, flaws in zip(spans, results, strict=True):
            advance(span.end - span.start)
            yield from flaws


def _scan_span(source: Source, span: Span) -> list[tuple[Tensor, BlockFlaw]]:
    pieces = source.stream(span.file, span.start, span.end, source.span)
    if len(span.tensors) == 1:  # it may be of any size
        bits = BITS[span.tensors[0].dtype]
        least, greatest, negative = zip(*(_extremes(piece, bits) for piece in pieces), strict=True)
        found = [Extremes(min(least), max(greatest), any(negative))]
    else:
        data = memoryview(b"".join(pieces))
        found = [
            _extremes(data[tensor.start - span.start : tensor.end - span.start], BITS[tensor.dtype])
            for tensor in span.tensors
        ]
    flaws = (
        (tensor, _judge(tensor, each)) for tensor, each in zip(span.tensors, found, strict=True)
    )
    return [(tensor, flaw) for tensor, flaw in flaws if flaw]


def _extremes(data: Any, bits: Bits) -> Extremes:
    words = np.frombuffer(data, bits.word)
    greatest = int(np.maximum.reduce(words))
    negative = False
    if greatest & bits.sign:
        negative = greatest > bits.sign  # minus zero is just zero
        words = words & words.dtype.type(bits.sign - 1)
        greatest = int(np.maximum.reduce(words))
    return Extremes(int(np.minimum.reduce(words)) if greatest else 0, greatest, negative)


def _judge(tensor: Tensor, found: Extremes) -> BlockFlaw | None:
    bits = BITS[tensor.dtype]
    if found.greatest >= bits.first_nan:
        return BlockFlaw("NaN")
    if found.greatest == bits.infinity:
        return BlockFlaw("infinite")
    # Integer formats may use a negative scale to gain a level. FP4 kernels have no sign for it.
    if found.negative and tensor.dtype == "F8_E4M3":
        return BlockFlaw("negative")
    if found.greatest < max(bits.first_normal, 1):
        return BlockFlaw("denormal" if found.greatest else "zero", throughout=True)
    if bits is not _E8M0 and found.least < max(bits.first_normal, 1):
        return BlockFlaw("denormal" if found.least else "zero")
    return None
