"""The attention operation: its cache and inputs, its limits against a zoo, and its cases."""

import json
import math
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from quantbench.checkpoints.model import inline_source, open_model
from quantbench.cli.profile import _find
from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels.registry import load_kernels
from quantbench.operations import OPERATIONS
from quantbench.operations.attention.cache import CACHE_FORMATS
from quantbench.operations.attention.contents import Contents
from quantbench.operations.attention.operands import AttentionOperands
from quantbench.operations.attention.requests import Requests
from quantbench.operations.attention.sites import Geometry
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.results.saved_run import read_run
from quantbench.runner.cases.case import CaseAddress
from quantbench.runner.cases.matrix import Selection, list_cases
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.timing.timers import Timing
from support import attention_zoo as zoo
from support.checking import as_kernel, check_and_time
from support.samples import TINY_HYBRID, TINY_LLAMA, relative_error

CPU = torch.device("cpu")
BF16 = Arithmetic(torch.bfloat16)
ONCE = Timing(hot=True, max_seconds=0, min_samples=1)
FULL = Geometry(4, 2, 64, 0.11)
SLIDING = replace(FULL, window=100)


@cache
def operands_of(format_name, geometry=FULL, context=300, batch=2):
    return AttentionOperands(Contents(geometry, Requests(context, batch, geometry.window)), format_name)


@cache
def trials_of(operands, arithmetic):
    batch = operands.contents.requests.batch
    return [trial for trials in draw_trials(operands, arithmetic, [batch], [13]).values() for trial in trials]


def check(prepare, operands, arithmetic=BF16):
    """On the suite's trials, in its order."""
    call = prepare(operands.cast(arithmetic.dtype).copy(CPU, 0))
    for trial in trials_of(operands.cast(arithmetic.dtype), arithmetic):
        check_output(trial, call(*trial.inputs))


BROKEN = [
    *((name, "fp8", FULL) for name in (*zoo.BROKEN, *zoo.BROKEN_WITH_SCALES)),
    *((name, "dense", SLIDING) for name in (*zoo.BROKEN, *zoo.BROKEN_WITH_A_WINDOW)),
    *((name, "nvfp4", FULL) for name in (*zoo.BROKEN_WITH_SCALES, *zoo.BROKEN_IN_NVFP4)),
]
EVERY_BROKEN = zoo.BROKEN | zoo.BROKEN_WITH_A_WINDOW | zoo.BROKEN_WITH_SCALES | zoo.BROKEN_IN_NVFP4


@pytest.mark.parametrize(("name", "format_name", "geometry"), BROKEN)
def test_a_broken_kernel_fails_under_every_declaration(name, format_name, geometry):
    for batch, accumulate in ((1, "float32"), (2, "split"), (2, "float16")):
        if batch == 1 and name == "takes the first length for all":
            batch = 2
        with pytest.raises(KernelFault, match="wrong result"):
            check(
                EVERY_BROKEN[name],
                operands_of(format_name, geometry, batch=batch),
                replace(BF16, accumulate=accumulate),
            )


@pytest.mark.parametrize("name", [name for name in zoo.BROKEN if name.startswith(("drops", "reads"))])
def test_one_token_shows_at_the_default_context(name):
    with pytest.raises(KernelFault, match="wrong result"):
        check(zoo.BROKEN[name], operands_of("fp8", Geometry(2, 1, 64, 0.125), 4096, 1))


def test_copies_cannot_share_a_cache():
    with pytest.raises(KernelFault, match="the right answer for another copy"):
        check_and_time(as_kernel(zoo.one_cache_for_all_copies(), torch.bfloat16), operands_of("nvfp4"), 2, timing=ONCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("format_name", "geometry", "batch"),
    [("dense", FULL, 2), ("fp8", SLIDING, 2), ("nvfp4", Geometry(1, 1, 32, 0.3), 1)],
)
def test_right_kernels_pass(format_name, geometry, batch, dtype):
    for prepare in zoo.RIGHT.values():
        check(partial(prepare, dtype=dtype), operands_of(format_name, geometry, batch=batch), Arithmetic(dtype))


def test_scores_in_bfloat16_must_be_declared():
    prepare = partial(zoo.rounds_scores, dtype=torch.bfloat16)
    check(prepare, operands_of("dense"), replace(BF16, accumulate="split"))
    with pytest.raises(KernelFault, match="keep them in float32"):
        check_and_time(as_kernel(prepare, torch.bfloat16), operands_of("dense"), 2, timing=ONCE)


