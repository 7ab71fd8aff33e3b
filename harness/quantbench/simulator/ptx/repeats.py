"""Equal launches are run once. A run is deterministic, so the bytes that it read decide what it writes."""

import ctypes
import hashlib
import json
import random
import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

from quantbench.errors import InputError
from quantbench.files.cache import add_file, intact_files
from quantbench.files.schema import as_plain, read_as
from quantbench.simulator.ptx.areas import Allocation, Area, Find
from quantbench.simulator.ptx.library import Effects, core, regions_of

MOST_BYTES = 2**30  # the least recently used go first
_MOST_TRIED = 64  # of the launches that differ only in their data
LEAST_INSTRUCTIONS = 100_000  # of warps. A shorter launch is as quickly run again.
_MOST_BYTES_AN_INSTRUCTION = 64  # or hashing would take much of what it saves
_NAME = "launch.bin"
_BLOCK = 4096  # bytes, as in core/repeats.h
_KEY = random.Random(0).randbytes(2 * _BLOCK)

folder: Path | None = None  # that launches are kept in, from run to run. With none, each is run

Followed = tuple[int, Allocation]  # an address that the kernel loaded, and where it led


class Execution(NamedTuple):
    """All of a launch but its values."""

    reached: bytes  # by pc, whether a lane executed it
    tallies: bytes  # by pc, its work
    trails: bytes  # for the launch after it
    waits_before_dependents: bool
    followed: list[Followed]


class Trace:
    """What the core tells of a launch that had no fault and no doubt."""

    def __init__(self, effects: Effects, area_count: int) -> None:
        self.pieces = ctypes.string_at(effects.pieces, effects.piece_bytes)
        self.before = ctypes.string_at(effects.before, effects.value_bytes)
        self.after = ctypes.string_at(effects.after, effects.value_bytes)
        self.read = [index for index, flag in enumerate(ctypes.string_at(effects.was_read, area_count)) if flag]
        self.instructions, self.uses_host_addresses = effects.instructions, effects.uses_host_addresses


@dataclass(frozen=True)
class _Header:
    """The first line of a launch's file. Its compressed Execution, the pieces and their values follow."""

    starts: list[int] | None  # of the areas on the host, if the kernel came to know any
    followed: list[tuple[int, int, int]]  # an address, and the start and size of its allocation
    digests: list[tuple[int, str]]  # of the areas that it read, the smallest first
    waits_before_dependents: bool
    tallies_at: int  # once it is decompressed
    trails_at: int
    pieces_at: int
    values_at: int


def key_of(areas: Sequence[Area], *settings: Hashable) -> Hashable:
    """All that decides a launch, except for the bytes of its areas. Their places count only where two overlap."""
    overlaps = tuple(
        (one.address, other.address, other.data - one.data)
        for one, other in combinations(areas, 2)
        if one.data < other.data + other.size and other.data < one.data + one.size
    )
    return tuple((area.address, area.size) for area in areas), overlaps, *settings, _executor()


def replay(key: Hashable, areas: Sequence[Area], find: Find | None) -> Execution | None:
    """Makes the writes of an equal launch, if one is kept."""
    digest = cache(_digest)
    for path in islice(intact_files(folder / _NAME, key), _MOST_TRIED) if folder else ():
        with suppress(OSError):  # another process may have removed it
            line, _, body = path.read_bytes().partition(b"\n")
            launch = read_as(_Header, json.loads(line))
            followed = [(address, Allocation(*found)) for address, *found in launch.followed]
            if launch.starts not in (None, [area.data for area in areas]):
                continue
            if not all(find and find(address) == allocation for address, allocation in followed):
                continue
            memory = memory_of(areas, followed)
            if all(digest(memory[index]) == expected for index, expected in launch.digests):
                _write(memory, body[launch.pieces_at : launch.values_at], body[launch.values_at :])
                parts = zlib.decompress(body[: launch.pieces_at])
                reached, tallies = parts[: launch.tallies_at], parts[launch.tallies_at : launch.trails_at]
                return Execution(reached, tallies, parts[launch.trails_at :], launch.waits_before_dependents, followed)
    return None


def remember(key: Hashable, areas: Sequence[Area], trace: Trace, run: Execution) -> None:
    """Just after the launch."""
    memory = memory_of(areas, run.followed)
    is_worth_it = sum(memory[index].size for index in trace.read) <= _MOST_BYTES_AN_INSTRUCTION * trace.instructions
    if not (folder and is_worth_it) or len(trace.pieces) + len(trace.after) > MOST_BYTES // 16:
        return
    _write(memory, trace.pieces, trace.before)
    digests = [(index, _digest(memory[index])) for index in sorted(trace.read, key=lambda index: memory[index].size)]
    _write(memory, trace.pieces, trace.after)
    starts = [area.data for area in areas] if trace.uses_host_addresses else None
    pointers = [(address, *allocation) for address, allocation in run.followed]
    parts = zlib.compress(run.reached + run.tallies + run.trails, 1)
    places = len(run.reached), len(run.reached) + len(run.tallies), len(parts), len(parts) + len(trace.pieces)
    header = _Header(starts, pointers, digests, run.waits_before_dependents, *places)
    contents = b"".join([json.dumps(as_plain(header)).encode(), b"\n", parts, trace.pieces, trace.after])
    with suppress(OSError, InputError):  # a full disk only costs time
        add_file(folder / _NAME, key, lambda path: path.write_bytes(contents), MOST_BYTES)


@cache
def _executor() -> str:
    """So that no launch is taken from another version of it. The core's name holds a digest of its build."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + Path(core()._name).name.encode()).hexdigest()


def memory_of(areas: Sequence[Area], followed: list[Followed]) -> list[Allocation]:
    return [*(Allocation(area.data, area.size) for area in areas), *(allocation for _, allocation in followed)]


def _write(memory: list[Allocation], pieces: bytes, values: bytes) -> None:
    core().qb_write(regions_of((start, start, size) for start, size in memory), pieces, len(pieces), values)


def _digest(allocation: Allocation) -> str:
    sums = (ctypes.c_uint64 * (2 * (allocation.size // _BLOCK + 1)))()
    core().qb_hash(allocation.start, allocation.size, _KEY, sums)
    return hashlib.blake2b(sums).hexdigest()
