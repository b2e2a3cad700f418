"""Follow checkpoint tensors into parameters while vLLM's loader runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from vmend.rehearsal.worker.tensors.storage import note, peek


class Flow:
    """The reads of one model's load. Writes are noted on the storage that was written."""

    current: Flow | None = None

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.reads: dict[str, dict[Any, int]] = {}  # tensor -> its parts read, and their bytes

    def read(self, tensor: torch.Tensor) -> tuple[str, ...]:
        source = peek(tensor)
        if source.stored:
            self.used.add(source.origins[0])
            self.reads.setdefault(source.origins[0], {})[_region(tensor)] = tensor.nbytes
        if source.origins or not source.writers:
            return source.origins
        # A staging buffer passes on the names of what was put into it, once it is full.
        is_full = sum(source.regions.values()) >= tensor.untyped_storage().nbytes()
        return tuple(source.writers) if is_full else ()

    def derive(self, inputs: Iterable[torch.Tensor], outputs: Iterable[torch.Tensor]) -> None:
        origins = tuple(dict.fromkeys(name for each in inputs for name in self.read(each)))
        for output in outputs if origins else ():
            if not peek(output).origins and not peek(output).regions:
                note(output).origins = origins


def record_write(target: torch.Tensor, source: torch.Tensor | None) -> None:
    """Note that `target` was filled, from `source` or else with a constant."""
    written = note(target)
    written.regions[_region(target)] = target.nbytes
    if Flow.current is None or source is None:
        return
    for name in Flow.current.read(source):
        written.writers[name] = None
        if source.dtype != target.dtype and peek(source).stored:
            written.casts[name] = target.shape


def bytes_written(tensor: torch.Tensor) -> int:
    written = peek(tensor)
    return tensor.nbytes if written.origins else min(tensor.nbytes, sum(written.regions.values()))


def _region(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.storage_offset() * tensor.element_size(), tensor.nbytes
