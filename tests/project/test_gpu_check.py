"""`make gpu-check` and the bare read, as far as they go without a GPU. Every time here is made up."""

import ctypes
import importlib
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.kernels.cuda.tiling import ProductTiling
from quantbench.kernels.registry import load_kernels
from quantbench.kernels.targets import GPU_TARGETS
from quantbench.plugin.listing import list_selected
from quantbench.report.case_table import case_sheets
from quantbench.results.saved_run import read_run
from quantbench.runner.devices import gpu_device
from quantbench.runner.timing import bandwidth, bare_read
from support.samples import ROOT


@pytest.fixture
def experiment(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module


@pytest.fixture
def one_processor(monkeypatch):
    card = SimpleNamespace(name="made up", major=12, minor=0, L2_cache_size=2**20, multi_processor_count=1)
    card.shared_memory_per_block_optin = 99 * 1024
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)


def with_a_cache_of(size):
    return replace(gpu_device(), cache_bytes=size)


def test_without_a_gpu_it_says_so_in_one_line(experiment, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert experiment("gpu_check").main().startswith("gpu-check needs a GPU")


@pytest.mark.parametrize(("has_packages", "first_use"), [(True, "experiments/gpu_check.py"), (False, "-m venv .venv")])
def test_make_installs_only_if_the_machines_python_lacks_the_packages(tmp_path, has_packages, first_use):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ntest "$1" = -c && exit {int(not has_packages)}\necho "$@"; exit 1\n')
    python.chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = ["make", "--no-print-directory", "gpu-check", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (2, first_use)


def test_the_gpu_tests_load_without_the_packages_that_a_gpu_machine_may_lack(experiment, command):
    files = experiment("gpu_check").gpu_test_files()
    assert {"tests/runner/test_timers.py", "tests/kernels/test_cuda_kernels.py"} <= set(files)
    code = "import sys, runpy; sys.modules.update(gguf=None, torchao=None, modelopt=None, gemlite=None); "
    code += "sys.path.append('tests'); [runpy.run_path(file) for file in sys.argv[1:]]"
    outcome = command("-c", code, *files)
    assert outcome.code == 0, outcome.output


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_the_steps_end_within_eight_minutes(experiment, target):
    gpu_check = experiment("gpu_check")
    assert sum(step.seconds for step in gpu_check.steps_for(target)) + 2 * gpu_check.GRACE_SECONDS < 8 * 60


def test_the_steps_time_every_kernel_of_the_target(experiment):
    gpu_check, kernels, timed = experiment("gpu_check"), load_kernels(), set()
    for step in gpu_check.steps_for("sm120"):
        if "bench/test_kernels.py" in step.arguments:
            cases = list_selected(step.arguments[len(gpu_check.PYTEST) + 1 : -1], kernels).cases
            assert cases, step.name
            timed |= {case.kernel.name for case in cases}
    offered = [kernel for kernel in kernels if "sm120" in kernel.targets and not kernel.backend.is_absent]
    slow_peers = {kernel.name for kernel in offered if kernel.backend.takes_minutes}
    assert {kernel.name for kernel in offered if not kernel.is_slow} - slow_peers <= timed
    assert "gemlite_int4" in slow_peers
    assert not slow_peers & timed


def test_a_step_that_hangs_is_ended_and_the_next_still_runs(experiment, monkeypatch, capfd):
    gpu_check = experiment("gpu_check")
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.2)
    deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    codes = {"hangs": (0.2, deaf), "fails": (60, "exit(3)"), "passes": (60, "print('has {seconds} s')")}
    assert gpu_check.run_all([gpu_check.Step(name, s, ("-c", code)) for name, (s, code) in codes.items()], time.time())
    lines = capfd.readouterr().out.splitlines()
    assert [line.partition(" s  ")[2] for line in lines[-4:-1]] == ["ran out of time", "FAILED", "passed"]
    assert any(line.startswith("has 1") for line in lines)  # with the minute that the one before it left


@pytest.mark.slow
def test_at_its_deadline_a_step_saves_what_it_has_and_fails(suite, tmp_path):
    kernel = """
import types, gpu_check, quantbench, torch

@quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32)
def uses_up_the_time(layer):
    gpu_check.time = types.SimpleNamespace(time=lambda: 2e18)
    weight = layer.dequantize()
    return lambda x: x @ weight.T
"""
    (tmp_path / "mine.py").write_text(kernel)
    options = [f"--kernel-file={tmp_path / 'mine.py'}", "-k", "uses_up", "--shape=mlp_down", "--in-process"]
    variables = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'experiments'}", "QUANTBENCH_DEADLINE": "1e18"}
    outcome = suite("-p", "gpu_check", *options, "--benchmark-save=linear", **variables)
    assert (outcome.code, "had no time left" in outcome.output) == (1, True)
    (path,) = tmp_path.glob("baselines/*/0001_linear.json")
    assert (len(read_run(path).records), len(read_run(path).skipped)) == (1, 3)


