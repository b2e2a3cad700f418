"""The bookkeeping of torch's caching allocator.

vLLM sizes its KV cache by what this allocator has handed out and by what it has reserved, so
requests are rounded, and blocks split, merged and reused, by torch's rules.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort

MIB = 1 << 20
_QUANTUM = 512
_LARGEST_SMALL = MIB  # up to here, requests share 2 MiB segments
_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB  # requests under half of this share segments of this size


class Block:
    __slots__ = ("address", "after", "before", "in_use", "is_small", "size")

    def __init__(self, address: int, size: int, is_small: bool) -> None:
        self.address, self.size, self.is_small = address, size, is_small
        self.in_use = False
        self.before: Block | None = None  # its neighbours in the segment
        self.after: Block | None = None


class CachingAllocator:
    def __init__(self) -> None:
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.max_split: float = math.inf  # torch's max_split_size_mb, in bytes
        self._free: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}
        self._next_address = 0

    def allocate(self, nbytes: int) -> Block:
        size = _round_up(nbytes, _QUANTUM)
        is_small = size <= _LARGEST_SMALL
        block = self._reuse(size, is_small) or self._new_segment(size, is_small)
        rest = block.size - size
        if rest >= _QUANTUM if is_small else size < self.max_split and rest > _LARGEST_SMALL:
            self._split(block, size)
        block.in_use = True
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block: Block) -> None:
        block.in_use = False
        self.allocated -= block.size
        if (after := block.after) and not after.in_use:
            self._unlist(after)
            _join(block, after)
        if (before := block.before) and not before.in_use:
            self._unlist(before)
            _join(before, block)
            block = before
        self._list(block)

    def empty_cache(self) -> None:
        """Give back every segment that is wholly free."""
        for pool in self._free.values():
            self.reserved -= sum(size for size, _, b in pool if not (b.before or b.after))
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _reuse(self, size: int, is_small: bool) -> Block | None:
        """The smallest free block that is large enough, unless it is too large to split."""
        pool = self._free[is_small]
        if (at := bisect_left(pool, (size,))) == len(pool):
            return None
        too_large = self.max_split if size < self.max_split else size + _SHARED_SEGMENT
        return None if pool[at][0] >= too_large else pool.pop(at)[2]

    def _new_segment(self, size: int, is_small: bool) -> Block:
        if not is_small and size < _SHARED_SEGMENT // 2:
            size = _SHARED_SEGMENT
        size = _round_up(size, _SMALL_SEGMENT)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._next_address -= size  # the driver hands out falling addresses
        return Block(self._next_address, size, is_small)

    def _split(self, block: Block, size: int) -> None:
        rest = Block(block.address + size, block.size - size, block.is_small)
        rest.before, rest.after = block, block.after
        if block.after:
            block.after.before = rest
        block.size, block.after = size, rest
        self._list(rest)

    def _list(self, block: Block) -> None:
        insort(self._free[block.is_small], (block.size, block.address, block))

    def _unlist(self, block: Block) -> None:
        pool = self._free[block.is_small]
        del pool[bisect_left(pool, (block.size, block.address))]


def _join(first: Block, second: Block) -> None:
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
