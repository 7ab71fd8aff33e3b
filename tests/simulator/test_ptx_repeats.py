"""An equal launch is replayed, and one that differs in any way is run."""

import os
import struct

import numpy as np
import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.simulator.ptx import Allocation, execute, launch, repeats

ONE, WARP = (1, 1, 1), (32, 1, 1)
COPY = "ld.global.u32 %x, [%a]; add.u32 %x, %x, %n; st.global.u32 [%b], %x;"


def run(body, a, b, n=0, block=WARP, **options):
    """%a and %b point at a thread's own word."""
    ptx = f""".file 1 "k.cu"
        .global .u32 calls;
        .entry k(.param .u64 a, .param .u64 b, .param .u32 n) {{ .reg .b32 %x, %y, %n; .reg .b64 %a, %b, %c;
        .reg .pred %first; .shared .align 16 .u32 tile[32];
        .loc 1 7 0
        ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u32 %n, [n]; setp.eq.u32 %first, %tid.x, 0;
        mad.wide.u32 %a, %tid.x, 4, %a; mad.wide.u32 %b, %tid.x, 4, %b; {body} }}"""
    return execute(ptx, "k", ONE, block, (a, b, np.int32(n)), **options)


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Has an item for each launch that was run."""
    made, original = [], launch._run
    monkeypatch.setattr(launch, "_run", lambda *arguments: made.append(None) or original(*arguments))
    monkeypatch.setattr(repeats, "LEAST_INSTRUCTIONS", 0)
    monkeypatch.setattr(repeats, "folder", tmp_path)
    return made


def words(count=32):
    return torch.arange(count, dtype=torch.int32)


def finder(*tensors):
    allocations = [Allocation(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    return lambda address: next((found for found in allocations if 0 <= address - found.start < found.size), None)


def test_an_equal_launch_elsewhere_gets_the_same_writes_and_no_others(runs):
    first, second = torch.tensor([*range(1, 33), 0]).int(), torch.full((33,), -1).int()  # the first changes nothing
    reach = run(COPY, words(), first, 1)
    assert run(COPY, words(), second, 1) == reach
    assert (len(runs), second.tolist(), reach.reached) == (1, [*range(1, 33), -1], {("k.cu", 7)})


def test_raw_pointers_may_differ_too(runs):
    tensors = [words(), torch.zeros(32).int(), words(), torch.zeros(32).int()]
    pointers = [struct.pack("P", tensor.data_ptr()) for tensor in tensors]
    run(COPY, *pointers[:2], find=finder(*tensors))
    run(COPY, *pointers[2:], find=finder(*tensors))
    assert (len(runs), tensors[3].tolist()) == (1, list(range(32)))


def test_a_number_a_size_or_an_alignment_makes_it_another_launch(runs):
    run(COPY, words(), out := words())
    run(COPY, words(), out, 5)
    assert torch.equal(out, words() + 5)
    run(COPY, words(), out, block=(16, 1, 1))
    assert out.tolist() == [*range(16), *range(21, 37)]
    with pytest.raises(KernelFault, match="past the end"):
        run(COPY, words(), words(31))
    run(wide := "@%first st.global.v2.u32 [%b], {%n, %n};", None, words(33)[:-1])
    with pytest.raises(KernelFault, match="not a multiple of 8"):
        run(wide, None, words(33)[1:])


def test_every_byte_of_an_input_counts(runs, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_BYTES_AN_INSTRUCTION", 10_000)
    given, out = torch.zeros(4096 + 67, dtype=torch.uint8), words()
    for _ in range(2):
        run(COPY, given, out)
    monkeypatch.setattr(repeats, "remember", lambda *_: None)
    for at in range(len(given)):
        given[at] = 128
        run(COPY, given, out)
        given[at] = 0
    assert len(runs) == 1 + len(given)


@pytest.mark.parametrize(
    "body",
    [
        "ld.global.u32 %x, [%b]; add.u32 %x, %x, %n; st.global.u32 [%b], %x;",
        "red.global.add.u32 [%b], %n;",
        """mov.u32 %y, tile; mad.lo.u32 %y, %tid.x, 4, %y; st.shared.u32 [%y], %n; fence.proxy.async; bar.sync 0;
           @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%b], [%y], 128;
           cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
    ],
)
def test_what_is_added_to_counts_as_it_was_before(runs, body):
    out, other = words(), words()
    for target in (out, out, other):
        run(body, None, target, 3)
    assert (len(runs), out.tolist(), other.tolist()) == (2, list(range(6, 38)), list(range(3, 35)))


