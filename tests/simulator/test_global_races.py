"""Races in global memory: between blocks, between warps, and with the launch before. Right kernels pass."""

import re
from functools import cache, partial

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from quantbench import cuda_kernel
from quantbench.errors import KernelFault
from quantbench.runner.api.simulated_calls import simulated_gpu
from quantbench.simulator.gpu import PtxLaunch, SimulatedGpu
from quantbench.simulator.ptx import execute, launch, repeats
from support.samples import ROOT

KERNELS = ROOT / "tests" / "support" / "ptx_kernels"
GRID, BLOCK = (4, 1, 1), (64, 1, 1)
SUMS = [(1 + 2 + 3 + 4) * (thread + 1) for thread in range(64)]
NO_ORDER, NO_BARRIER = "nothing to order the two.*use an atomic", "no barrier in between.*__syncthreads"
NO_RELEASE, NO_ACQUIRE = "between that and its flag.*before the flag", "between the flag and this read.*after the flag"


@cache
def ptx_of(file, entry):
    return cuda_kernel(KERNELS / file, entry).compile("sm90").ptx


def places(path, *comments):
    """A pattern for each line that ends with one."""
    lines = path.read_text().splitlines()
    numbers = (next(at for at, line in enumerate(lines, 1) if re.search(f"(//|#) {text}$", line)) for text in comments)
    return [rf"{path.name}:{number}\b" for number in numbers]


def zeros(*sizes):
    return [torch.zeros(size, dtype=torch.int32) for size in sizes]


def add_up(entry):
    y, pieces, flags = zeros(64, 256, 4)
    cluster = GRID if entry.startswith("cluster") else (1, 1, 1)
    execute(ptx_of("races.cu", "atomics"), entry, GRID, BLOCK, (y, pieces, flags), cluster=cluster)
    return y.tolist()


@pytest.mark.parametrize(
    "entry",
    [
        *("atomics", "swaps", "same_value", "discarded_race", "bulk", "bulk_reduction"),
        *("ticket", "ticket_volatile", "ticket_ldcg", "ticket_copy_cg"),
        *("counter", "semaphore", "mutex", "plain_unlock", "volatile_flag"),
        *("first_awaits_all", "last_awaits_all", "relay", "cluster_barrier", "warps_barrier"),
    ],
)
def test_a_right_split_sum_passes(entry):
    assert add_up(entry) == SUMS


@pytest.mark.parametrize(
    ("entry", "line", "other_line", "why"),
    [
        ("load_and_store", "adds", "adds", NO_ORDER),
        ("other_values", "stores", "stores", NO_ORDER),
        ("block_atomics", "adds in its block", "adds in its block", "scope of the GPU"),
        ("first_clears", "adds after clearing", "clears", NO_ORDER),
        ("last_clears", "clears", "adds after clearing", NO_ORDER),
        ("ticket_no_release", "reads a piece", "writes a piece", NO_RELEASE),
        ("ticket_volatile_no_release", "reads a piece", "writes a piece", NO_RELEASE),
        ("ticket_block_fence", "reads a piece", "writes a piece", NO_RELEASE),
        ("ticket_no_barrier", "reads a piece", "writes a piece", NO_ORDER),
        ("ticket_no_acquire", "reads a piece", "writes a piece", NO_ACQUIRE),
        ("ticket_copy_ca", "copies", "writes a piece", NO_ACQUIRE),
        ("counter_no_release", "adds in turn", "adds in turn", NO_RELEASE),
        ("mutex_no_acquire", "adds in turn", "adds in turn", NO_ACQUIRE),
        ("first_awaits_too_few", "gathers", "leaves a piece", NO_ORDER),
        ("last_awaits_too_few", "gathers", "leaves a piece", NO_ORDER),
        ("cluster_no_barrier", "takes from the cluster", "hands to the cluster", NO_ORDER),
        ("first_warp_no_barrier", "takes from a warp", "hands to a warp", NO_BARRIER),
        ("last_warp_no_barrier", "takes from a warp", "hands to a warp", NO_BARRIER),
        ("bulk_no_wait", "loads in bulk", "stores in bulk", NO_ORDER),
    ],
)
def test_a_race_is_named_with_both_lines_and_its_fix(entry, line, other_line, why):
    own, other = places(KERNELS / "races.cu", line, other_line)
    with pytest.raises(KernelFault, match=f"{own}: {entry} .*, which .*{other}.*{why}"):
        add_up(entry)


