"""Equal launches are run once. A run is deterministic, so the bytes that it read decide what it writes."""

import ctypes
import hashlib
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

from quantbench.simulator.ptx.areas import Allocation, Area, Find
from quantbench.simulator.ptx.library import Effects, core, regions_of
from quantbench.simulator.ptx.loading import Reach

MOST_BYTES, MOST_LAUNCHES = 128 * 2**20, 256  # the least recently used go first
LEAST_INSTRUCTIONS = 100_000  # of warps. A shorter launch is as quickly run again.
_MOST_BYTES_AN_INSTRUCTION = 64  # or hashing would take much of what it saves
_BLOCK = 4096  # bytes, as in core/repeats.h
_KEY = os.urandom(2 * _BLOCK)

Followed = tuple[int, Allocation]  # an address that the kernel loaded, and where it led


class Trace:
    """What the core tells of a launch that had no fault and no doubt."""

    def __init__(self, effects: Effects, area_count: int) -> None:
        self.pieces = ctypes.string_at(effects.pieces, effects.piece_bytes)
        self.before = ctypes.string_at(effects.before, effects.value_bytes)
        self.after = ctypes.string_at(effects.after, effects.value_bytes)
        self.read = [index for index, flag in enumerate(ctypes.string_at(effects.was_read, area_count)) if flag]
        self.instructions, self.uses_host_addresses = effects.instructions, effects.uses_host_addresses


@dataclass(frozen=True, eq=False)
class _Remembered:
    key: Hashable
    starts: list[int] | None  # of the areas on the host, if the kernel came to know any
    followed: list[Followed]
    digests: dict[int, bytes]  # of the areas that it read, the smallest first
    pieces: bytes
    values: bytes
    reach: Reach


_remembered: list[_Remembered] = []


def key_of(areas: Sequence[Area], *settings: Hashable) -> Hashable:
    """All that decides a launch, except for the bytes of its areas. Their places count only where two overlap."""
    overlaps = tuple(
        (one.address, other.address, other.data - one.data)
        for one, other in combinations(areas, 2)
        if one.data < other.data + other.size and other.data < one.data + one.size
    )
    return tuple((area.address, area.size) for area in areas), overlaps, *settings


def replay(key: Hashable, areas: Sequence[Area], find: Find | None) -> Reach | None:
    """Makes the writes of an equal launch, if one is remembered."""
    digest = cache(_digest)
    for launch in reversed(_remembered):
        if launch.key != key or launch.starts not in (None, [area.data for area in areas]):
            continue
        if not all(find and find(address) == allocation for address, allocation in launch.followed):
            continue
        memory = _memory_of(areas, launch.followed)
        if all(digest(memory[index]) == expected for index, expected in launch.digests.items()):
            _write(memory, launch.pieces, launch.values)
            _remembered.remove(launch)
            _remembered.append(launch)
            return launch.reach
    return None


def remember(key: Hashable, areas: Sequence[Area], followed: list[Followed], trace: Trace, reach: Reach) -> None:
    """Just after the launch."""
    memory = _memory_of(areas, followed)
    is_worth_it = sum(memory[index].size for index in trace.read) <= _MOST_BYTES_AN_INSTRUCTION * trace.instructions
    if not is_worth_it or len(trace.pieces) + len(trace.after) > MOST_BYTES:
        return
    _write(memory, trace.pieces, trace.before)
    digests = {index: _digest(memory[index]) for index in sorted(trace.read, key=lambda index: memory[index].size)}
    _write(memory, trace.pieces, trace.after)
    starts = [area.data for area in areas] if trace.uses_host_addresses else None
    _remembered.append(_Remembered(key, starts, followed, digests, trace.pieces, trace.after, reach))
    del _remembered[:-MOST_LAUNCHES]
    while sum(len(launch.pieces) + len(launch.values) for launch in _remembered) > MOST_BYTES:
        del _remembered[0]


def forget_all() -> None:
    _remembered.clear()


def _memory_of(areas: Sequence[Area], followed: list[Followed]) -> list[Allocation]:
    return [*(Allocation(area.data, area.size) for area in areas), *(allocation for _, allocation in followed)]


def _write(memory: list[Allocation], pieces: bytes, values: bytes) -> None:
    core().qb_write(regions_of((start, start, size) for start, size in memory), pieces, len(pieces), values)


def _digest(allocation: Allocation) -> bytes:
    sums = (ctypes.c_uint64 * (2 * (allocation.size // _BLOCK + 1)))()
    core().qb_hash(allocation.start, allocation.size, _KEY, sums)
    return hashlib.blake2b(sums).digest()