def test_a_device_variable_is_an_input(runs):
    outs = torch.zeros(2, 32, dtype=torch.int32)
    for out in outs:
        run("atom.global.add.u32 %x, [calls], 1; st.global.u32 [%b], %x;", None, out)
    assert torch.equal(outs[1], outs[0] + 32)


def test_arguments_that_overlap_make_it_another_launch(runs):
    body = "st.global.u32 [%b], %n; ld.global.u32 %x, [%a+256]; add.u32 %x, %x, 1; st.global.u32 [%b], %x;"
    apart, whole = torch.zeros(32, dtype=torch.int32), torch.zeros(96, dtype=torch.int32)
    run(body, whole, apart, 5)
    run(body, whole, whole[64:], 5)
    assert (apart.tolist(), whole[64:].tolist()) == ([1] * 32, [6] * 32)


def test_what_a_pointer_leads_to_is_an_input_with_its_bounds(runs):
    given, out = words(), words()
    table = torch.tensor([given.data_ptr()])
    body = f"ld.param.u64 %a, [a]; ld.global.u64 %a, [%a]; mad.wide.u32 %a, %tid.x, 4, %a; {COPY}"
    for _ in range(2):
        run(body, table, out.zero_(), find=finder(given))
    assert (len(runs), out.tolist()) == (1, list(range(32)))
    with pytest.raises(KernelFault, match="past the end"):
        run(body, table, out, find=finder(given[:31]))
    run(body, table, out, find=finder(given.neg_()))
    assert torch.equal(out, -words())


def test_a_stored_pointer_is_that_of_this_launch(runs):
    tensors, table = [words(), words()], torch.zeros(1, dtype=torch.int64)
    for tensor in tensors:
        run("@%first st.global.u64 [%b], %a;", tensor, table)
        assert table.item() == tensor.data_ptr()


def test_a_launch_with_a_fault_or_a_doubt_is_not_remembered(runs):
    for _ in range(2):
        with pytest.raises(KernelFault, match="trap"):
            run(f"{COPY} trap;", words(), words())
        with pytest.raises(KernelFault, match="nothing has written"):
            run("ld.shared.u32 %x, [tile]; st.global.u32 [%b], %x;", None, words())
        run(f"ld.shared.u32 %y, [tile]; {COPY}", words(), words())
    assert len(runs) == 6


def test_the_least_recently_used_is_forgotten(runs, monkeypatch, tmp_path):
    run(COPY, words(), words())
    (size,) = (path.stat().st_size for path in tmp_path.iterdir())
    monkeypatch.setattr(repeats, "MOST_BYTES", 20 * size)
    for n in range(1, 25):
        for path in tmp_path.iterdir():  # a file system's clock is too coarse to order them
            os.utime(path, (0, path.stat().st_mtime - 1))
        run(COPY, words(), words(), n)
        run(COPY, words(), words())
    assert (len(runs), len(list(tmp_path.iterdir()))) == (25, 20)
    run(COPY, words(), words(), 1)
    assert len(runs) == 26


def test_a_damaged_file_or_another_executor_runs_it_again(runs, monkeypatch, tmp_path):
    run(COPY, words(), words(), 1)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    run(COPY, words(), out := words(), 1)
    assert (len(runs), out.tolist()) == (2, list(range(1, 33)))
    monkeypatch.setattr(repeats, "_executor", lambda: "another")
    run(COPY, words(), words(), 1)
    assert len(runs) == 3


def test_a_launch_that_is_cheaper_than_its_hash_is_run_again(runs, monkeypatch):
    for _ in range(2):
        run(COPY, words(2**16), words())
    monkeypatch.setattr(repeats, "LEAST_INSTRUCTIONS", 100)
    for _ in range(2):
        run(COPY, words(), words())
    assert len(runs) == 4
