"""Large M: every row is checked against a reference of a few, and each case is set against the roofline."""

from dataclasses import replace

import pytest
import torch

from quantbench.checkpoints.model import bare_source, open_model
from quantbench.errors import KernelFault
from quantbench.operations import OPERATIONS
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.operation import Problem
from quantbench.operations.trial import Arithmetic
from quantbench.runner.case_loader import CaseLoader
from quantbench.runner.cases.case import Case
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.timing import compute
from quantbench.runner.timing.compute import ComputeCeilings, compute_types
from support.checking import BRIEF, as_kernel, check_and_time
from support.samples import FAKE_SMALL_CACHE_CPU, make_layer, read_records

LAYER = make_layer("int4", 64, 24, 8)
FLOAT32 = Arithmetic(torch.float32)


def product_with(change, dtype=torch.float32):
    def prepare(layer):
        weight = layer.dequantize()

        def call(x):
            y = x.float() @ weight.T
            change(y)
            return y.to(dtype)

        return call

    return as_kernel(prepare, dtype)


@pytest.mark.parametrize("activations", [None, "int8/token", "e4m3/tensor", "nvfp4"])
@pytest.mark.parametrize("rows", [257, 700])
def test_the_few_answers_are_those_of_the_whole_input(activations, rows):
    trials = draw_trials(LinearOperands(LAYER), Arithmetic(torch.float32, activations), [rows])[rows]
    for trial, distinct in zip(trials, (256, 256, 8, 8), strict=True):
        assert (len(trial.expected), len(trial.inputs[0])) == (distinct, rows)
        torch.testing.assert_close(trial.expected[trial.expected_rows], LAYER.reference(*trial.inputs, activations))


def test_a_right_kernel_passes_at_the_largest_m():
    assert check_and_time(product_with(lambda y: None, torch.bfloat16), LAYER, 16384)[0] < 0.003


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (lambda y: y[3001:3002].zero_(), "rows 3001 "),
        (lambda y: y[-1:, -1:].fill_(torch.nan), "rows 4095 "),
        (lambda y: y[2048:2176].mul_(1.012), "cover rows 2048-2175 "),  # the mean over all rows would hide it
        (lambda y: y[-1].copy_(y[-2]), "rows 4095 "),
        *((lambda y, by=by: y[2048:2064].copy_(y[2048 - by :][:16]), "2048-2175") for by in (256, 1024, 2048)),
    ],
)
def test_a_kernel_that_is_wrong_in_one_tile_of_rows_fails_there(change, where):
    with pytest.raises(KernelFault, match=where):
        check_and_time(product_with(change, torch.bfloat16), LAYER, 4096)


def test_an_output_that_goes_wrong_only_while_timed_fails():
    calls = []

    def spoil_a_late_call(y):
        calls.append(None)
        y[1500] *= 2 if len(calls) == 20 else 1

    with pytest.raises(KernelFault, match="while being timed"):
        check_and_time(product_with(spoil_a_late_call), LAYER, 2000, timing=replace(BRIEF, hot=True, min_samples=30))


def test_too_few_rows_are_named_as_the_wrong_shape():
    trial = draw_trials(LinearOperands(LAYER), FLOAT32, [300])[300][0]
    with pytest.raises(KernelFault, match=r"\[256, 32\], not torch.float32 \[300, 32\]"):
        check_output(trial, trial.expected.float())


def test_a_round_m_is_also_checked_with_a_ragged_edge():
    model, loader = open_model(bare_source("64x32")), CaseLoader(BRIEF, [512], 1)
    kernel = product_with(lambda y: len(y) > 256 and y[len(y) // 128 * 128 :].zero_())
    case = Case("cpu", Problem(OPERATIONS["linear"], model, 1, model.sites[0], "int4"), kernel, 512)
    with loader.prepared(case, kernel.prepare, FAKE_SMALL_CACHE_CPU) as prepared:
        prepared.check_before_timing()
        with pytest.raises(KernelFault, match="at M=509"):
            loader.check_ragged(case, prepared)


@pytest.mark.parametrize(
    ("activations", "types"),
    [
        (None, "bfloat16 float32"),
        ("int8/32:fp16", "int8 bfloat16 float32"),
        ("uint7/tensor", "int8 bfloat16 float32"),
        ("bf16:e4m3/token", "fp8 bfloat16 float32"),
        ("nvfp4", "fp4 fp8 bfloat16 float32"),
    ],
)
def test_a_kernel_is_set_against_its_own_type_or_a_wider_one(activations, types):
    assert compute_types(Arithmetic(torch.bfloat16, activations)) == types.split()


def test_a_ceiling_is_the_fastest_type_and_is_measured_again_only_once(monkeypatch):
    rates = {"fp8": iter([0.0]), "bfloat16": iter([1.0]), "float32": iter([2.0, 3.0])}
    monkeypatch.setattr(ComputeCeilings, "_measure", lambda self, name: next(rates[name]))
    ceilings, arithmetic = ComputeCeilings(FAKE_SMALL_CACHE_CPU), Arithmetic(torch.bfloat16, "e4m3/token")
    found = [ceilings.best_for(arithmetic, achieved) for achieved in (1.5, 2.5, 9.0)]
    assert found == [("float32", 2.0), ("float32", 3.0), ("float32", 3.0)]


@pytest.mark.parametrize("probe", [compute._int_mm, compute._fp8, compute._fp4])
def test_torchs_shape_rules_accept_the_gpus_probes(probe):
    assert probe(torch.empty(256, 256, device="meta"))().shape == (256, 256)


def test_a_run_names_prefill_and_stores_the_roofline(suite, tmp_path):
    saved = tmp_path / "run.json"
    outcome = suite("--batch=1,1000", "--shape=mlp_down", "-k", "native_int4", f"--benchmark-json={saved}")
    assert outcome.code == 0, outcome.output
    decode, prefill = outcome.output.split("tiny linear prefill (synthetic weights)")
    assert ("GB/s" in decode, "TFLOP/s" in decode, "roofline" in prefill) == (True, False, True)
    records = [(record["extra_info"], record["stats"]["median"]) for record in read_records(saved)]
    assert [(info["phase"], info["op"], info["accumulate"]) for info, _ in records] == [
        (phase, "linear", "float32") for phase in ("decode", "prefill")
    ]
    for info, seconds in records:
        flop = 2 * info["M"] * 256 * 256
        floor = max(flop / info["ceiling_tflops"] / 1e12, info["gbps"] * seconds / info["ceiling_gbps"])
        assert (info["tflops"], info["roofline_share"]) == pytest.approx((flop / seconds / 1e12, floor / seconds))
    assert "from 1 to 16384" in suite("--batch=16385").error_line()
