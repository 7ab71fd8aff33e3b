"""A second operation goes through the suite, the gate, `ab` and the report, and none of them knows its dimensions."""

import csv
import io
import json
import re

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from support.samples import ROOT, TINY_LLAMA, write_json

SOURCE = (ROOT / "tests" / "rmsnorm_operation.py").read_text()
CASE = "test_rmsnorm[cpu-tiny-tp2-norm-M4-dense-torch_rmsnorm]"


@pytest.fixture
def files(tmp_path):
    for name, pause in (("fast", 0.001), ("slow", 0.03)):
        paused = SOURCE.replace("        return torch.nn.", f"        time.sleep({pause})\n        return torch.nn.")
        (tmp_path / f"{name}.py").write_text(paused.replace("import torch\n", "import time, torch\n"))
    return tmp_path / "fast.py", tmp_path / "slow.py"


def test_through_the_suite_the_gate_and_the_report(suite, files, tmp_path):
    selection = "--batch=4", "--hot", "-k", "torch_rmsnorm or (torch_int4 and attn_out)"
    first = suite(f"--kernel-file={files[0]}", *selection, "--benchmark-save=first")
    assert "2 passed" in first.output, first.output
    assert re.search(r"shape +H +M format", first.output)
    assert "ms in rmsnorm layers only" in first.output
    slower = suite(
        f"--kernel-file={files[1]}", *selection, "--op=rmsnorm", "--benchmark-compare", "--benchmark-autosave"
    )
    assert (slower.code, "1 compared, 1 slower" in slower.output) == (1, True)

    def report(*options):
        return CliRunner().invoke(app, ["report", str(tmp_path / "baselines"), *options], catch_exceptions=False).stdout

    row = next(row for row in csv.DictReader(io.StringIO(report("--csv"))) if row["name"] == CASE)
    assert (row["op"], row["H"], row["K"], row["outcome"]) == ("rmsnorm", "256", "", "slower")
    assert "Kernels: 1 slower" in report("--markdown")
    report(f"--html={tmp_path / 'page.html'}")
    assert "tiny rmsnorm, TP=2" in (tmp_path / "page.html").read_text()


def test_a_kernel_that_ignores_its_second_input_fails(suite, files):
    selection = "--op=rmsnorm", "--batch=4", "--benchmark-disable", "--in-process"
    files[0].write_text(SOURCE.replace("rms_norm(x + residual,", "rms_norm(x,"))
    outcome = suite(f"--kernel-file={files[0]}", *selection)
    assert (outcome.code, "wrong result before timing" in outcome.output) == (1, True)


def test_an_operation_that_has_no_kernel_is_refused(suite, files):
    files[0].write_text(SOURCE.replace('op="rmsnorm", ', ""))
    line = suite(f"--kernel-file={files[0]}", "--op=rmsnorm", "--in-process").error_line()
    assert "no kernel has op='rmsnorm'" in line


def test_through_ab(command, files, tmp_path):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    outcome = command("-m", "quantbench", "ab", *files, f"--model={model}", "--batch=4", "--hot", "--json")
    result = json.loads(outcome.output[outcome.output.index("{") :])
    assert [(case["name"], case["outcome"]) for case in result["cases"]] == [(CASE[13:-1], "slower")]


@pytest.mark.parametrize("package", ["runner", "results/gate", "simulator", "report"])
def test_the_core_knows_no_operation(package):
    particular = re.compile(
        r"""(?<!suffix\()["'][KN]["']|test_linear|["']model_sites|in_features|out_features|import .*\bLinear"""
    )
    paths = list((ROOT / "harness" / "quantbench" / package).rglob("*.py"))
    assert paths
    for path in (path for path in paths if path.parent.name not in ("ranks", "api")):  # these are of linear layers
        assert not particular.search(path.read_text()), path
