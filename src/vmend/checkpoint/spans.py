"""Read many tensors with few reads, by joining neighbouring byte ranges."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from vmend.checkpoint.header import Tensor
from vmend.checkpoint.source import Source, read_range


class Span(NamedTuple):
    """One read, and the tensors that lie in it."""

    file: str
    start: int
    end: int
    tensors: list[Tensor]


def merge_spans(source: Source, tensors: Iterable[Tensor]) -> list[Span]:
    """Join neighbours, as long as one read is cheaper for this source than two."""
    runs: list[list[Tensor]] = []
    file, start, end = None, 0, 0
    gap, longest = source.gap, source.span
    for tensor in sorted(tensors, key=attrgetter("file", "start")):
        if tensor.file == file and tensor.start - end <= gap and tensor.end - start <= longest:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
            file, start = tensor.file, tensor.start
        end = tensor.end
    return [Span(run[0].file, run[0].start, run[-1].end, run) for run in runs]


def read_together(source: Source, tensors: Iterable[Tensor]) -> dict[str, bytes] | None:
    """The bytes of small tensors; None if that takes more reads than the source allows."""
    spans = merge_spans(source, tensors)
    if source.max_reads is not None and len(spans) > source.max_reads:
        return None
    reads = source.map(lambda span: read_range(source, span.file, span.start, span.end), spans)
    return {
        tensor.name: data[tensor.start - span.start : tensor.end - span.start]
        for span, data in zip(spans, reads, strict=True)
        for tensor in span.tensors
    }