@pytest.mark.parametrize("format_name", CACHE_FORMATS)
def test_the_reference_is_torchs_attention_on_the_decoded_cache_of_every_copy(format_name):
    operands = operands_of(format_name, SLIDING)
    for number in (0, 3):
        paged = operands.copy(CPU, number)
        keys, values = (stored.double() for stored in paged.dequantize())
        for trial in trials_of(operands, BF16):
            for q, table, length, expected in zip(*trial.inputs, operands.shifted(trial.expected, number), strict=True):
                k, v = (
                    stored[table.long()].transpose(0, 1).flatten(1, 2)[:, :length][:, -100:]
                    for stored in (keys, values)
                )
                found = torch.nn.functional.scaled_dot_product_attention(
                    q.double()[:, None], k, v, scale=0.11, enable_gqa=True
                )
                torch.testing.assert_close(found[:, 0], expected, rtol=0, atol=2e-5)


def test_the_cache_keeps_the_contract():
    dense, fp8, nvfp4 = (operands_of(name, SLIDING).cast(torch.float16).copy(CPU, 0) for name in CACHE_FORMATS)
    assert [cache.keys.dtype for cache in (dense, fp8, nvfp4)] == [torch.float16, torch.float8_e4m3fn, torch.uint8]
    assert (fp8.values.shape[1:], nvfp4.values.shape[1:]) == ((2, 16, 64), (2, 16, 32))
    assert (nvfp4.key_block_scales.dtype, nvfp4.value_block_scales.shape[1:]) == (torch.float8_e4m3fn, (2, 16, 4))
    assert {(cache.key_scale.dtype, cache.value_scale.shape) for cache in (dense, fp8, nvfp4)} == {(torch.float32, ())}
    assert (float(dense.key_scale), dense.window, dense.softmax_scale) == (1, 100, 0.11)

    # Decoded by hand: the low nibble is the even channel.
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([nvfp4.keys & 15, nvfp4.keys >> 4], -1).flatten(-2).long()
    scales = nvfp4.key_block_scales.float().repeat_interleave(16, -1) * nvfp4.key_scale
    by_hand = {
        "nvfp4": magnitudes[codes & 7] * (1 - 2 * (codes >> 3)) * scales,
        "fp8": fp8.keys.float() * fp8.key_scale,
    }
    for paged in (fp8, nvfp4):
        torch.testing.assert_close(paged.dequantize()[0], by_hand[paged.format])
        is_used = dense.values.amax(-1) < 100
        distance = relative_error(by_hand[paged.format][is_used], dense.keys[is_used])
        assert operands_of(paged.format, SLIDING).format_error == pytest.approx(distance, rel=0.15)


