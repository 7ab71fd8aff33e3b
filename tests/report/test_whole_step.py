"""The sum of a whole step, and lm_head as a linear case."""

import re

import pytest
import torch

from quantbench.checkpoints.model import inline_source, open_model
from quantbench.errors import Unsupported
from quantbench.kernels.registry import load_kernels
from quantbench.operations.linear import head
from quantbench.plugin.sections import fitted
from quantbench.report.conclusion import conclusion_sheets
from quantbench.report.page import render_page
from quantbench.report.rendering import as_text
from quantbench.report.step_table import step_sheets
from quantbench.results.gate.timeline import Timeline
from quantbench.results.record import short_name
from quantbench.results.run import Run
from quantbench.results.steps import whole_steps
from quantbench.runner.cases.matrix import Selection, list_cases
from quantbench.runner.devices import Device
from quantbench.runner.recording import CaseMetrics, bare_record, conditions_of, kernel_result
from quantbench.runner.timing.sampling import Measurement
from quantbench.runner.timing.timers import Timing
from support.samples import TINY_HYBRID, TINY_LLAMA, llama_weights, random_weight, write_checkpoint

MOE = TINY_LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ALL = ("linear", "moe", "attention")
# The time of each call is made up: these tests are of the sums.
FAKE_MS = {"attn_qkv": 1, "attn_out": 2, "moe_gate_up": 4, "moe_down": 8, "moe": 16, "attn_full": 32, "lm_head": 64}


def cases_of(model, operations, **choices):
    model = open_model(inline_source(**model) if isinstance(model, dict) else str(model))
    return list_cases(Selection([model], load_kernels(), ["cpu"], operations=operations, **{"batches": [1], **choices}))


def fake_records(cases):
    """Of the kernels of one problem, the last listed is the fastest."""
    records = []
    for place, case in enumerate(cases):
        is_last = all(other.stem != case.stem for other in cases[place + 1 :])
        measurement = Measurement([FAKE_MS.get(case.problem.site.name, 0.5) * (1 if is_last else 3) / 1e3] * 5)
        conditions = conditions_of(case, Device("cpu", "fake", "", 1, "cpu"), Timing())
        records.append(bare_record(case.name, conditions, measurement))
        records[-1].kernel = kernel_result(case, measurement, CaseMetrics(0.0, None, 4, 1, 1, 1, 1.0, "fake"))
    return records


def test_timed_experts_replace_the_estimate_and_attention_and_the_head_are_added():
    records = fake_records(cases_of(MOE, ALL, formats=["int4"]))
    (step,) = whole_steps(records)
    assert (step.weights, step.cache, step.lacking, step.is_estimate) == ("int4", "dense, context 4096", [], False)
    assert step.seconds == pytest.approx((3 * (1 + 2 + 16 + 32) + 64) / 1e3)
    text = as_text(step_sheets(records))
    assert re.search(r"int4 +dense, context 4096 +1 +9.00 +48.0 +96.0 +64.0 +217", text)
    assert ("estimate" in text, "incomplete" in text, "the all-reduce between ranks" in text) == (False, False, True)


def test_experts_with_no_gate_are_part_of_the_step():
    nemotron = MOE | {"model_type": "nemotron_h", "hybrid_override_pattern": "E*E"}
    (step,) = whole_steps(fake_records(cases_of(nemotron, ALL, formats=["int4"])))
    assert (step.lacking, step.is_estimate) == ([], False)
    assert step.seconds == pytest.approx((2 * 16 + 1 + 2 + 32 + 64) / 1e3)


def test_without_the_moe_operation_the_estimate_stays_and_is_marked():
    records = fake_records(cases_of(MOE, ("linear", "attention"), formats=["fp8"]))
    (step,) = whole_steps(records)
    assert (step.is_estimate, step.lacking) == (True, [])
    assert step.parts["experts"].seconds == pytest.approx(3 * 2 * (4 + 8) / 1e3)  # two experts at M=1
    assert re.search(r"~72.0(.|\n)*~ estimated from one expert", as_text(step_sheets(records)))


