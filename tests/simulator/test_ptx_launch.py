"""What a launch takes and gives: raw parameters, tables of pointers, the lines that it reached, and its patience."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from quantbench import cuda_kernel
from quantbench.errors import KernelFault, Unsupported
from quantbench.simulator.counting import counting
from quantbench.simulator.ptx import Allocation, UndefinedResult, describe, execute, launch

SOURCE = Path(__file__).parents[1] / "support" / "ptx_kernels" / "pointers.cu"
ONE, WARP = (1, 1, 1), (32, 1, 1)


@pytest.fixture(scope="module")
def ptx():
    return cuda_kernel(SOURCE, "scale").compile("sm90").ptx


def allocation_of(tensor):
    return Allocation(tensor.data_ptr(), tensor.nbytes)


def finder(*tensors):
    allocations = list(map(allocation_of, tensors))
    return lambda address: next((found for found in allocations if 0 <= address - found.start < found.size), None)


def table_of(*tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors])


def test_a_pointer_in_a_struct_is_bounded_by_its_allocation(ptx):
    given, out = torch.arange(32, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)

    def scale(count):
        job = struct.pack("ifPP", count, 2, given[4:].data_ptr(), out.data_ptr())
        execute(ptx, "scale", ONE, WARP, (job, struct.pack("f", 1)), find=finder(given, out))

    scale(28)
    assert out.tolist() == [*range(9, 65, 2), 0, 0, 0, 0]
    with pytest.raises(KernelFault, match=r"4 bytes past the end of argument 1's pointer at byte 8 \(128 bytes\)"):
        scale(29)
    with pytest.raises(KernelFault, match="takes 24 bytes as argument 1, and is given 8 bytes"):
        execute(ptx, "scale", ONE, WARP, (bytes(8), bytes(4)))


def test_a_view_keeps_its_bounds_beside_a_raw_pointer_to_its_allocation(ptx):
    whole = torch.zeros(32, dtype=torch.int64)
    whole[:2] = whole.data_ptr()
    arguments = struct.pack("P", whole.data_ptr()), whole[:4]
    with pytest.raises(KernelFault, match=r"past the end of argument 2 \(int64 \[4\]\)"):
        execute(ptx, "gather", ONE, WARP, arguments, find=finder(whole))


def test_a_table_of_pointers_is_followed_within_its_allocations(ptx):
    whole, out = torch.arange(64, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
    first, second = whole[:16], whole[32:48]
    arguments = table_of(first, second), out
    execute(ptx, "gather", ONE, WARP, arguments, find=finder(first, second))
    assert torch.equal(out.view(16, 2).T, torch.stack([first, second]))
    with pytest.raises(KernelFault, match=r"4 bytes past the end of an allocation that .* \(60 bytes\)"):
        execute(ptx, "gather", ONE, WARP, arguments, find=finder(first, second[:15]))
    with pytest.raises(Unsupported, match="cannot follow a table"):
        execute(ptx, "gather", ONE, WARP, arguments)


def test_a_pointer_that_one_launch_stores_serves_the_next(ptx):
    whole, out = torch.arange(32, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
    table = torch.zeros(2, dtype=torch.int64)
    execute(ptx, "list_halves", ONE, (2, 1, 1), (whole, table))
    execute(ptx, "gather", ONE, WARP, (table, out), find=finder(whole))
    assert torch.equal(out.view(16, 2).T.flatten(), whole)


def test_only_what_depends_on_unwritten_memory_is_spoiled(ptx):
    spoiled, sound = torch.zeros(2, 32, dtype=torch.int32)
    with pytest.raises(UndefinedResult) as caught:
        execute(ptx, "spoil", ONE, WARP, (table_of(spoiled, sound),), find=finder(spoiled, sound))
    assert caught.value.spoiled == (allocation_of(spoiled[16:]),)  # to 64 bytes
    assert (spoiled.tolist(), sound.tolist()) == ([*range(31, 0, -1), -1], list(range(32)))


@pytest.mark.parametrize(("clears", "missed"), [(1, {"adds"}), (0, {"calls", "inlined"})])
def test_the_lines_of_a_branch_that_no_lane_takes_are_not_reached(ptx, clears, missed):
    reach = execute(ptx, "either", ONE, WARP, (torch.zeros(32, dtype=torch.int32), np.int32(clears)))
    source = SOURCE.read_text().splitlines()
    assert {Path(file).name for file, _ in reach.lines} == {SOURCE.name}
    assert {source[number - 1].partition("// ")[2] for _, number in reach.lines - reach.reached} - {""} == missed


def test_an_entry_is_described(ptx):
    assert describe(ptx, "scale").parameter_sizes == [24, 4]
    assert (describe(ptx, "spoil").static_shared_bytes, describe(ptx, "spoil").most_threads) == (128, 1024)
    assert (describe(ptx, "either").name, describe(ptx, "either").most_threads) == ("either", 96)


def test_patience_starts_anew_with_each_new_output(ptx, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 10_000)
    out = torch.zeros(100, dtype=torch.int32)
    execute(ptx, "persist", ONE, WARP, (out, np.int32(100), np.int32(1000)))
    assert out.all()
    with pytest.raises(KernelFault, match="seems to have no end"):
        execute(ptx, "persist", ONE, WARP, (out, np.int32(1), np.int32(100_000)))


def test_a_long_loop_is_no_fault_where_only_the_last_blocks_of_a_huge_launch_run(ptx, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 10_000)
    with counting(first_blocks=2, from_the_end=True), pytest.raises(Unsupported, match="cannot wait for the end"):
        execute(ptx, "persist", ONE, WARP, (torch.zeros(1, dtype=torch.int32), np.int32(1), np.int32(100_000)))


def test_a_loop_is_also_ended_by_the_clock(ptx, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 2**62)
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", -1)
    with pytest.raises(KernelFault, match="seems to have no end"):
        execute(ptx, "persist", ONE, WARP, (torch.zeros(1, dtype=torch.int32), np.int32(1), np.int32(1_000_000)))
