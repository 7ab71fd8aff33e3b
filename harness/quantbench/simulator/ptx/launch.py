"""One launch of a kernel, on host memory."""

import ctypes
from array import array
from collections.abc import Sequence
from math import prod

from quantbench.errors import KernelFault
from quantbench.formats.schemes import rounded_up
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.simulator.counting import Counts, open_counts
from quantbench.simulator.ptx import repeats
from quantbench.simulator.ptx.areas import Area, Find, pass_arguments
from quantbench.simulator.ptx.faults import Explainer, place_of, readable
from quantbench.simulator.ptx.library import (
    CoreLaunch,
    Effects,
    Finding,
    Follow,
    Keep,
    Leave,
    Region,
    Report,
    Spans,
    core,
    regions_of,
)
from quantbench.simulator.ptx.loading import LoadedKernel, Reach, load
from quantbench.simulator.ptx.overlap import Overlapped, TouchedMemory, Unfinished
from quantbench.simulator.ptx.program import FIRST_REGION, OF_A_LAUNCH, OF_A_THREAD, start_of

# A loop is endless once its cluster has gone this long without writing a new byte of global memory. A tile of
# 128 x 256 x 17408 takes 18 million warp instructions with no tensor cores.
PATIENCE, PATIENCE_SECONDS = 200_000_000, 20
MOST_ENTRIES = 2**16 - 1024  # of core/history.h: its marks have 16 bits, and one access adds up to 513
_MOST_BLOCKS, _MOST_IN_CLUSTER = (2**31 - 1, 65535, 65535), 16

Sizes = tuple[int, ...]


def execute(
    ptx: str,
    entry: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[Argument | bytes],
    shared_bytes: int = 0,
    cluster: Sequence[int] = (1, 1, 1),
    names: Sequence[str] = (),
    find: Find | None = None,
    unfinished: Unfinished | None = None,
    overlaps: bool = False,
    is_cooperative: bool = False,
) -> Reach:
    """Runs one launch, in place. `names` are those of the arguments, for messages.

    `find` gives the allocation that holds an address on the host. It tells which words of a `bytes` argument are
    pointers, and where an address leads that the kernel loads from memory.

    If it `overlaps`, it must wait before it touches what is `unfinished`. That is then brought up to date.

    Raises KernelFault with the source line, or Unsupported on coming to an instruction that it does not know.
    """
    kernel = load(ptx, entry)
    dimensions = tuple(grid), tuple(block), tuple(kernel.declared("reqnctapercluster") or cluster)
    _check_dimensions(kernel, *dimensions)
    variables = zip(kernel.program.global_variables, kernel.variables, strict=True)
    areas = [
        Area(readable(variable.name), start_of(FIRST_REGION + index), variable.size, _address(held))
        for index, ((variable, _), held) in enumerate(variables)
    ]
    constants = pass_arguments(kernel.name, kernel.program, arguments, names, areas, find)
    for offset, held in kernel.constants_by_offset.items():
        constants[offset : offset + len(held)] = held
    grid_barrier, barrier_address = array("I", [8, 0]), is_cooperative * start_of(FIRST_REGION + len(areas))
    if is_cooperative:
        areas.append(Area("the grid's barrier", barrier_address, 8, _address(grid_barrier)))
    unfinished = unfinished or Unfinished()
    overlapped, unfinished.touched = unfinished.overlapped(overlaps), []
    settings = dimensions, shared_bytes, barrier_address, constants.tobytes(), entry, ptx
    key = repeats.key_of(areas, overlapped.key_for(repeats.memory_of(areas, [])), *settings)
    if not _first_blocks() and (execution := repeats.replay(key, areas, find)):
        _count(kernel, execution)
    else:
        execution, trace = _run(kernel, dimensions, shared_bytes, barrier_address, constants, areas, find, overlapped)
        if trace and not (overlapped.touched and execution.followed):  # the key lacks what is unfinished there
            repeats.remember(key, areas, trace, execution)
    own = TouchedMemory(
        execution.trails,
        repeats.memory_of(areas, execution.followed),
        lambda pc: f"{kernel.name} at {place_of(kernel.program, kernel.files, pc)}",
    )
    unfinished.touched = [own] if execution.waits_before_dependents else [*overlapped.touched, own]
    unfinished.last_has_waited = any(execution.reached[pc] for pc in kernel.wait_pcs)
    return kernel.reach(execution.reached)


def _first_blocks() -> int | None:
    return open_counts[-1].first_blocks if open_counts else None


def _count(kernel: LoadedKernel, execution: repeats.Execution, scale: float = 1) -> None:
    for work in open_counts:
        work.add_launch(kernel.work(execution.tallies, scale))