@pytest.mark.parametrize(
    ("model", "operations", "shapes", "lacking"),
    [
        (MOE, ("linear", "moe"), (), ["attention"]),
        (MOE, ("moe", "attention"), (), ["linear layers", "lm_head"]),
        (MOE, ALL, ("attn_out", "attn_full"), ["moe_gate_up", "moe_down", "attn_qkv", "lm_head"]),
        (TINY_HYBRID, ("linear", "attention"), (), ["GDN (not covered)"]),
    ],
)
def test_what_is_left_out_is_named(model, operations, shapes, lacking):
    (step,) = whole_steps(fake_records(cases_of(model, operations, formats=["fp8"], shapes=shapes)))
    assert step.lacking == lacking


def test_attention_beside_the_experts_alone_still_gets_a_cache():
    (step,) = whole_steps(fake_records(cases_of(MOE, ("moe", "attention"), formats=["int4"])))
    assert (step.weights, step.cache) == ("int4", "dense, context 4096")


def test_contexts_and_splits_of_the_experts_are_never_added_together():
    cases = cases_of(MOE, ALL, formats=["fp8"], options={"context": [100, 200]})
    cases += cases_of(MOE, ["moe"], formats=["fp8"], options={"expert_parallel": [1]})
    steps = whole_steps(fake_records(cases))
    assert [(step.weights, step.cache) for step in steps] == [
        (weights, f"fp8, context {context}") for weights in ("fp8", "fp8, expert parallel") for context in (100, 200)
    ]
    assert len({step.seconds for step in steps}) == 1


def test_prefill_has_a_step_of_its_own_and_the_page_has_the_whole_one():
    records = fake_records(cases_of(MOE, ("linear", "moe"), formats=["int4"], batches=[1, 512]))
    assert not [record for record in records if (record.result.site, record.result.M) == ("lm_head", 512)]
    titles = [sheet.title.partition(" step")[0] for sheet in step_sheets(records)]
    assert titles == ["One decode", "One prefill", "One decode", "One prefill", "A whole decode", "A whole prefill"]
    heads = [record for record in records if record.result.M == 1 and record.result.site in ("lm_head", "moe")]
    assert "A whole decode step" in render_page(Timeline([Run.of(heads)]), None)


def test_a_crowded_conclusion_keeps_the_whole_step():
    records = fake_records(cases_of(MOE, ALL, formats=["int4"]))
    assert "A whole decode step" in as_text(fitted(conclusion_sheets(records, is_brief=True), 14))
    assert not [record.name for record in records if "[" in short_name(record.name)]


def head_problems(model, operations=("linear",), **choices):
    cases = cases_of(model, operations, **choices)
    return list(dict.fromkeys(case.problem for case in cases if case.problem.site.name == "lm_head"))


def test_the_head_has_cases_only_where_it_is_named_or_a_whole_step_is_run():
    assert head_problems("llama-3.1-8b") == []
    problems = head_problems("llama-3.1-8b", ("linear", "attention"), formats=["int4"])
    assert [problem.request for problem in problems] == ["dense"]
    (named,) = head_problems("llama-3.1-8b", shapes=["lm_head"], formats=["int4"], worlds=[8])
    assert (named.request, named.operation.dimensions(named)) == ("int4", {"K": 4096, "N": 128256 // 8})
    (padded,) = head_problems(TINY_LLAMA | {"vocab_size": 1001}, shapes=["lm_head"], formats=["fp8"])
    assert padded.operation.load(padded).layer.dequantize().shape == (512, 256)


@pytest.mark.parametrize("tensor", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_checkpoints_head_is_its_own_or_its_tied_embedding(tmp_path, tensor):
    weight, config = random_weight(192, 256).bfloat16(), TINY_LLAMA | {"tie_word_embeddings": "embed" in tensor}
    model = write_checkpoint(tmp_path / "model", config, llama_weights() | {tensor: weight})
    problems = head_problems(model, shapes=["lm_head"], formats=["dense", "int4"])
    dense, int4 = (problem.operation.load(problem) for problem in problems)
    assert torch.equal(dense.layer.dequantize(), weight[:96].float())
    assert 0.05 < int4.format_error < 0.15
    assert (
        head_problems(write_checkpoint(tmp_path / "headless", config, llama_weights()), ("linear", "attention")) == []
    )


def test_a_head_that_cannot_fit_is_skipped(monkeypatch):
    monkeypatch.setattr(head, "host_bytes", lambda: 2**30)
    (problem,) = head_problems("llama-3.1-8b", ("linear", "attention"))
    with pytest.raises(Unsupported, match="use a larger --tp"):
        problem.operation.load(problem)
