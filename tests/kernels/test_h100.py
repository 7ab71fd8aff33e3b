"""What ships from an H100: its baseline, the machine code that was timed, and the tiling rule against its sweep."""

import csv
import runpy
from collections import defaultdict
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantbench.checkpoints.model import open_model
from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.tiling import Card, choose_tiling
from quantbench.kernels.registry import load_kernels
from quantbench.plugin.listing import list_selected
from quantbench.results.gate.baseline import Baseline, accepted_runs
from quantbench.results.saved_run import read_run
from quantbench.runner.cases.matrix import Selection, list_cases
from quantbench.runner.devices import Device
from quantbench.runner.recording import conditions_of
from quantbench.runner.timing.timers import Timing
from support.absent_gpu import CARDS, H100
from support.samples import ROOT

DESCRIBED_H100 = Device("sm90", "NVIDIA H100 80GB HBM3", "sm90", 50 * 2**20, "cuda:0")
CALLS_OF_A_STEP = {(3072, 5120): 64, (5120, 7168): 16, (5120, 8192): 48, (5120, 17408): 64, (8704, 5120): 64}
INT4_TILE = TileFormat("int4", 128).tile_bytes


@cache
def sweep():
    """(K, N, M, overlaps) -> tiling -> microseconds"""
    times = defaultdict(dict)
    for *numbers, microseconds in list(csv.reader((ROOT / "fixtures/runs/h100-sweep.csv").read_text().split()))[1:]:
        times[tuple(map(int, numbers[:4]))][tuple(map(int, numbers[4:]))] = float(microseconds)
    return times


@cache
def baseline():
    """The first two runs, from where the gate looks on that card."""
    return Baseline(map(read_run, accepted_runs(ROOT / "baselines", [DESCRIBED_H100.key])[:2]))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("m", [1, 8, 16, 64])
def test_the_rule_is_within_five_percent_of_the_best_step(m, overlaps):
    chosen = best = 0
    for (k, n), calls in CALLS_OF_A_STEP.items():
        times = sweep()[k, n, m, overlaps]
        chosen += calls * times[choose_tiling(H100, INT4_TILE, n, k, m)]  # a KeyError if it was never timed
        best += calls * min(times.values())
    assert chosen <= 1.05 * best


@given(
    st.builds(Card, st.integers(4, 200), st.sampled_from([99 * 1024, 163 * 1024, 227 * 1024]), st.booleans()),
    st.sampled_from([1088, 1152, 1280]),
    st.integers(1, 4000),
    st.integers(1, 200),
    st.integers(1, 64),
    st.integers(0, 40),
)
def test_every_choice_can_be_launched(card, tile_bytes, row_tiles, k_tiles, tokens, unit):
    tiling = choose_tiling(card, tile_bytes, 16 * row_tiles, 128 * k_tiles, tokens, 16 * unit)
    assert tiling.shared_bytes(tile_bytes, tokens) <= card.shared_bytes
    assert 32 <= tiling.threads <= 512
    assert 1 <= tiling.splits <= min(k_tiles, 8 if card.has_clusters else 1)
    assert 16 * unit % tiling.rows == 0


@given(
    st.sampled_from(["sm70", "sm89", "sm120"]),
    st.sampled_from([("int4", 32), ("mxfp4", 32), ("nvfp4", 16), ("fp8", 0), ("fp8", 128)]),
    st.integers(1, 4000),
    st.integers(1, 200),
    st.integers(1, 64),
    st.integers(0, 40),
)
def test_every_choice_for_the_other_products_can_be_launched(target, sizes, row_tiles, k_tiles, tokens, unit):
    card, tiles = CARDS[target], TileFormat(*sizes, "float16" if target == "sm70" else "codes")
    tiling = choose_tiling(card, tiles.tile_bytes, 16 * row_tiles, 128 * k_tiles, tokens, 16 * unit, tiles.token_bytes)
    assert tiling.shared_bytes(tiles.tile_bytes, tokens, tiles.token_bytes) <= card.shared_bytes
    assert 1 <= tiling.splits <= min(k_tiles, 8 if card.has_clusters else 1)
    assert 16 * unit % tiling.rows == 0
    assert (tiling.stages == 2) == card.is_volta


def test_every_case_of_the_baseline_exists_and_would_be_compared():
    kernels = load_kernels()
    selection = Selection([open_model("qwen3.5-27b")], kernels, ["sm90"], named_kernels={k.name for k in kernels})
    cases = {case.name: case for case in list_cases(selection)}
    assert len(baseline().entries) > 100
    for name, entries in baseline().entries.items():
        stored, case = entries[0].record, cases[name]
        assert stored.conditions.differences(conditions_of(case, DESCRIBED_H100, Timing())) == ""
        assert (stored.result.backend, stored.result.paro_role) == (case.kernel.backend.name, case.kernel.paro_role)


def test_the_baselines_cuda_cases_keep_the_tiling_that_was_timed():
    """That run took the fastest of the sweep."""
    records = [
        entries[0].record for entries in baseline().entries.values() if entries[0].run.source == "0002_cuda.json"
    ]
    assert records
    for record in records:
        k, n, m = *record.conditions.dimensions.values(), record.result.M
        times = sweep()[k, n, m, record.result.backend == "cuda_overlapped"]
        tile = TileFormat("nvfp4", 16).tile_bytes if record.result.format == "nvfp4" else INT4_TILE
        assert choose_tiling(H100, tile, n, k, m) == min(times, key=times.get), record.name


def test_the_machine_code_is_that_which_was_timed():
    _, launches, changed = runpy.run_path(str(ROOT / "experiments" / "timed_code.py"))["compare"]()
    assert launches
    assert changed == []


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ("cuda_int4", {"cuda_int4"}),
        ("cuda_int4_overlapped", {"cuda_int4_overlapped"}),
        ("overlapped", {"cuda_int4_overlapped"}),
    ],
)
def test_overlapped_forms_run_only_by_name(keywords, expected):
    arguments = ["-m", "sm90", "--format=int4", "--shape=mlp_down", "-k", keywords]
    assert {case.kernel.name for case in list_selected(arguments, load_kernels()).cases} == expected
