"""What the suite does when it has a GPU, against a made-up one. Every time here is made up, and stays in tmp_path."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quantbench.kernels.registry import load_kernels
from quantbench.results.record import MachineState
from quantbench.runner.devices import Device, Machine, gpu_device
from quantbench.runner.doctor import kernel_status
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.timing.clocks import read_clocks, summarize
from quantbench.runner.timing.timers import Timing
from support.checking import built_in
from support.samples import FAKE_SMALL_CACHE_CPU, ROOT

CARD = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'tests' / 'support' / 'with_a_card'}"}
ON_THE_CARD = f"--kernel-file={ROOT / 'tests' / 'support' / 'planted_on_the_card.py'}"


@pytest.fixture
def on_the_card(suite):
    def run(*arguments, **variables):
        selection = ["-m", "sm120", "-k", "on_the_card", "--shape=128x32"]
        return suite(ON_THE_CARD, *selection, *arguments, models=(), **CARD, **variables)

    return run


def saved_batches(tmp_path):
    (path,) = tmp_path.glob("baselines/sm120-simulated-sm120/*.json")
    return [record["extra_info"]["M"] for record in json.loads(path.read_text())["benchmarks"]]


@pytest.mark.cuda_build
def test_unchanged_passes_and_three_times_slower_fails(on_the_card):
    first = on_the_card("--benchmark-save=first", "--batch=1", "--in-process")
    assert "cuda-graph timer, cold cache" in first.output
    assert "SM clock 1500 to 1500 MHz, 1 case throttled by power cap" in first.output
    assert on_the_card("--benchmark-compare", "--batch=1", "--in-process").code == 0
    slower = on_the_card("--benchmark-compare", "--batch=1", "--in-process", LAUNCHES="3")
    assert (slower.code, "slower than 0001_first.json: 3.00x" in slower.output) == (1, True)
    line = on_the_card("--benchmark-compare", "--batch=1", "--eager", "--in-process").error_line()
    assert "timer cuda-graph there and cuda-eager here" in line


@pytest.mark.cuda_build
def test_another_targets_gpu_times_nothing(suite):
    line = suite("--benchmark-compare", "-m", "sm100", "-k", "cublas", **CARD).error_line()
    assert "no sm100 GPU" in line
    assert "this machine's is Simulated sm120 (sm120)" in line


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("fault", "message"), [("memory", "out of GPU memory"), ("illegal access", "the kernel faulted on the GPU")]
)
def test_a_fault_on_the_gpu_fails_one_case_and_the_run_goes_on(on_the_card, tmp_path, fault, message):
    outcome = on_the_card("--benchmark-save=x", "--batch=1,16,32", FAULT=fault)
    assert (outcome.code, message in outcome.output) == (1, True), outcome.output
    assert "1 failed, 2 passed" in outcome.output
    assert saved_batches(tmp_path) == [1, 32]


@pytest.mark.cuda_build
@pytest.mark.card
@pytest.mark.parametrize("name", ["cuda_int4", "triton_int4"])
def test_doctor_runs_a_kernel_of_the_card(card, name):
    client = SuiteClient([], Timing(hot=True, eager=True), 60, in_process=True)
    status = kernel_status(
        Machine(FAKE_SMALL_CACHE_CPU, gpu_device()), replace(built_in(name), formats=("int4",)), client
    )
    assert status == {"status": "runs", "reason": ""}
    assert card.launches


def test_clocks_come_from_a_fake_nvml_by_uuid(monkeypatch):
    import pynvml

    reasons = iter([pynvml.nvmlClocksEventReasonGpuIdle, pynvml.nvmlClocksEventReasonSwThermalSlowdown])
    speeds = {pynvml.NVML_CLOCK_SM: iter([1900, 1400]), pynvml.NVML_CLOCK_MEM: iter([9000, 9000])}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "handle"}.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: next(speeds[kind]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: next(reasons))
    device = Device("sm90", "fake", "sm90", 2**20, "cuda:0")
    summary = summarize(read_clocks(device) + read_clocks(device))
    assert summary == MachineState(sm_mhz=1400, memory_mhz=9000, throttled_by=["thermal"])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert read_clocks(device) == []


def fake_card(monkeypatch, capability, hip=None, built=("sm_75", "sm_80", "sm_100", "sm_120", "compute_120")):
    major, minor = capability
    properties = SimpleNamespace(name="Fake", major=major, minor=minor, L2_cache_size=1, gcnArchName="gfx1201:xnack-")
    answers = {"is_available": True, "current_device": 0, "get_device_properties": properties, "get_arch_list": built}
    for name, value in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "hip", hip)
    return gpu_device()


@pytest.mark.parametrize(
    ("capability", "hip", "target"),
    [
        ((8, 6), None, "sm80"),
        ((10, 3), None, "sm100"),
        ((12, 1), None, "sm120"),
        ((7, 5), None, None),
        ((12, 0), "7", "gfx1201"),
    ],
)
def test_a_card_is_placed_in_its_family(monkeypatch, capability, hip, target):
    card = fake_card(monkeypatch, capability, hip)
    assert (card.target, card.obstacle) == (target, None)


def test_doctor_names_a_torch_build_without_code_for_the_card(monkeypatch):
    kernels = [kernel for kernel in load_kernels() if kernel.name in ("triton_int4", "triton_fp8")]
    machine = Machine(FAKE_SMALL_CACHE_CPU, fake_card(monkeypatch, (7, 0)))
    reasons = {kernel.name: kernel_status(machine, kernel, client=None)["reason"] for kernel in kernels}
    assert reasons["triton_int4"] == "this build of torch has no sm70 code: install the CUDA 12.6 build of torch"
    assert reasons["triton_fp8"].startswith("needs sm89")


@pytest.mark.slow
def test_doctor_runs_each_kernel_and_fails_on_a_wrong_one(command, tmp_path):
    outcome = command("-m", "quantbench", "doctor", "--json")
    statuses = {kernel["name"]: kernel["status"] for kernel in json.loads(outcome.output)["kernels"]}
    assert (outcome.code, statuses["native_nvfp4"], statuses["triton_nvfp4"]) == (0, "runs", "cannot run")

    (tmp_path / "mine.py").write_text(
        "import quantbench\n@quantbench.kernel(formats=['int4'], targets=['cpu'], params={'tile': [8]})\n"
        "def echo(layer, tile): return lambda x: x"
    )
    outcome = command("-m", "quantbench", "doctor", "--kernel-file", tmp_path / "mine.py")
    assert outcome.code == 1
    assert outcome.output.partition("\ntile:8-echo")[2].split()[:3] == ["fails", "int4", "on"]
    assert command("-m", "quantbench", "doctor", "--kernel-file", tmp_path / "typo.py").code == 2
