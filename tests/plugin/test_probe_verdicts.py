"""What a person sees of the probes: hazards, refusals, and a failure that replays from its file."""

import re

import pytest
from safetensors.torch import load_file

from quantbench.report.comment import comment_sheets
from quantbench.report.rendering import as_text
from quantbench.results.gate.timeline import Timeline
from quantbench.results.saved_run import read_run
from support.samples import ROOT

KERNELS = """
import ctypes, os, torch, quantbench

declared = dict(formats=["int4"], targets=["cpu"], dtype=torch.float32)

@quantbench.kernel(**declared, refuses=["zero_scales"])
def dies_of_nothing(layer):
    weight = layer.dequantize()

    def call(x):
        if len(x) == 8:
            raise quantbench.Unsupported("not eight")
        return x @ weight.T if len(x) else ctypes.string_at(0)

    return call

@quantbench.kernel(**declared)
def drops_signs(layer):
    if not os.environ.get("MENDED"):
        layer.parts[0].weight.scales.abs_()
    weight = layer.dequantize()
    return lambda x: x @ weight.T
"""

FAR_KERNELS = """
import torch, triton, triton.language as tl, quantbench

@triton.jit
def product(x, w, y, m, n, K: tl.constexpr, WIDENS: tl.constexpr):
    rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    rows = rows.to(tl.int64) if WIDENS else rows
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, K, 32):
        i = start + tl.arange(0, 32)
        total += tl.dot(tl.load(x + rows * K + i[None, :], rows < m, 0.0), tl.load(w + columns * K + i[:, None]))
    tl.store(y + rows * n + columns, total, rows < m)

@quantbench.kernel(formats=["dense"], targets=["sm120"], dtype=torch.float16, params={"widens": [True, False]})
def far(layer, widens):
    w = layer.dequantize().half()

    def call(x):
        y = x.new_empty(len(x), len(w))
        if len(x):
            product[triton.cdiv(len(x), 16), len(w) // 64](x.contiguous(), w, y, len(x), len(w), w.shape[1], widens)
        return y

    return call
"""


@pytest.fixture
def run(suite, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    options = f"--kernel-file={tmp_path / 'mine.py'}", "--shape=256x64", "--hot", f"--failures={tmp_path}"
    return lambda *more: suite(*options, *more, models=())


def test_a_crash_on_a_hazard_warns_and_the_verdict_says_what_was_not_checked(run, tmp_path):
    outcome = run("-k", "dies_of_nothing", "--batch=1,8", f"--benchmark-json={tmp_path / 'run.json'}")
    assert outcome.code == 0, outcome.output
    comment = as_text(comment_sheets(Timeline([read_run(tmp_path / "run.json")])))
    for text in (outcome.output.rpartition("= quantbench =")[2], comment):
        assert re.search(r"HazardWarning.*\n.*dies_of_nothing crashes on M=0 .*SIGSEGV", text)
        assert "dies_of_nothing refused 1 of its 2 cases" in text
        assert "dies_of_nothing declares that it refuses scales of zero" in text
    assert "No case failed, of 1 that ran. Kernels refused 1 more." in outcome.output


@pytest.mark.slow
def test_a_hazard_fails_every_case_as_an_error(run):
    outcome = run("-k", "dies_of_nothing", "--batch=1,2", "-W", "error::quantbench.HazardWarning")
    assert "FAILED: 2 of 2 cases" in outcome.output
    assert "Traceback" not in outcome.output
    assert "-W error::quantbench.HazardWarning" in outcome.output


@pytest.mark.slow
def test_a_failure_replays_from_its_file_and_passes_once_it_is_mended(run, tmp_path, monkeypatch):
    selection = "-k", "drops_signs", "--batch=1"
    assert "wrong result on weights with negative scales" in run(*selection).output
    (saved,) = tmp_path.glob("*.safetensors")
    assert load_file(saved)["weights.parts.0.weight.scales"].min() < 0

    again = run(*selection, f"--replay={saved}")
    assert again.code == 1
    assert f"wrong result on the tensors of {saved.name}" in again.output
    monkeypatch.setenv("MENDED", "1")
    assert run(*selection, f"--replay={saved}").code == 0
    assert "is not the file of a failed check" in run(f"--replay={ROOT / 'README.md'}").error_line()


@pytest.mark.slow
def test_an_output_offset_in_int32_fails_on_the_simulated_gpu(outcomes_of, tmp_path):
    (tmp_path / "far.py").write_text(FAR_KERNELS)
    selection = "-m", "sm120", "--shape=32x16448,32x32832", "--batch=1", "-k", "far"
    outcomes, run, _ = outcomes_of(f"--kernel-file={tmp_path / 'far.py'}", *selection, file="bench/test_linear.py")
    *others, (wrong, message) = outcomes.values()
    assert ([outcome for outcome, _ in others], wrong) == (["passed"] * 3, "failure"), run.output
    assert "far crashes on an output of over 2^31 elements" in run.output  # the narrower layer, which takes more rows
    assert re.search(r"far.py:\d+: product writes \d+ elements before the start of y(.|\n)*over 2\^31", message)
    assert "Not checked" not in run.output


@pytest.mark.slow
def test_an_offset_into_x_in_int32_fails_on_the_simulated_gpu(outcomes_of, tmp_path):
    (tmp_path / "far.py").write_text(FAR_KERNELS)
    selection = "-m", "sm120", "--shape=32896x64", "--batch=1", "-k", "far"
    outcomes, run, _ = outcomes_of(f"--kernel-file={tmp_path / 'far.py'}", *selection, file="bench/test_linear.py")
    (right, _), (wrong, message) = outcomes.values()
    assert (right, wrong) == ("passed", "failure"), run.output
    assert re.search(r"far.py:\d+: product copies \d+ elements before the start of x(.|\n)*an x of 65288 x", message)
    assert "Not checked" not in run.output
