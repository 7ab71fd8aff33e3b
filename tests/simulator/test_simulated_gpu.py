"""Real cases on the simulated GPU. `make test-cuda-build` runs this file again, on torch's CUDA build."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from quantbench.results.saved_run import read_run
from support.samples import ROOT

SUPPORT = ROOT / "tests" / "support"
PLANTED = f"--kernel-file={SUPPORT / 'planted_at_real_size.py'}"
REAL = {"file": "bench/test_linear.py"}
HAS_CUDA = bool(torch.version.cuda)
WITH_HARNESS = {"PYTHONPATH": str(ROOT / "harness")}


def by_kernel(outcomes):
    return {name.rpartition("planted_")[2].removesuffix("]"): outcome for name, outcome in outcomes.items()}


@pytest.fixture(scope="module")
def planted(outcomes_of):
    """256 tiles, for 170 processors."""
    outcomes, *run = outcomes_of(PLANTED, "-m", "sm120", "--shape=128x4096", "--batch=16", "-k", "planted", **REAL)
    return by_kernel(outcomes), *run


@pytest.mark.parametrize(
    ("kernel", "outcome", "message"),
    [
        *((kernel, "passed", "") for kernel in ("sound", "descriptors", "gluon")),
        *((kernel, "failure", "wrong result") for kernel in ("second_tile", "wide_layer", "device_branch")),
        ("unknown_at_a_ragged_m", "skipped", "does not know `pmevent 1`"),
        ("unknown_and_caught", "skipped", "does not know `pmevent 1`"),
        ("torch_compile", *(("passed", "") if HAS_CUDA else ("skipped", "pip install"))),
    ],
)
def test_the_launch_that_ships_is_judged(planted, kernel, outcome, message):
    found, said = planted[0][kernel]
    assert found == outcome, said
    assert message in said


def test_the_lines_that_no_case_reached_are_named(planted):
    source = (SUPPORT / "planted_at_real_size.py").read_text().splitlines()
    expected = [number for number, line in enumerate(source, 1) if re.search("# (folded away|compiled, and)", line)]
    assert f"planted_at_real_size.py: {expected[0]}, {expected[1]}\n" in planted[1].output


def test_a_copy_of_a_file_is_named_by_its_own_path(planted, outcomes_of, tmp_path):
    copy = shutil.copy(SUPPORT / "planted_at_real_size.py", tmp_path / "copied.py")
    selection = "-m", "sm120", "--shape=128x4096", "--batch=16", "-k", "planted_sound"
    output = outcomes_of(f"--kernel-file={copy}", *selection, **REAL)[1].output
    assert ("copied.py: " in output, "planted_at_real_size.py: " in output) == (True, False), output


def test_a_launch_that_was_not_run_is_never_green_and_no_time_is_shown(outcomes_of, tmp_path):
    saved = tmp_path / "run.json"
    selection = PLANTED, "-m", "sm90", "--shape=128x64", "--batch=16", "-k", "ragged_m or planted_descriptors"
    outcomes, run, _ = outcomes_of(*selection, f"--benchmark-json={saved}", **REAL)
    assert [outcome for outcome, _ in outcomes.values()] == ["skipped", "passed"], run.output
    assert re.search(r"not wholly checked: \w+ragged_m. In sm90-.*`pmevent 1`, at .*size.py:\d+", run.error_line())
    assert not re.search(r"\d ?(ms|us|µs|GB/s)\b", run.output)
    assert json.loads(saved.read_text())["benchmarks"] == []


@pytest.mark.cpu_build
def test_the_cpu_build_refuses_an_extension_in_one_line(suite):
    line = suite(f"--kernel-file={SUPPORT / 'planted_extension.py'}", "-m", "sm120").error_line()
    assert "the CUDA extension planted needs torch's CUDA 13 build" in line
    assert "pip install" in line


@pytest.fixture(scope="module")
def extension(outcomes_of, tmp_path_factory):
    selection = "-m", "sm120", "--shape=256x64", "--batch=8", "-k", "extension and (test_linear or none)"
    file = f"--kernel-file={SUPPORT / 'planted_extension.py'}"
    saved = tmp_path_factory.mktemp("extension") / "run.json"
    outcomes, run, _ = outcomes_of("bench/test_linear.py", file, *selection, f"--benchmark-json={saved}")
    return outcomes, run, saved


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("fault", "outcome", "message"),
    [
        ("none", "passed", ""),
        ("overrun", "failure", "product.cu:17: product reads 2 bytes past the end of argument 1's pointer at byte 0"),
        ("empty_grid", "failure", "no GPU takes a grid of (64, 0, 1)"),
        ("long_memset", "failure", "a memset of 1026 bytes passes the end of a tensor of 1024"),
        ("no_opt_in", "failure", "raise cudaFuncAttributeMaxDynamicSharedMemorySize"),
        ("default_stream", "failure", "wrong result before timing"),
        ("synchronizes", "failure", "cannot be captured in a CUDA graph"),
        ("unknown", "skipped", "the simulated GPU lacks cudaDeviceReset"),
        ("no_wait", "failure", "product.cu:19 writes, before it has waited"),
        ("no_wait_in_a_graph", "failure", "product.cu:19 writes, before it has waited"),
        ("cooperative", "failure", "a cooperative launch has 1048576 blocks, and 4080 fit at once"),
        ("cublas", "passed", ""),
        ("cublas_stride", "failure", "a matrix for cuBLAS of 32894 bytes passes the end of a tensor of 32768"),
        ("cublas_symbol", "failure", "a copy of 8 bytes passes the end of a tensor of 8"),
    ],
)
def test_an_extension_runs_with_its_host_code(extension, fault, outcome, message):
    found = [own for name, own in extension[0].items() if f":{fault}-" in name]
    assert found, extension[1].output
    assert all(kind == outcome and message in said for kind, said in found), found


@pytest.mark.cuda_build
def test_a_memset_a_copy_and_cublas_count_their_calls_and_bytes(extension):
    m, k, n, half = 8, 256, 64, 2
    calls = {case.result.params["f"]: case.call for case in read_run(extension[2]).counted}
    assert calls["none"].torch_operators == {"cudaMemset": (1, m * n * half)}
    # Each of two copies reads a float and writes it.
    expected = {"cuBLAS": (1, (n * k + m * k + m * n) * half), "cudaMemcpy": (2, 2 * (4 + 4))}
    assert calls["cublas"].torch_operators == expected
    assert calls["none"].work.launches == calls["cublas"].work.launches == 2


@pytest.mark.slow
def test_a_huge_tensor_costs_only_what_is_touched():
    printed = subprocess.check_output([sys.executable, SUPPORT / "huge_tensor.py"], env=os.environ | WITH_HARNESS)
    assert int(printed) < 2**27
