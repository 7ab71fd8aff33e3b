"""An offset in 32 bits fails wherever a server can pass 2^31 elements."""

from dataclasses import replace

import pytest
import torch

from quantbench.checkpoints.model import bare_source
from quantbench.errors import KernelFault
from quantbench.operations.moe.small import small_model
from quantbench.operations.probe import Subject
from quantbench.operations.trial import Arithmetic
from quantbench.runner.cases.case import Case
from quantbench.runner.probing import Probing
from support import attention_zoo, moe_zoo
from support.checking import as_kernel, built_in, problem_for, run_probes
from support.probed import BF16, FP32, attention, linear, moe, product
from support.samples import FAKE_SMALL_CACHE_CPU


def in_int32(index, stride):
    return int(torch.tensor(index * stride).int()) // stride


def test_a_page_offset_in_int32_fails():
    def prepare(cache, page_of):
        def attend(q, table, lengths):
            pages, table = table.unique(return_inverse=True)
            pages = [page_of(page, cache.keys.stride(0)) for page in pages.tolist()]
            used = replace(cache, keys=cache.keys[pages], values=cache.values[pages])
            return attention_zoo.attention(used)(q, table, lengths)

        return attend

    assert (
        run_probes(as_kernel(lambda cache: prepare(cache, lambda page, _: page), BF16), attention("dense"), ["far"])
        == []
    )
    with pytest.raises(KernelFault, match=r"past 2\^31 elements of the pool"):
        run_probes(as_kernel(lambda cache: prepare(cache, in_int32), BF16), attention("dense"), ["far"])


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["int4", "fp8"])
def test_an_experts_offset_in_int32_fails(request_):
    def prepare(layer):
        stride = sum(part.weight.codes.numel() for part in layer.experts[0].gate_up.parts)

        def call(x, ids, weights):
            hit = tuple(layer.experts[in_int32(number, stride)] for number in ids[0].tolist())
            return moe_zoo.plain_loop(replace(layer, experts=hit))(x, torch.arange(len(hit))[None], weights)

        return call

    with pytest.raises(KernelFault, match="the last of 256 experts"):
        run_probes(as_kernel(prepare, FP32), moe(request_), ["far"])


def test_the_last_tile_of_a_full_grid_of_pairs_lies_past_2_to_the_31():
    problem = problem_for("moe", small_model(9, 8, 7168, 128), "int4")
    (probe,) = (probe for probe in problem.operation.probes(problem) if probe.name.startswith("pairs"))
    subject = Subject(problem.operation.load(problem), Arithmetic(BF16))
    assert list(probe.feeds(subject)) == []
    (feed,) = probe.feeds(replace(subject, device="gpu"))
    x, ids, _ = feed.trials[0].inputs
    assert len(x) < 2**16
    assert (ids.numel() - 2**15) * x.shape[1] > 2**31
    assert (ids.flatten().bincount() % 256).tolist() == [1] * 8


def test_a_simulated_gpu_gets_a_size_at_which_an_offset_in_bytes_strays():
    problem = linear("int8", "128x65536")
    (probe,) = (probe for probe in problem.operation.probes(problem) if probe.kind == "far")
    feeds = probe.feeds(Subject(problem.operation.load(problem), Arithmetic(BF16), device="simulated"))
    last_elements = torch.tensor([len(feed.trials[0].inputs[0]) * 65536 - 1 for feed in feeds])
    assert (last_elements.int() < 0).tolist() == [True, False]
    assert ((2 * last_elements).int() < 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("op", "model", "verdicts"),
    [
        ("linear", bare_source("16384x16384"), {}),
        ("linear", bare_source("32768x16400"), {"an output": "warns", "an x": "warns"}),
        ("linear", bare_source("32896x128"), {"an x": "fails"}),
        ("moe", small_model(128, 8, 2048, 768), {}),  # Qwen3-30B-A3B
        ("moe", small_model(128, 8, 4096, 1536), {"pairs": "warns"}),  # Qwen3-235B-A22B
        ("moe", small_model(256, 8, 7168, 2048), {"pairs": "fails"}),  # DeepSeek-V3
        ("moe", small_model(8, 2, 4096, 14336), {"pairs": "fails"}),  # Mixtral-8x7B, by its gate and up
    ],
    ids=range(7),
)
def test_an_offset_counts_by_the_tokens_that_reach_it(op, model, verdicts):
    problem = problem_for(op, model, "int4")
    far = [probe for probe in problem.operation.probes(problem) if probe.kind == "far" and not probe.fills_memory]
    assert {probe.name.partition(" of ")[0]: "warns" if probe.only_warns else "fails" for probe in far} == verdicts


def test_a_kernel_that_cannot_launch_so_many_pairs_has_that_hazard_and_does_not_fail():
    def fake_worker(request):
        if "65,535 rows" in request.name or request.name.startswith("pairs"):
            raise KernelFault("no GPU takes that grid")
        return []

    problem = problem_for("moe", small_model(256, 8, 7168, 2048), "int4")
    caveats = Probing().run(
        Case("cpu", problem, as_kernel(moe_zoo.plain_loop, BF16), 1), FAKE_SMALL_CACHE_CPU, fake_worker
    )
    ((hazard,), (gap,)) = caveats.hazards, caveats.gaps
    assert "crashes on a batch of over 65,535 rows" in hazard
    assert "was not checked on pairs" in gap


@pytest.mark.slow
def test_an_offset_into_x_in_int32_fails():
    def kernel(row_of):
        def prepare(layer):
            call = product(layer)

            def last_rows_alone(x):
                y, rows = x.new_zeros(len(x), layer.out_features), range(len(x))[-16:]
                y[rows] = call(x[[row_of(row, x.stride(0)) for row in rows]])
                return y

            return last_rows_alone

        return as_kernel(prepare, BF16)

    assert run_probes(kernel(lambda row, _: row), linear("int8", "32896x16"), ["far"]) == []
    with pytest.raises(KernelFault, match=r"wrong result on an x of 65288 x 32896, which has over 2"):
        run_probes(kernel(in_int32), linear("int8", "32896x16"), ["far"])


def test_a_kernel_that_would_expand_the_whole_pool_is_not_given_it(monkeypatch):
    monkeypatch.setattr("quantbench.runner.checks.feeding.host_bytes", lambda: 6e9)
    (gap,) = run_probes(as_kernel(attention_zoo.attention, BF16), attention("dense"), ["far"])
    assert gap.endswith("GB, and there is room for 4.00")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("native_int4", linear("int4:g32", "128x65536")),
        ("native_moe_int4", moe("int4")),
        ("native_attention", attention("fp8")),
    ],
    ids=["output", "experts", "pool"],
)
def test_our_cpu_kernels_reach_past_2_to_the_31(name, problem, monkeypatch):
    monkeypatch.setattr("quantbench.runner.checks.feeding._MOST_SECONDS", 600)
    assert run_probes(built_in(name), problem, ["far"]) == []
