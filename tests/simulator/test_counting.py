"""Counts of work, against sums done by hand."""

import pytest
import torch

from quantbench.simulator.counting import Counts, SourceLine, counting
from quantbench.simulator.ptx import execute, launch, repeats
from quantbench.simulator.ptx.tensor_maps import TiledMap
from support.ptx_by_hand import run_block

COUNTED = SourceLine("k.cu", 2)


def run(body, before="", stride=4, threads=32, blocks=1, data=None):
    """The counts of `body`. %g and %s point at a thread's own place in global and in shared memory."""
    ptx = f""".file 1 "k.cu"
        .entry k(.param .u64 data) {{ .reg .b32 %r<8>, %s, %tile; .reg .b64 %g, %data; .reg .pred %p, %first;
        .shared .align 128 .b8 tile[8192]; .shared .align 8 .b64 barrier;
        .loc 1 1 0
        ld.param.u64 %data, [data]; mad.wide.u32 %g, %tid.x, {stride}, %data; setp.eq.u32 %first, %tid.x, 0;
        mov.u32 %tile, tile; mad.lo.u32 %s, %tid.x, {stride}, %tile; mov.u32 %r0, 0; {before}
        .loc 1 2 0
        {body}
        }}"""
    data = torch.zeros(2048, dtype=torch.int32) if data is None else data
    with counting() as work:
        execute(ptx, "k", (blocks, 1, 1), (threads, 1, 1), (data,))
    assert work.launches == 1
    assert work.total.instructions == sum(counts.instructions for counts in work.by_line.values())
    return work.by_line.get(COUNTED, Counts())


def test_an_instruction_counts_once_for_each_warp_that_comes_to_it():
    loop = "again: add.u32 %r0, %r0, 1; setp.lt.u32 %p, %r0, 10; @%p bra again;"
    assert run(loop, threads=65, blocks=2).instructions == 3 * 10 * 3 * 2
    assert run("@%first mov.b64 %g, {%r0, %r0}; prefetch.global.L2 [%g];", threads=64).instructions == 2 * 2
    both_sides = "@%first bra one; add.u32 %r0, %r0, 1; bra met; one: add.u32 %r0, %r0, 2; met: add.u32 %r0, %r0, 3;"
    assert run(both_sides).instructions == 5


def test_an_instruction_at_which_warps_wait_counts_once():
    assert run("barrier.cluster.arrive; barrier.cluster.wait; bar.sync 0;", threads=128).instructions == 3 * 4


@pytest.mark.parametrize(
    ("body", "stride", "sectors"),
    [
        ("ld.global.u32 %r1, [%g];", 4, 4),
        ("ld.global.u32 %r1, [%g+4];", 4, 5),
        ("ld.global.u32 %r1, [%g];", 0, 1),
        ("ld.u8 %r1, [%g];", 64, 32),
        ("@%first st.global.u32 [%g], %r0;", 4, 1),
        ("st.global.v4.u32 [%g], {%r0, %r0, %r0, %r0};", 16, 16),
        ("red.global.add.u32 [%g], 1;", 8, 8),
        ("cp.async.cg.shared.global [%s], [%g], 16;", 16, 16),
        ("cp.async.cg.shared.global [%s], [%g], 16, 0;", 16, 0),
        ("ld.param.u64 %g, [data];", 4, 0),
        (
            "l: ld.global.u32 %r1, [%g]; add.u64 %g, %g, 16; add.u32 %r0, %r0, 1; setp.lt.u32 %p, %r0, 3; @%p bra l;",
            4,
            13,
        ),
    ],
)
def test_global_bytes_are_whole_sectors(body, stride, sectors):
    assert run(body, stride=stride).global_bytes == 32 * sectors


@pytest.mark.parametrize(
    ("body", "stride", "wavefronts", "fewest"),
    [
        ("ld.shared.u32 %r1, [%s];", 4, 1, 1),
        ("ld.shared.u32 %r1, [%s];", 0, 1, 1),
        ("ld.shared.u8 %r1, [%s];", 1, 1, 1),
        ("ld.shared.u32 %r1, [%s];", 8, 2, 1),
        ("st.shared.u32 [%s], %r0;", 128, 32, 1),
        ("st.shared.u32 [%s], %r0;", 132, 1, 1),
        ("ld.shared.v2.u32 {%r1, %r2}, [%s];", 8, 2, 2),
        ("ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [%s];", 32, 8, 4),
        ("ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [%s];", 0, 2, 2),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}, [%s];", 128, 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%s];", 144, 2, 2),
        ("cp.async.cg.shared.global [%s], [%g], 16;", 64, 16, 4),
    ],
)
def test_wavefronts_follow_the_busiest_bank(body, stride, wavefronts, fewest):
    assert run(body, stride=stride)[2:] == (wavefronts, fewest)


