"""How much a run prints, and what it ends with. The times of the saved runs here are made up."""

import re

from choice_samples import fake_run
from quantbench.plugin.sections import count_lines, fitted
from quantbench.records.files import read_run
from quantbench.report.conclusion import best_kernels, headlines
from quantbench.report.sheet import Sheet
from samples import TINY_LLAMA, write_json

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
    options += "--shape=attn_out", f"--batch={','.join(map(str, range(1, 15)))}"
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
    records = [each for each in records if (each.result.kernel, each.result.site) != ("partial", "mlp_down")]
    for record in records:
        record.result.backend = "torch"
    assert {record.result.kernel for record in best_kernels(records)} == {"small", "large"}
    (line,) = headlines(records)
    assert "M=1: int4 with small is fastest, at 24.0 us" in line


def test_tables_are_cut_to_fit_and_say_so():
    sheets = [Sheet("short", ["a"], [[1], [2]]), Sheet("long", ["a"], [[number] for number in range(99)])]
    short, long = fitted(sheets, 20)
    assert (short, count_lines([short, long])) == (sheets[0], 20)
    assert long.notes == [f"and {99 - len(long.rows)} more, which -v prints"]
    assert count_lines(fitted(sheets * 20, 20)) <= 20
