"""How much a run prints, and what it ends with. The times of the saved runs here are made up."""

import re

import pytest

from quantbench.plugin.sections import count_lines, fitted
from quantbench.report.case_table import case_sheets
from quantbench.report.conclusion import best_kernels, conclusion_sheets, headlines
from quantbench.report.page import render_page
from quantbench.report.sheet import Sheet
from quantbench.results.gate.timeline import Timeline
from quantbench.results.saved_run import read_run
from support.choice_samples import fake_run
from support.samples import TINY_LLAMA, write_json
from support.serving_support import parsed, printed

HIDDEN = TINY_LLAMA["hidden_size"]
KERNELS = """
import torch, quantbench
declared = quantbench.kernel(formats=["dense"], targets=["cpu"], dtype=torch.float32)

@declared
def mine(layer):
    weight = layer.dequantize()
    return lambda x: x @ weight.T

@declared
def halved(layer):
    weight = layer.dequantize()
    return lambda x: x @ weight.T / 2
"""


def test_a_long_run_prints_one_screen_and_ends_with_the_failures_and_the_best_kernels(suite, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    options = "--format=dense", "--hot", "--benchmark-max-time=0.001", f"--kernel-file={tmp_path / 'mine.py'}"
    options += "--shape=attn_out", f"--batch={','.join(map(str, range(1, 15)))}", "-k", "not native"
    outcome = suite(*options, "-o", "verbosity_quantbench=0", f"--benchmark-json={tmp_path / 'run.json'}")
    ending = outcome.output.partition("= quantbench =")[2].splitlines()[1:]
    assert outcome.code == 1, outcome.output
    assert (len(outcome.output.splitlines()) < 100, len(ending) <= 50) == (True, True), outcome.output
    assert ending[0] == "FAILED: 14 of 56 cases."
    assert ending[1].startswith("  halved, in 14 cases: wrong result")
    assert len(re.findall(r"^_+ test_linear", outcome.output, re.MULTILINE)) == 1
    assert any(re.match(r"dense +mine ", line) for line in ending)
    assert "quantbench report" in " ".join(ending)
    assert "14 failed, 42 passed" in ending[-1]
    assert "GB/s" not in outcome.output
    assert "timer=" not in outcome.output


def test_the_best_kernel_is_the_fastest_at_some_batch_size_that_runs_every_layer(tmp_path):
    config, records = write_json(tmp_path / "tiny.json", TINY_LLAMA), []
    for batch, times in {1: (2, 3, 4, 1), 8: (9, 5, 6, 1)}.items():
        names = ("small", "large", "never", "partial")
        kernels = [("int4", name, None, time) for name, time in zip(names, times, strict=True)]
        records += read_run(fake_run(tmp_path / "run.json", config, kernels, batch=batch)).records
    records = [case for case in records if (case.result.kernel, case.result.site) != ("partial", "mlp_down")]
    for record in records:
        record.result.backend = "torch"
    assert {record.result.kernel for record in best_kernels(records)} == {"small", "large"}
    (line,) = headlines(records)
    assert "M=1: int4 with small is fastest, at 24.0 us" in line


def test_a_kernel_that_is_wrong_in_one_layer_is_in_no_step_of_the_run(suite, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS.replace("T / 2", f"T / (1 + (layer.in_features != {HIDDEN}))"))
    options = "--format=dense", "--hot", "--benchmark-max-time=0.001", f"--kernel-file={tmp_path / 'mine.py'}"
    outcome = suite(*options, "--shape=mlp_gate_up,mlp_down", "--batch=1", "--tp=1", "-k", "mine or halved")
    assert "1 failed, 3 passed" in outcome.output
    assert "halved !" in outcome.output
    assert "halved is left out, since it failed in" in outcome.output
    assert set(re.findall(r"^dense +(\w+) ", outcome.output, re.MULTILINE)) == {"mine"}


@pytest.mark.parametrize(
    "failure",
    [
        {"failures": {"test_linear[sm90-tiny-tp1-mlp_down-M1-int4-racy]": "failed"}},
        {"failures": {"test_compiles[sm120-tiny-tp1-mlp_down-M64-fp8-block:16-racy]": "failed"}},
        {"notes": ["ERROR: after sm90-tiny-tp1-mlp_down-M1-int4-racy, as the kernel was freed, it crashed"]},
    ],
)
def test_a_report_ranks_no_kernel_that_failed_in_any_of_its_runs(tmp_path, failure):
    config, kernels = write_json(tmp_path / "tiny.json", TINY_LLAMA), [("int4", "sound", None, 3)]
    fake_run(tmp_path / "runs" / "1.json", config, kernels, **failure)
    fake_run(tmp_path / "runs" / "2.json", config, [*kernels, ("int4", "racy", None, 1)], head=5)
    text = printed("report", tmp_path / "runs")
    steps = text.partition("One decode step")[2].partition("Kernels:")[0]
    assert "racy" not in steps
    assert re.search(r"int4 .* 0\.036 +0\.005 +0\.041", steps)  # 12 calls of 3 us, and the head
    assert "racy is left out" in text
    assert {case["kernel"] for case in parsed("report", tmp_path / "runs")["cases"] if case["kernel_failed"]} == {
        "racy"
    }
    timeline = Timeline(map(read_run, (tmp_path / "runs").glob("*.json")))
    assert "int4 with sound takes 36.0 us" in (page := render_page(timeline, None))
    assert "int4: racy" not in page  # as a chart would name it


def test_overlapped_times_share_no_table_sum_or_sentence_with_plain_ones(tmp_path):
    kernels = [("int4", "w4_overlapped", None, 1), ("dense", "plain", None, 9), ("int4", "w4", None, 3)]
    run = fake_run(tmp_path / "run.json", write_json(tmp_path / "tiny.json", TINY_LLAMA), kernels, head=5)
    records = read_run(run).records
    plain, overlapped = headlines(records)
    assert "M=1: int4 with w4 is fastest, at 36.0 us" in plain
    assert overlapped.endswith("M=1, overlapped: int4 with w4_overlapped takes 12.0 us a step in linear layers.")
    sheets = case_sheets(records) + conclusion_sheets(records)
    for sheet in sheets:
        cells = " ".join(str(cell) for row in sheet.rows for cell in row)
        assert ("(overlaps)" in cells) == (", overlapped" in sheet.title)
        assert not ("(overlaps)" in cells and re.search(r"\b(w4|plain)\b|\dx", cells))
    (whole,) = (sheet for sheet in sheets if sheet.title.startswith("A whole"))
    assert [row[-2] for row in whole.rows] == ["0.113", "0.041"]


def test_tables_are_cut_to_fit_and_say_so():
    sheets = [Sheet("short", ["a"], [[1], [2]]), Sheet("long", ["a"], [[number] for number in range(99)])]
    short, long = fitted(sheets, 20)
    assert (short, count_lines([short, long])) == (sheets[0], 20)
    assert long.notes == [f"and {99 - len(long.rows)} more, which -v prints"]
    assert count_lines(fitted(sheets * 20, 20)) <= 20
