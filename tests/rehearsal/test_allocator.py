"""The pretend allocator rounds, splits and reuses blocks as torch's does."""

import pytest

from vmend.rehearsal.worker.memory.allocator import MIB, CachingAllocator


@pytest.mark.parametrize(
    ("asked", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (12 * MIB + 1, 12 * MIB + 512, 14 * MIB),
        (13 * MIB + 1, 14 * MIB, 14 * MIB),  # a rest of under 1 MiB is not split off
    ],
)
def test_a_request_is_rounded(asked, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(asked)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_freed_neighbours_merge_and_only_whole_segments_are_given_back():
    allocator = CachingAllocator()
    first, second, third = (allocator.allocate(6 * MIB) for _ in range(3))
    allocator.free(first)
    allocator.free(second)
    merged = allocator.allocate(12 * MIB)
    assert allocator.reserved == 20 * MIB
    allocator.free(merged)
    allocator.empty_cache()
    assert allocator.reserved == 20 * MIB
    allocator.free(third)
    allocator.empty_cache()
    assert (allocator.reserved, allocator.peak_allocated) == (0, 18 * MIB)