def _run(
    kernel: LoadedKernel,
    dimensions: tuple[Sizes, Sizes, Sizes],
    shared_bytes: int,
    barrier_address: int,
    constants: array,
    areas: list[Area],
    find: Find | None,
    overlapped: Overlapped,
) -> tuple[repeats.Execution, repeats.Trace | None]:
    program, (grid, block, cluster) = kernel.program, dimensions
    dynamic_start = rounded_up(program.shared_end, 1024)
    shared = [
        # The compiler may widen a load over the padding that a variable's alignment gives it.
        Area(readable(variable.name), offset, rounded_up(variable.size, min(variable.alignment, 16)))
        for variable, offset in program.shared_variables
    ]
    shared.append(Area("dynamic shared memory", dynamic_start, shared_bytes))

    values = array("Q", program.initial_values)
    clusters = [blocks // per_cluster for blocks, per_cluster in zip(grid, cluster, strict=True)]
    sizes = (*grid, *block, *cluster, *clusters, prod(cluster), prod(cluster) > 1, shared_bytes)
    of_launch = (*sizes, *divmod(barrier_address, 2**32), dynamic_start)
    values[len(OF_A_THREAD) : len(OF_A_THREAD) + len(OF_A_LAUNCH)] = array("Q", of_launch)
    regions, shared_regions = _regions(areas), _regions(shared)
    reached, areas = array("B", bytes(len(program.instructions))), list(areas)
    tallies = array("q", bytes(8 * len(Counts._fields) * (len(reached) + 1)))
    first_clusters = -(-(_first_blocks() or prod(grid)) // prod(cluster))
    changes: dict[int, tuple[int, int]] = {}
    followed: list[repeats.Followed] = []
    trace: repeats.Trace | None = None
    trails = b"", False

    def follow(address: int, region: "ctypes._Pointer[Region]") -> bool:
        if not (find and (found := find(address))):
            return False
        areas.append(Area("an allocation that a stored pointer leads to", found.start, found.size, found.start))
        followed.append((address, found))
        region[0] = Region(found.start, found.start, found.size)
        return True

    def report(area: int, first: int, end: int) -> None:
        changes[area] = first, end

    def keep(effects: "ctypes._Pointer[Effects]") -> None:
        nonlocal trace
        trace = repeats.Trace(effects[0], len(areas))

    def leave(start: int, size: int, waits_before_dependents: bool) -> None:
        nonlocal trails
        trails = ctypes.string_at(start, size), waits_before_dependents

    launch = CoreLaunch(
        *map(_address, (kernel.code, kernel.lanewise, kernel.operands, values, regions, shared_regions, constants)),
        *(len(reached), len(values), len(areas), len(shared), len(constants), rounded_up(program.local_bytes, 16)),
        *(grid, block, cluster, PATIENCE, PATIENCE_SECONDS, MOST_ENTRIES, first_clusters),
        bool(open_counts and open_counts[-1].from_the_end),
        *map(_address, (reached, tallies)),
        *(Follow(follow), Report(report), Keep(keep), repeats.LEAST_INSTRUCTIONS, Leave(leave)),
        *(Spans(spans.ctypes.data, len(spans)) for spans in (overlapped.written, overlapped.read)),
    )
    fault, doubt, before = Finding(), Finding(), [held[:] for held in kernel.variables]
    started = core().qb_execute(ctypes.byref(launch), ctypes.byref(fault), ctypes.byref(doubt))
    execution = repeats.Execution(reached.tobytes(), tallies.tobytes(), *trails, followed)
    if not fault.kind:
        _count(kernel, execution, prod(clusters) / started)
    if fault.kind or doubt.kind:
        explainer = Explainer(kernel.name, program, kernel.files, grid, areas, shared, find is not None, overlapped)
        if not fault.kind:
            raise explainer.undefined_result(doubt, changes)
        for held, saved in zip(kernel.variables, before, strict=True):  # or a half-done count would fail later cases
            held[:] = saved
        raise explainer.fault(fault, doubt)
    return execution, trace


def _address(buffer: array) -> int:
    return buffer.buffer_info()[0]


def _regions(areas: list[Area]) -> array:
    return array("B", regions_of((area.data, area.address, area.size) for area in areas))


def _check_dimensions(kernel: LoadedKernel, grid: Sizes, block: Sizes, cluster: Sizes) -> None:
    required, most = kernel.declared("reqntid"), kernel.most_threads
    if min(*grid, *block, *cluster) < 1 or any(size > limit for size, limit in zip(grid, _MOST_BLOCKS, strict=True)):
        problem = f"no GPU takes a grid of {grid} with blocks of {block}"
    elif required and block != required:
        problem = f"it requires blocks of {required}, not {block}"
    elif prod(block) > most or block[2] > 64:
        problem = f"blocks of {block} are too large: it takes {most} threads at most, and 64 along z"
    elif prod(cluster) > _MOST_IN_CLUSTER or any(size % blocks for size, blocks in zip(grid, cluster, strict=True)):
        problem = f"clusters of {cluster} must divide the grid of {grid}, and hold {_MOST_IN_CLUSTER} blocks at most"
    else:
        return
    raise KernelFault(f"{kernel.name} cannot be launched: {problem}")
