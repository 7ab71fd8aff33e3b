"""The PTX executor on mbarriers: right pipelines, the same with one fault each, and a barrier's own counts."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from quantbench import cuda_kernel
from quantbench.errors import KernelFault
from quantbench.simulator.ptx import execute
from support.ptx_by_hand import random_bytes, run_block

SOURCE = Path(__file__).parents[1] / "support" / "ptx_kernels" / "pipelines.cu"
ROWS = random_bytes(8, 512).view(torch.int32)


@cache
def compiled():
    return cuda_kernel(SOURCE, "sends").compile("sm90").ptx


def run(name):
    blocks, out = (2 if name in ("multicast", "own_release", "sends") else 1, 1, 1), torch.zeros(128).int()
    execute(compiled(), name, blocks, (256, 1, 1), (ROWS, out), cluster=blocks)
    return out


def marked(mark):
    lines = enumerate(SOURCE.read_text().splitlines(), start=1)
    return rf"pipelines.cu:({'|'.join(str(number) for number, line in lines if line.endswith(f'// {mark}'))})\b"


@pytest.mark.parametrize(
    "name", ["specialized", "polls_two", "multicast", "tracked", "tracked_with_arrival", "stores", "sends"]
)
def test_a_right_pipeline_passes(name):
    assert torch.equal(run(name), ROWS.sum(0).int())


def test_one_thread_may_release_a_stage_for_its_warpgroup():
    chunks = ROWS[:4].view(torch.uint8).view(16, 8, 16)  # [step and half, column, k]
    assert run("products")[:8].tolist() == chunks.sum((0, 2)).tolist()


@pytest.mark.parametrize(
    ("name", "here", "words", "there"),
    [
        ("no_wait", "read", "writes, with no wait or barrier in between", "load"),
        ("asks_once", "read", "writes, with no wait or barrier in between", "load"),
        ("no_proxy_fence", "store", "wrote, with no fence.proxy.async in between", "refill"),
        ("no_release", "read", "writes, with no wait or barrier in between", "load"),
        ("early_release", "read", "writes, with no wait or barrier in between", "load"),
        ("few_bytes", "read", "writes, with no wait or barrier in between", "load"),
        ("own_release", "read of multicast", "writes, with no wait or barrier in between", "multicast"),
        ("barrier_for_a_wait", "read of copy", "writes, with no", "copy"),
        ("store_not_awaited", "store", "writes, with no wait or barrier in between", "refill"),
        ("one_warp_does_not_wait", "product", "writes, with no wait or barrier in between", "load of B"),
        ("released_while_multiplying", "product", "writes, with no wait or barrier in between", "load of B"),
        ("many_bytes", "wait for data", "an mbarrier that lacks 0 arrivals and 16 bytes", "wait for room"),
        (
            "few_arrivals",
            "wait for data",
            "an mbarrier that lacks 1 arrival and 0 bytes",
            "wait for room",
        ),
        ("no_sync", "wait for data", "initializes, with no barrier in between", "init"),
    ],
)
def test_a_planted_fault_is_named_with_both_lines(name, here, words, there):
    with pytest.raises(KernelFault) as caught:
        run(name)
    line = next((line for line in str(caught.value).splitlines() if words in line), "")
    assert re.search(f"{marked(here)}.* at \\S*{marked(there)}", line), caught.value


def test_an_mbarrier_must_be_initialized():
    with pytest.raises(KernelFault, match="uses an mbarrier that has not been initialized"):
        run("no_init")


def by_one_thread(*steps):
    """A ? stands for the barrier, and `ended` for a test of the phase whose state is in %x. Returns what each found."""
    tests = iter(range(1, 8))
    ended = "mbarrier.test_wait.shared.b64 %p, [%barrier], %x; selp.b32 %r{}, 1, 0, %p"
    lines = [ended.format(next(tests)) if step == "ended" else f"mbarrier.{step}" for step in steps]
    registers = torch.zeros(1, 8, dtype=torch.int32)
    run_block(";".join(lines).replace("?", "[%barrier]") + ";", registers, torch.zeros(16, dtype=torch.uint8))
    return registers[0, : steps.count("ended") + 1].tolist()


def test_a_phase_ends_when_its_arrivals_and_its_bytes_have_all_come():
    assert by_one_thread(
        *("inval.shared.b64 ?", "init.shared.b64 ?, 5", "arrive.noComplete.shared.b64 %x, ?, 2", "ended"),
        *("pending_count.b64 %r0, %x", "expect_tx.relaxed.cta.shared.b64 ?, 48", "arrive.shared.b64 _, ?, 3", "ended"),
        *("complete_tx.shared.b64 ?, 32", "ended", "complete_tx.shared.b64 ?, 16", "ended"),
        *("arrive.shared.b64 %x, ?", "ended"),
    ) == [5, 0, 0, 0, 1, 0]


def test_later_phases_do_without_one_that_dropped_out():
    assert by_one_thread(
        *("inval.shared.b64 ?", "init.shared.b64 ?, 2", "arrive_drop.shared.b64 %x, ?", "ended"),
        *("arrive.shared.b64 _, ?", "ended", "arrive.shared.b64 %x, ?", "ended"),
    ) == [0, 0, 1, 1]


def test_an_arrival_too_many_is_a_fault():
    with pytest.raises(KernelFault, match="more often than its phase expects"):
        by_one_thread("arrive.expect_tx.shared.b64 _, ?, 16", "arrive.shared.b64 _, ?")


def test_hints_change_nothing():
    registers = torch.zeros(32, 1, dtype=torch.int32)
    body = """prefetch.tensormap [%map]; prefetch.global.L2 [%tensor]; cp.async.bulk.prefetch.L2.global [%tensor], 16;
        cp.async.bulk.prefetch.tensor.1d.L2.global [%map, {0}]; applypriority.global.L2::evict_normal [%tensor], 128;
        createpolicy.range.global.L2::evict_last.b64 %x, [%tensor], 64, 128; createpolicy.cvt.L2.b64 %x, %x;
        fence.proxy.tensormap::generic.acquire.gpu [%map], 128; griddepcontrol.wait;
        ld.global.L2::cache_hint.b32 %r0, [%tensor], %x;"""
    run_block(body, registers, torch.zeros(16, dtype=torch.uint8), tensor=torch.full((32,), 7, dtype=torch.int32))
    assert registers.unique().tolist() == [7]


def count_visits(blocks_in_a_cluster, waits):
    ptx = cuda_kernel(SOURCE.with_name("canceling.cu"), "canceling").compile("sm120").ptx
    tiles = torch.zeros(2, 3, 6, 2, dtype=torch.int32)
    execute(ptx, "canceling", (6, 3, 2), (1, 1, 1), (tiles, np.int32(waits)), cluster=(blocks_in_a_cluster, 1, 1))
    return tiles.unbind(-1)


@pytest.mark.parametrize("blocks_in_a_cluster", [1, 2])
def test_each_tile_is_either_launched_or_taken_over(blocks_in_a_cluster):
    visits, taken_over = count_visits(blocks_in_a_cluster, waits=1)
    assert visits.unique().tolist() == [1]
    assert 0 < taken_over.sum() < visits.numel() - blocks_in_a_cluster


def test_the_answer_to_a_cancel_must_be_waited_for():
    with pytest.raises(KernelFault, match=r"canceling.cu:\d+: canceling reads shared memory"):
        count_visits(1, waits=0)
