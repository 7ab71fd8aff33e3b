"""`quantbench ab` for a GPU that is not there."""

import json
import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from support.repositories import commit_all, git
from support.samples import ROOT

SUPPORT = ROOT / "tests" / "support"
KERNELS = """
import torch, quantbench
from planted import product

assert torch.cuda.get_device_capability() == (12, 0)

def declare(name, **faults):
    def kernel(layer):
        if faults.get("REFUSES"):
            raise quantbench.Unsupported("not this layer")
        return product(layer, **faults)

    kernel.__name__ = name
    quantbench.kernel(formats=["dense"], targets=["sm120"], dtype=torch.float16)(kernel)
"""
BASE = {"kept": None, "mended": "UNMASKED", "broken": None, "dropped": None, "unknown": None}
HEAD = {"kept": None, "mended": None, "broken": "UNMASKED", "dropped": "REFUSES", "unknown": "UNKNOWN"}
SELECTION = "-m", "sm120", "--shape=64x30", "--batch=1"


def write_kernels(folder, faults):
    lines = (f"declare({name!r}{f', {fault}=True' if fault else ''})" for name, fault in faults.items())
    (folder / "kernels.py").write_text(KERNELS + "\n".join(lines))


@pytest.fixture(scope="module")
def ab(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(SUPPORT / "cuda", folder / "cuda")
    (folder / "planted.py").write_text((SUPPORT / "planted_cuda.py").read_text().partition("@planted")[0])
    for faults in (BASE, HEAD):
        write_kernels(folder, faults)
        commit_all(folder)

    def run(*arguments):
        revisions = "HEAD~", "HEAD", "--kernel-file=kernels.py"
        outcome = command("-m", "quantbench", "ab", *revisions, *SELECTION, "--save=ab.json", *arguments, cwd=folder)
        return outcome, CliRunner().invoke(app, ["report", "--markdown", str(folder / "ab.json")]).stdout

    run.folder = folder
    return run


def test_a_right_head_passes_with_no_time_and_a_wrong_base_is_only_said(ab):
    outcome, comment = ab("-k", "kept or mended")
    assert outcome.code == 0, outcome.output
    assert re.search(r"-kept +right +\S+ +right .*\n.*-mended +wrong +- +right", outcome.output)
    assert "HEAD is right in 2 of 2 cases. Nothing was timed" in outcome.output
    assert not re.search(r"\d ?(ms|us|µs|GB/s)\b|slower", outcome.output)
    assert comment.startswith("### Kernels: 2 cases right on a simulated sm120, nothing was timed\n")
    for text in (outcome.output, comment):
        assert re.search(r"the base is wrong in \S+-mended:\s+\S*gemv.cu:12: gemv", text)


@pytest.mark.slow
def test_a_wrong_or_lost_head_fails_with_its_line_and_its_replay(ab, command):
    outcome, comment = ab("-k", "kept or broken or dropped")
    assert outcome.code == 1
    assert re.search(r"-broken is wrong in HEAD .*past the end", " ".join(outcome.output.split()))
    assert "-dropped runs on the base, and now skips: not this layer" in outcome.output
    assert comment.startswith("### Kernels: 1 wrong, 1 lost, 1 case right on a simulated sm120")
    assert "\ncuda/gemv.cu:12: for (int i = threadIdx.x % 32;" in comment
    replay = shlex.split(re.search("^quantbench ab .*broken.*", comment, re.MULTILINE)[0])
    again = command("-m", *replay, "--json", cwd=ab.folder)
    (case,) = json.loads(again.output[again.output.index("{") :])["simulated"]
    assert (again.code, case["base"]["outcome"], case["head"]["outcome"]) == (1, "passed", "failed")


@pytest.mark.slow
def test_a_launch_of_head_that_was_not_run_is_never_green(ab):
    outcome, comment = ab("-k", "kept or unknown")
    assert "not wholly checked: unknown. In sm120-" in outcome.error_line()
    assert "`pmevent 1`" in " ".join(outcome.output.split())
    assert comment.startswith("### Kernels: 1 could not be run, 1 case right")
    assert "/tree/" not in comment


@pytest.mark.slow
def test_a_revision_of_quantbench_launches_its_own_cuda_kernels_there(command, tmp_path):
    """The base keeps `CudaKernel` under another name, as the first release did."""
    package = tmp_path / "harness" / "quantbench"
    shutil.copytree(ROOT / "harness" / "quantbench", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "nvrtc").rename(package / "cuda")
    for path in package.rglob("*.py"):
        path.write_text(path.read_text().replace("quantbench.kernels.nvrtc", "quantbench.cuda"))
    commit_all(tmp_path)
    git(tmp_path, "rm", "-qr", "harness")
    shutil.copytree(ROOT / "harness" / "quantbench", package, ignore=shutil.ignore_patterns("__pycache__"))
    selection = "-m", "sm120", "--shape=256x64", "--batch=1", "--format=int4", "-k", "cuda_int4"
    outcome = command("-m", "quantbench", "ab", "HEAD", *selection, cwd=tmp_path)
    assert outcome.code == 0, outcome.output
    assert re.search(r"-cuda_int4 +right +\S+ +right", outcome.output)