def test_a_grid_barrier_orders_all_blocks_of_a_cooperative_launch():
    y, pieces = zeros(64, 256)
    launched = ptx_of("grid_sync.cu", "grid_sync"), "grid_sync", GRID, BLOCK, (y, pieces, torch.tensor([3]).int())
    execute(*launched, is_cooperative=True)
    assert y.tolist() == SUMS
    with pytest.raises(KernelFault, match="trap"):
        execute(*launched)


@triton.jit
def split_sum(y, pieces, flags, HOW: tl.constexpr, SEM: tl.constexpr):
    at = tl.arange(0, 64)
    own = (tl.program_id(0) + 1) * (at + 1)
    if HOW == "atomic":
        tl.atomic_add(y + at, own, sem=SEM)
    elif HOW == "plain":
        tl.store(y + at, tl.load(y + at) + own)  # adds
    elif HOW == "ticket":
        tl.store(pieces + tl.program_id(0) * 64 + at, own)  # writes a piece
        tl.debug_barrier()
        if tl.atomic_add(flags, 1, sem=SEM) == 3:
            tl.store(y + at, tl.sum(tl.load(pieces + tl.arange(0, 4)[:, None] * 64 + at), 0))  # reads a piece
    else:  # as in the tutorial on layer norm
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        if tl.load(flags + 1) == 0:  # asks whether it is first
            tl.atomic_xchg(flags + 1, 1)  # is first
        else:
            own += tl.load(y + at)
        tl.store(y + at, own)
        tl.debug_barrier()
        tl.atomic_xchg(flags, 0, sem=SEM)


def add_up_in_triton(how, sem):
    y, pieces, flags = zeros(64, 256, 4)
    with simulated_gpu("sm90"):
        split_sum[4,](y, pieces, flags, how, sem)
    return y.tolist()


@pytest.mark.parametrize("how", ["atomic", "ticket", "lock"])
def test_a_right_split_sum_in_triton_passes(how):
    assert add_up_in_triton(how, "acq_rel") == SUMS


@pytest.mark.parametrize(
    ("how", "sem", "line", "other_line", "why"),
    [
        ("plain", "relaxed", "adds", "adds", NO_ORDER),
        ("ticket", "acquire", "reads a piece", "writes a piece", NO_RELEASE),
        ("ticket", "release", "reads a piece", "writes a piece", NO_ACQUIRE),
        ("lock", "relaxed", "asks whether it is first", "is first", NO_RELEASE),
    ],
)
def test_a_race_in_triton_is_named(how, sem, line, other_line, why):
    own, other = places(ROOT / __file__, line, other_line)
    with pytest.raises(KernelFault, match=f"{own}: .*, which .*{other}.*{why}"):
        add_up_in_triton(how, sem)


def chain(*steps, overlaps=True):
    """Each step is an entry, and the letters of the tensors that it gets. They start as ones."""
    gpu, tensors = SimulatedGpu("sm90"), {letter: torch.ones(64, dtype=torch.int32) for letter in "abcdw"}
    for entry, letters in map(str.split, steps):
        given = [tensors[letter] for letter in letters]
        gpu.launch(PtxLaunch(ptx_of("overlaps.cu", "waits"), entry, (1, 1, 1), BLOCK, given, overlaps=overlaps))
    return set(given[-1].tolist())