@pytest.fixture
def sweeping(experiment, monkeypatch):
    """The sweep, with one tiling beside the rule's."""
    module = experiment("sweep_tilings")
    everything = module.candidates
    monkeypatch.setattr(module, "candidates", lambda *sizes: [everything(*sizes)[0], ProductTiling(1, 4, 1, 3)])
    return module


@pytest.mark.cuda_build
@pytest.mark.card
def test_the_sweep_finds_a_tiling_that_beats_the_rule(sweeping, card):
    card.milliseconds_of = lambda launch: launch.block[0] * 1e-5
    layers = {(128, 32): 100}
    times = sweeping.sweep(with_a_cache_of(2**10), layers, [1], seconds=600)
    assert sweeping.as_csv(times).split()[1:] == ["128,32,1,0,1,4,1,3,1,1.280", "128,32,1,0,1,2,8,3,1,5.120"]
    assert sweeping.summary(times, layers).splitlines()[-1].split() == ["1", "0.51", "0.13", "4.000", "2"]
    assert [len(own) for own in sweeping.sweep(with_a_cache_of(2**10), layers, [1], seconds=0).values()] == [1]


@pytest.mark.cuda_build
@pytest.mark.card
def test_the_sweep_stops_at_a_wrong_tiling(sweeping, card, monkeypatch):
    monkeypatch.setattr(card, "is_executing", False)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with pytest.raises(KernelFault, match="is wrong at M=1"):
        sweeping.sweep(with_a_cache_of(2**10), {(128, 32): 1}, [1], seconds=600)


@pytest.mark.cuda_build
@pytest.mark.card
@pytest.mark.parametrize("way", [0, 1])
def test_a_bare_read_loads_its_last_piece_and_no_more(card, one_processor, way):
    """It writes only when all that a thread has read mixes to one number. The executor fails a stray load."""
    values = torch.zeros(4 * (5 * 2048 + 3), dtype=torch.int32, device="cuda")
    values[-1] = 0x5EED5EED
    read = list(bare_read.bare_reads(gpu_device(), values.nbytes).values())[way]
    read(values)
    (launch,) = card.launches
    assert launch.grid == [(4, 6)[way], 1, 1]
    assert ctypes.c_int.from_address(int.from_bytes(launch.arguments[1], "little")).value == 0x5EED5EED


@pytest.mark.cuda_build
@pytest.mark.card
def test_a_bare_read_is_timed_cold_and_the_faster_grid_counts(card, one_processor):
    size, device = 2**20, with_a_cache_of(2**20)
    card.milliseconds_of = lambda launch: 0.002 if launch.grid[0] == 4 else 0.003
    assert bare_read.bare_read_seconds.__wrapped__(device, size - 5) == pytest.approx(2e-6)
    read = {int.from_bytes(launch.arguments[0], "little") for launch in card.launches if launch.grid[0] == 4}
    assert len(read) == 4
    assert "read.cu x4" in bandwidth._probes(device, size)


def test_the_table_sets_a_case_against_its_bare_read():
    records = read_run(ROOT / "baselines/sm90-nvidia-h100-80gb-hbm3/0001_torch.json").records[:2]
    assert "of\nread" not in case_sheets(records)[0].headers
    records[0].result.bare_read_seconds = records[0].seconds / 4
    (sheet,) = case_sheets(records)
    assert [row[sheet.headers.index("of\nread")] for row in sheet.rows] == ["25%", "-"]