def test_timed_requests_are_ragged_shuffled_poisoned_and_counted():
    operands = operands_of("fp8", context=512, batch=6)
    q, table, lengths = operands.draw(Draw(6, "outliers"), BF16)
    assert (q.shape, table.dtype, lengths.dtype) == ((6, 4, 64), torch.int32, torch.int32)
    assert len(set(lengths.tolist())) > 3
    assert all(480 <= length <= 512 and length % 16 for length in lengths.tolist())
    used = table[torch.arange(32) * 16 < lengths[:, None]]
    assert len(used.unique()) == len(used)
    assert (used.diff().abs() == 1).float().mean() < 0.1
    last_page = operands.copy(CPU, 0).values[table[0, lengths[0] // 16]].float()
    assert (last_page[:, lengths[0] % 16 :] == 448).all()
    tokens = int(lengths.sum())
    assert operands.bytes_and_flop(6, torch.bfloat16) == (tokens * 2 * 2 * 64 + 2 * q.nbytes, 4 * tokens * 4 * 64)


@pytest.mark.parametrize("context", [1, 2, 16, 17])
def test_the_shortest_contexts_work(context):
    check(zoo.attention, operands_of("fp8", context=context))


def test_a_quantized_q_is_refused():
    with pytest.raises(Unsupported, match="quantized q"):
        operands_of("fp8").draw(Draw(2, "plain"), Arithmetic(torch.bfloat16, "e4m3/token"))


def cases_of(model, **choices):
    model = open_model(model if isinstance(model, str) else inline_source(**model))
    kernels = [kernel for kernel in load_kernels() if kernel.name == "native_attention"]
    return list_cases(Selection([model], kernels, ["cpu"], **{"batches": [1], "operations": ["attention"], **choices}))


def test_a_context_is_in_the_id_the_address_and_the_profile():
    cases = cases_of("llama-3.1-8b", formats=["fp8:block"], batches=[1, 8], options={"context": [100, 200]})
    assert [case.id for case in cases[1:3]] == [
        "cpu-llama-3.1-8b-tp2-attn_full-ctx100-M8-fp8-native_attention",
        "cpu-llama-3.1-8b-tp2-attn_full-ctx200-M1-fp8-native_attention",
    ]
    arrived = CaseAddress(**json.loads(json.dumps(vars(cases[1].address)))).resolve(cases[1].kernel)
    assert arrived.operation.load(arrived.problem).contents.requests == Requests(100, 8, None)
    assert _find(cases[1].id, [], [], [])[0].id == cases[1].id
    assert "-ctx4096-" in cases_of("llama-3.1-8b")[0].id


@pytest.mark.parametrize(("world", "heads", "kv_heads"), [(1, 32, 8), (2, 16, 4), (8, 4, 1), (16, 2, 1)])
def test_kv_heads_are_replicated_past_their_number(world, heads, kv_heads):
    problem = cases_of("llama-3.1-8b", worlds=[world])[0].problem
    assert problem.operation.dimensions(problem) == {"heads": heads, "kv": kv_heads, "dim": 128, "tokens": 4096}


def test_sites_follow_each_layers_window_and_heads():
    def sites(**fields):
        model = open_model(inline_source(**TINY_LLAMA | fields))
        return {site.name: (site.geometry, site.layers) for site in OPERATIONS["attention"].sites(model)}

    assert sites(model_type="gemma2", sliding_window=50, query_pre_attn_scalar=16) == {
        "attn_full": (Geometry(4, 2, 64, 0.25), [1]),
        "attn_sliding": (Geometry(4, 2, 64, 0.25, 50), [0, 2]),
    }
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    assert sites(model_type="gemma4", layer_types=kinds, sliding_window=50, global_head_dim=128) == {
        "attn_full": (Geometry(4, 2, 128, 1.0), [2]),
        "attn_sliding": (Geometry(4, 2, 64, 1.0, 50), [0, 1]),
    }
    with pytest.raises(InputError, match="attention_multiplier is nan"):
        sites(attention_multiplier=math.nan)


def test_mla_and_gdn_are_said_to_be_not_covered():
    assert "has MLA, which --op=attention does not cover" in cases_of("deepseek-v3")[0].problem.refusal()
    with pytest.raises(InputError, match="has MLA"):
        cases_of("deepseek-v3", formats=["fp8"])
    problem = cases_of(TINY_HYBRID)[0].problem
    assert problem.operation.layers_by_site(problem.model) == {"attn_full": 1, "GDN (not covered)": 3}
    with pytest.raises(InputError, match="--op=attention has no layer in custom"):
        cases_of("layers:64x64", shapes=["64x64"])


def test_a_cache_must_fit_only_where_it_is_made(monkeypatch):
    monkeypatch.setattr("quantbench.operations.memory.host_bytes", lambda: 8 * 10**9)
    monkeypatch.setattr("quantbench.operations.memory.gpu_bytes", lambda device: 80 * 10**9)
    cases = cases_of("llama-3.1-8b", formats=["fp8"], batches=[64, 256], options={"context": [131072]})
    large, huge = (case.operation.load(case.problem) for case in cases)
    large.require_room(torch.device("cuda"))
    for operands, device, place in ((large, CPU, "host"), (huge, torch.device("cuda"), "GPU")):
        with pytest.raises(Unsupported, match=f"GB of {place} memory.*use a smaller --batch or --context"):
            operands.require_room(device)


@pytest.mark.parametrize("window", [None, 100])
def test_every_checked_length_is_met_beside_a_single_request(window):
    operands = operands_of("fp8", replace(FULL, window=window), batch=1)
    trials = draw_trials(operands, BF16, [1], [17])
    assert set(trials[17][0].inputs[2].tolist()) == set(operands.contents.requests.lengths) >= {256, 257}


def test_through_the_suite_and_the_gate(suite, tmp_path):
    options = "--op=linear,attention", "--format=int4", "--batch=2", "--hot", "--in-process"
    options += "-k", "torch_attention or torch_int4 or lm_head"
    first = suite(*options, "--context=40,50", "--benchmark-save=first")
    assert first.code == 0, first.output
    assert "A whole decode step of tiny" in first.output
    (saved,) = (tmp_path / "baselines").rglob("*first.json")
    stored = [record for record in read_run(saved).records if record.conditions.op == "attention"]
    assert [record.conditions.op_options for record in stored] == [{"context": 40}, {"context": 50}]
    assert "context 40 there and 50 here" in stored[0].conditions.differences(stored[1].conditions)
    assert all(0.001 < record.result.format_error < 0.003 for record in stored)
    second = suite(
        "--op=attention",
        "--batch=2",
        "--hot",
        "--in-process",
        "-k",
        "dense-torch",
        "--context=50",
        "--benchmark-compare",
    )
    assert "1 compared" in second.output, second.output


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--context=64"], "add --op=attention"), (["--op=attention", "--context=0"], "whole numbers from 1 to 1048576")],
)
def test_a_bad_context_is_refused(suite, options, message):
    assert message in suite(*options).error_line()
