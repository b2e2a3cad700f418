"""What is in use on the pretend card, and torch's answers about it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from vmend.rehearsal.worker.memory.allocator import CachingAllocator


class Lease:
    """A block of the allocator, which is freed when the last reference to this goes."""

    __slots__ = ("_block", "nbytes", "number")

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.number = nbytes, MEMORY.allocations
        MEMORY.allocations += 1
        self._block = MEMORY.allocator.allocate(nbytes)
        MEMORY.note_use()
        if MEMORY.trace is not None:
            MEMORY.trace.append((self.number, nbytes))

    def __del__(self) -> None:
        MEMORY.allocator.free(self._block)
        if MEMORY.trace is not None:
            MEMORY.trace.append((self.number, 0))


class FirstUse(NamedTuple):
    """What the driver and its libraries take when something is first used, and then keep."""

    outside: int
    workspace: int = 0  # from torch's allocator


class GraphCosts(NamedTuple):
    once: int = 0
    per_layer: int = 0  # in each captured graph


class CardMemory:
    """A request never fails. `most_needed` tells afterwards whether a real card would run out."""

    def __init__(self) -> None:
        self.total = 0
        self.allocator = CachingAllocator()
        self.outside: Counter[str] = Counter()  # what bypasses the allocator, by its owner
        self.most_needed = 0
        # Kept apart from the allocator's peak, since a start with a warm compile cache lacks it.
        self.compile_peak = 0
        self.allocations = 0
        # While set: each lease's number, with its bytes when it is taken and with 0 when it ends.
        self.trace: list[tuple[int, int]] | None = None
        self.before_reporting: list[Callable[[], None]] = []
        # The vendor sets these two.
        self.first_uses: dict[str, FirstUse] = {}
        self.graph_costs = GraphCosts()
        self._kept: list[object] = []

    def first_use(self, what: Literal["kernel", "stream", "matmul"]) -> None:
        if taken := self.first_uses.pop(what, None):
            self.outside[what] = taken.outside
            self._kept += [Lease(taken.workspace)] if taken.workspace else []

    def stop_updating(self) -> None:
        self._kept += self.before_reporting  # they own leases
        self.before_reporting = []

    def note_use(self) -> None:
        # torch gives back its cached segments before it fails, so those do not count.
        needed = self.allocator.allocated + self.outside.total()
        self.most_needed = max(self.most_needed, needed)

    def note_compilation(self, nbytes: int) -> None:
        self.compile_peak = max(self.compile_peak, self.allocator.allocated + nbytes)

    def reset_peaks(self) -> None:
        self.statistics()  # brings the count up to date
        self.allocator.reset_peaks()
        self.compile_peak = 0

    def free_and_total(self) -> tuple[int, int]:
        reserved = self.statistics()["reserved_bytes.all.current"]
        return self.total - reserved - self.outside.total(), self.total

    def statistics(self) -> dict[str, int]:
        for update in self.before_reporting:
            update()
        allocator = self.allocator
        return defaultdict(
            int,
            {
                "allocated_bytes.all.current": allocator.allocated,
                "allocated_bytes.all.peak": max(allocator.peak_allocated, self.compile_peak),
                "reserved_bytes.all.current": allocator.reserved,
                "reserved_bytes.all.peak": allocator.peak_reserved,
            },
        )


MEMORY = CardMemory()