def test_a_bulk_copy_counts_its_bytes_and_its_wait_nothing():
    start = "mbarrier.init.shared.b64 [barrier], 1; mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 512;"
    body = """cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%tile], [%data+16], 512, [barrier];
        wait: mbarrier.try_wait.parity.shared.b64 %p, [barrier], 0; @!%p bra wait;"""
    assert run(body, start, threads=1) == Counts(1, 17 * 32, 4, 4)


def test_a_tensor_copy_counts_the_sectors_of_its_rows_within_the_tensor():
    tensor = torch.zeros(6, 256, dtype=torch.uint8)
    tiled = TiledMap(0, tensor.data_ptr(), dims=[256, 6], strides=[256], box=[48, 8], element_strides=[1, 1])
    copy = """@%first mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], 384;
        @%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%tile], [%map, {0, 0}], [%barrier];
        wait: mbarrier.try_wait.parity.shared.b64 %p, [%barrier], 0; @!%p bra wait;"""
    totals = []
    for body in ("", copy):
        with counting() as work:
            run_block(body, torch.zeros(32, 1).int(), torch.zeros(512, dtype=torch.uint8), tiled.encoded(), tensor)
        totals.append(work.total)
    assert totals[1].global_bytes - totals[0].global_bytes == 6 * 64
    assert totals[1].shared_wavefronts - totals[0].shared_wavefronts == 3


@pytest.mark.parametrize("turn", ["mov.u32 %r2, %ctaid.x;", "sub.u32 %r2, 4, %ctaid.x;"])
@pytest.mark.parametrize(
    "wait",
    [
        "ld.acquire.gpu.u32 %r1, [%data]; setp.ne.u32 %p, %r1, %r2; nanosleep.u32 9;",
        "ld.acquire.gpu.u32 %r1, [%data]; setp.ne.u32 %p, %r1, %r2; bar.red.or.pred %p, 0, %p;",
        """atom.acquire.gpu.cas.b32 %r1, [%data], %r2, %r2; st.shared.u32 [%s], %r1; bar.sync 0;
           ld.shared.u32 %r3, [%s]; setp.ne.u32 %p, %r3, %r2;""",
    ],
)
def test_waiting_for_a_turn_counts_the_same_in_either_order(turn, wait):
    body = f"spin: {wait} @%p bra spin; red.release.gpu.add.u32 [%data], 1;"
    assert run(body, turn, threads=1, blocks=5) == Counts(5, 5 * 32)


def test_a_loop_that_sums_fresh_loads_is_work():
    body = (
        "l: ld.volatile.u32 %r1, [%g]; add.u32 %r2, %r2, %r1; add.u32 %r0, %r0, 1; setp.lt.u32 %p, %r0, 3; @%p bra l;"
    )
    assert run(body) == Counts(3 * 5, 3 * 128)


def test_a_replayed_launch_counts_the_same(monkeypatch, tmp_path):
    monkeypatch.setattr(repeats, "LEAST_INSTRUCTIONS", 0)
    monkeypatch.setattr(repeats, "folder", tmp_path)
    body = "st.shared.u32 [%s], %r0; st.global.u32 [%g], %r0;"
    first = run(body, stride=8)
    monkeypatch.delattr(launch, "_run")
    assert first == run(body, stride=8) == Counts(2, 256, 2, 1)


def test_the_first_blocks_are_scaled_to_the_grid_and_write_nothing():
    ptx = ".entry k(.param .u64 p) { .reg .b64 %p; ld.param.u64 %p, [p]; red.global.add.u32 [%p], 1; }"
    count = torch.zeros(1, dtype=torch.int32)
    with counting(first_blocks=3) as work:
        execute(ptx, "k", (10**6, 1000, 1), (1, 1, 1), (count,))
    assert (work.by_line, count.item()) == ({SourceLine("k", 0): Counts(2 * 10**9, 32 * 10**9)}, 0)
