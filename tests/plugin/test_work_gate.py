"""Work on the simulated GPU, from a kernel's source to the gate, `ab` and the reports."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from quantbench.results.saved_run import read_run, write_run
from support.repositories import commit_all
from support.samples import ROOT

SUPPORT = ROOT / "tests" / "support"
K, N = 64, 32
SELECTION = "-m", "sm120", f"--shape={K}x{N}", "--batch=1", "--format=dense"
EXTRA_LINE = 'for (int i = 0; i < 40; i++) asm volatile("add.f32 %0, %0, 0f00000000;" : "+f"(sum));'
NO_TIME = re.compile(r"\d ?(ms|us|µs|GB/s)\b|slower|faster")


def copy_kernel(folder):
    shutil.copytree(SUPPORT / "cuda", folder, dirs_exist_ok=True)
    shutil.copy(SUPPORT / "planted_work.py", folder / "mine.py")


def add_work(folder):
    """Every other line moves too."""
    source = (folder / "gemv.cu").read_text().replace("    sum = sum_of", f"    {EXTRA_LINE}\n    sum = sum_of")
    (folder / "gemv.cu").write_text(f"// moved\n\n{source}")


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments))).stdout


@pytest.fixture(scope="module")
def accepted(outcomes_of, tmp_path_factory):
    copy_kernel(folder := tmp_path_factory.mktemp("kernel"))
    options = f"--kernel-file={folder / 'mine.py'}", *SELECTION, "-k", "mine", "--benchmark-save=first"
    _, run, storage = outcomes_of(*options, file="bench/test_kernels.py")
    assert run.code == 0, run.output
    return storage / "sm120-simulated" / "0001_first.json", run.output


@pytest.fixture
def gate(suite, accepted, tmp_path):
    """On a copy of the kernel at another path, with its baseline."""
    copy_kernel(tmp_path)
    shutil.copytree(accepted[0].parent, tmp_path / "baselines" / "sm120-simulated")

    def run(*arguments, **variables):
        options = f"--kernel-file={tmp_path / 'mine.py'}", *SELECTION, "-k", "mine", f"--benchmark-json={run.saved}"
        return suite(*options, *(arguments or ["--benchmark-compare"]), models=(), **variables)

    run.saved, run.baseline = tmp_path / "run.json", tmp_path / "baselines" / "sm120-simulated" / "0001_first.json"
    return run


def test_one_call_is_counted_and_stored_with_no_time(accepted):
    path, output = accepted
    stored = json.loads(path.read_text())
    (case,) = stored["counted"]
    assert (stored["benchmarks"], case["kernel"], case["K"], case["N"], case["M"]) == ([], "mine", K, N, 1)
    assert list(case["work"]) == ["instructions", "global_bytes", "shared_wavefronts", "launches"]
    # A warp for each output reads a row of x and of w, and stores into one sector.
    assert list(case["work"].values())[1:] == [N * (2 * 2 * K + 32), 0, 1]
    assert (case["weight_count"], case["operand_bytes"], case["torch_operators"]) == (K * N, 2 * K * N, {})
    assert sum(line[3] for line in case["lines"]) == case["work"]["instructions"]
    assert re.search(rf"-mine +{32 * case['work']['instructions'] / (K * N):.1f} +2.25 +- +1\n", output)
    assert not NO_TIME.search(output)
    assert str(path.parents[2]) not in path.read_text()


def test_more_work_fails_and_names_the_line_that_grew(gate, tmp_path):
    add_work(tmp_path)
    outcome = gate()
    grown = f"instructions at gemv.cu:21: {EXTRA_LINE}"
    comment = printed("report", "--markdown", gate.saved)
    assert (outcome.code, "1 failed" in outcome.output) == (1, True), outcome.output
    assert comment.startswith("### Kernels: 1 with more work, ")
    assert re.search("^pytest .*--benchmark-compare .*-mine", comment, re.MULTILINE)
    for text in (outcome.output, comment, printed("compare", gate.baseline, gate.saved)):
        assert f"+{40 * N:,} {grown}" in text
        assert "more work than 0001" in text
        assert not re.search(r" at gemv.cu:(?!21)", text)
        assert not NO_TIME.search(text)


@pytest.mark.slow
def test_the_same_code_passes_under_n_and_joins_the_history(gate, tmp_path):
    outcome = gate("--benchmark-compare", "--benchmark-autosave", "-n", "1")
    assert (outcome.code, "1 compared, 0 more work, 1 same work" in outcome.output) == (0, True), outcome.output
    (history,) = map(read_run, gate.baseline.parent.glob("history/*.json"))
    assert history.counted[0].verdict.ratios == {"instructions": 1, "global_bytes": 1, "launches": 1}
    assert history.bases[0].startswith("0001_first.json")


@pytest.mark.slow
@pytest.mark.parametrize("build", ["either", pytest.param("CUDA", marks=pytest.mark.cuda_build)])
def test_work_that_is_left_to_torch_is_more_work_whatever_the_limit(gate, tmp_path, build):
    (tmp_path / "baselines" / "limits.toml").write_text('"mine" = "900%"\n"typo" = "1%"')
    outcome = gate(CHANGE="torch")
    assert outcome.code == 1
    grown = f"+{2 * 2 * N} bytes and +1 call in mul"
    for part in (grown, "limit is 10x", "1 + torch", "mine: mul, on up to", "'typo'"):
        assert part in " ".join(outcome.output.split())
    assert build in ("either", read_run(gate.saved).counted[0].call.torch_build)


@pytest.mark.slow
@pytest.mark.parametrize("build", ["either", pytest.param("CUDA", marks=pytest.mark.cuda_build)])
def test_a_second_launch_is_named_and_its_tuning_is_not_counted(gate, build):
    outcome = gate(CHANGE="tuned")
    call = read_run(gate.saved).counted[0].call
    assert (call.work.launches, call.torch_operators, call.is_autotuned) == (2, {"zero_": (1, 4)}, True)
    assert (outcome.code, "2 launches against 1" in outcome.output) == (1, True), outcome.output
    assert re.search(r"instructions at mine.py:\d+: tl.atomic_add", outcome.output)
    assert build in ("either", call.torch_build)


@pytest.mark.slow
def test_a_dead_gpu_is_red_although_the_work_is_the_same(gate, tmp_path):
    timed = read_run(ROOT / "baselines/sm90-nvidia-h100-80gb-hbm3/0002_cuda.json")
    record = replace(timed.records[0], conditions=replace(timed.records[0].conditions, device="sm121-made-up"))
    (folder := tmp_path / "baselines" / "sm121-made-up").mkdir()
    write_run(folder / "0001_night.json", replace(timed, records=[record]))
    outcome = gate("--benchmark-compare", "--allow-unchecked")
    assert "no time was compared with sm121-made-up/0001_night.json" in outcome.error_line()
    assert "1 same work" in outcome.output
    assert printed("report", "--markdown", gate.saved).startswith("### Kernels: 1 lost")
    assert gate(outcome.error_line().split()[-1]).code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"NVRTC": "[\d.]+"', '"NVRTC": "1.0"', "not comparable with 0001_first.json (NVRTC 1.0 there and 1"),
        (r"-M1-|(?<=\"M\": )1", lambda found: found[0].replace("1", "2"), "no work of sm120 was compared"),
        (r"(?<=[-\"])mine(?=[]\"])", "renamed", "1 selected case that can no longer run"),
    ],
    ids=["another compiler", "only new cases", "gone"],
)
def test_comparing_nothing_is_red_in_one_line(gate, old, new, message):
    gate.baseline.write_text(re.sub(old, new, gate.baseline.read_text()))
    assert message in gate("--benchmark-compare", "-k", "mine or renamed").error_line()


@pytest.mark.slow
def test_a_case_that_is_now_refused_fails(gate):
    outcome = gate(CHANGE="refuses")
    assert (outcome.code, "the baseline has this case, and it now skips" in outcome.output) == (1, True)


@pytest.mark.slow
def test_ab_names_the_line_that_grew_since_a_revision(command, tmp_path):
    copy_kernel(tmp_path)
    commit_all(tmp_path)
    add_work(tmp_path)
    options = "--kernel-file=mine.py", *SELECTION, "--save=ab.json"
    outcome = command("-m", "quantbench", "ab", "HEAD", *options, cwd=tmp_path)
    comment = printed("report", "--markdown", tmp_path / "ab.json")
    assert outcome.code == 1
    for text in (outcome.output, comment):
        assert "more work than the base" in text
        assert re.findall(r"instructions at (\S+)", text) == ["gemv.cu:21:"]
        assert not NO_TIME.search(text)
    assert re.search("^quantbench ab HEAD .*-mine", comment, re.MULTILINE)