@pytest.mark.parametrize(
    ("steps", "result"),
    [
        (("waits awb", "waits bwa", "waits awb"), 4),
        (("waits awb", "one_warp_waits bwc"), 3),
        (("waits awb", "discards_an_early_read bwc"), 3),
        (("waits awb", "never_waits awc"), 2),
        (("waits awb", "waits bwc", "waits cbd"), 5),  # the first has ended when the third starts
        (("never_launches awb", "clears_early bwa"), 3),  # and here its reads have
    ],
)
def test_what_an_overlapped_launch_may_do_before_its_wait(steps, result):
    assert chain(*steps) == {result}


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize(
    ("steps", "access", "other_access"),
    [
        (("waits awb", "never_waits bwc"), "reads", "writes"),
        (("never_launches awb", "waits abc"), "reads", "writes"),
        (("waits awb", "one_warp_waits_alone bwc"), "reads", "writes"),
        (("waits awb", "launches_first bwc", "waits cbd"), "reads", "writes"),
        (("waits awb", "clears_early bwa"), "writes", "reads"),
        (("waits awb", "clears_early awb"), "writes", "writes"),
    ],
)
def test_an_access_before_the_wait_is_named(steps, access, other_access, is_replayed, monkeypatch, tmp_path):
    if is_replayed:
        monkeypatch.setattr(repeats, "LEAST_INSTRUCTIONS", 0)
        monkeypatch.setattr(repeats, "folder", tmp_path)
    chain(*steps, overlaps=False)
    runs, run = [], launch._run
    monkeypatch.setattr(launch, "_run", lambda *arguments: runs.append(None) or run(*arguments))
    own, other = places(KERNELS / "overlaps.cu", access, other_access)
    first = steps[0].split()[0]
    with pytest.raises(KernelFault, match=f"{own}: .* {access} .*which {first} at .*{other}.*GridDependencySync"):
        chain(*steps)
    assert (len(runs) < len(steps)) == is_replayed


@triton.jit
def doubled(x, y, WAITS: tl.constexpr):
    if WAITS:
        gdc_wait()
    tl.store(y + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))


def by_triton(x, waits):
    doubled[1,](x, y := torch.empty_like(x), waits, launch_pdl=True)
    return y


def by_cuda_kernel(x, waits):
    add = cuda_kernel(KERNELS / "overlaps.cu", "never_launches" if waits else "never_waits")
    add(1, 64, (x, x, y := torch.empty_like(x)), overlap=True)
    return y


@pytest.mark.parametrize("route", [by_triton, by_cuda_kernel])
@pytest.mark.parametrize(
    ("prologue", "writer"),
    [(lambda x: x.view(1, -1), "the kernel before it in a model"), (torch.abs, "the torch operator before it")],
)
def test_a_call_waits_before_it_reads_x(route, prologue, writer):
    x = torch.arange(64, dtype=torch.int32)
    with simulated_gpu("sm90") as gpu:
        gpu.is_given_activations = True
        assert torch.equal(gpu.call(lambda x: route(prologue(x), True), x).flatten(), 2 * x)
        with pytest.raises(KernelFault, match=f"which {writer} writes, before it has waited"):
            gpu.call(lambda x: route(prologue(x), False), x)


def test_an_operator_in_between_excuses_an_early_read_of_x_but_not_a_missing_wait():
    def call(entry, x):
        torch.abs(x)
        gpu.launch(PtxLaunch(ptx_of("overlaps.cu", "waits"), entry, (1, 1, 1), BLOCK, (x, x, y), overlaps=True))
        return y

    x, y = torch.ones(2, 64, dtype=torch.int32)
    with simulated_gpu("sm90") as gpu:
        gpu.is_given_activations = True
        assert gpu.call(partial(call, "waits"), x).tolist() == [2] * 64
        with pytest.raises(KernelFault, match=f"{places(KERNELS / 'overlaps.cu', 'reads')[0]}.* reads x .*never waits"):
            gpu.call(partial(call, "never_waits"), x)
