"""What a kernel's author does: own shapes, variants, sweeps, a failure to replay, and a profile."""

import json
import re
import shlex

import pytest
import torch
from safetensors.torch import load_file

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import load_kernels
from quantbench.results.saved_run import read_run
from quantbench.runner.cases.matrix import Selection, list_cases
from support.samples import GOLDEN

KERNELS = """
import time, torch, quantbench

@quantbench.kernel(formats=["fp8:block"], targets=["cpu"], dtype=torch.float32, accumulate="split",
                   params={"pause": [0.02, 0.0], "tile": [(64, 32)]})
def swept(layer, target, pause, tile):
    assert (layer.parts[0].weight.block, target, tile) == ((128, 128), "cpu", (64, 32))
    weight = layer.dequantize()
    return lambda x: (time.sleep(pause), x @ weight.T)[1]

@quantbench.kernel(formats=["int4:g128"], targets=["cpu"], dtype=torch.float32)
def off_by_one(layer):
    weight = layer.dequantize()
    return lambda x: x @ weight.T + (len(x) == 17)

@quantbench.kernel(formats=["int4"], targets=["cpu"])
def refuses(layer):
    raise quantbench.Unsupported("not today")
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "my kernels.py").write_text(KERNELS)
    return tmp_path / "my kernels.py"


def test_a_sweep_on_layers_of_ones_own(suite, mine, tmp_path):
    options = "--shape=256x384", "--shape=130X70", "--batch=1", "--hot", f"--benchmark-json={tmp_path / 'run.json'}"
    outcome = suite(f"--kernel-file={mine}", "-k", "swept", *options, "--benchmark-cprofile=cumtime", models=())
    assert outcome.code == 0, outcome.output
    records = read_run(tmp_path / "run.json").records
    assert records[1].name == "test_linear[cpu-custom-tp1-256x384-M1-fp8:block-pause:0.0-tile:64x32-swept]"
    assert [record.conditions.dimensions for record in records[::2]] == [{"K": 256, "N": 384}, {"K": 130, "N": 70}]
    best = outcome.output.partition("Best settings of swept (accumulate split)")[2]
    assert re.search(r"256x384 +1 pause:0.0 tile:64x32 .* pause:0.02 tile:64x32", best)
    assert "One decode step" not in outcome.output
    assert "time.sleep" in outcome.output  # --benchmark-cprofile saw the kernel


def test_a_variant_gets_its_cases_once_and_never_on_a_checkpoint_of_another(mine):
    def requests(model, **choices):
        cases = list_cases(Selection([open_model(str(model))], load_kernels([mine]), ["cpu"], [1], **choices))
        return [(c.kernel.name, c.problem.request) for c in cases if c.kernel.name in ("swept", "off_by_one")]

    both = [("swept", "fp8:block")] * 2 + [("off_by_one", "int4")]
    assert requests("llama-3.1-8b", shapes=["mlp_down"]) == both
    assert requests("llama-3.1-8b", shapes=["mlp_down"], formats=["fp8", "fp8:block", "int4"]) == both
    assert requests("llama-3.1-8b", shapes=["mlp_down"], formats=["fp8:tensor", "int4:g32"]) == []
    assert (requests(GOLDEN / "ct_fp8_channel"), set(requests(GOLDEN / "ct_fp8_block"))) == ([], {("swept", "fp8")})


def test_a_failure_saves_its_tensors_and_its_command_replays_it(command, mine, tmp_path):
    options = f"--kernel-file={mine.name}", "--shape=256x64", "--batch=1,8", "--benchmark-disable", "-x"
    first = command("-m", "quantbench", "run", *options, "-k", "off_by_one", cwd=tmp_path)
    (path,) = (tmp_path / "quantbench-failures").iterdir()
    saved = load_file(path)
    assert (str(path) in first.output, saved["inputs.0"].shape) == (True, (17, 256))
    assert saved["weights.parts.0.weight.codes"].shape == (64, 128)
    assert torch.allclose(saved["actual"].double(), saved["expected"] + 1, atol=1e-4)

    again = command("-m", *shlex.split(re.search("to replay it: (.*)", first.output)[1]), cwd=tmp_path)
    assert re.search(r"= 1 failed, \d+ deselected", again.output)
    assert re.search("wrong result at M=17.*", first.output)[0] in again.output


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_a_kernel_that_was_never_checked_is_not_green(suite, mine, options):
    selection = "--shape=attn_out", "--batch=1", "-k", "refuses or fp32", "--benchmark-disable", "--in-process"
    outcome = suite(f"--kernel-file={mine}", *selection, *options)
    assert (outcome.code, "never checked for accuracy: refuses." in outcome.error_line()) == (1, True)


def test_profile_makes_only_the_kernels_calls(command, mine, tmp_path):
    case = "test_linear[cpu-custom-tp1-256x128-M4-fp8:block-pause:0.0-tile:64x32-swept]"
    options = f"--kernel-file={mine}", "--calls=7", "--hot", f"--trace={tmp_path / 'trace.json'}"
    assert command("-m", "quantbench", "profile", case, *options).code == 0
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert (names.count("aten::mm"), case[12:-1] in names, "aten::randn" in names) == (7, True, False)
    assert "is no case's id" in command("-m", "quantbench", "profile", "swept").error_line()


def test_help_is_pytests_with_our_options(command):
    outcome = command("-m", "quantbench", "run", "--help")
    assert (outcome.code, "--case-timeout" in outcome.output, "AttributeError" in outcome.output) == (0, True, False)
