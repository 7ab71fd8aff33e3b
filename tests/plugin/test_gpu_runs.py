"""What the suite does when it has a GPU, against a fake one. Every time here is made up, and stays in tmp_path."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quantbench.kernels.registry import load_kernels
from quantbench.results.record import MachineState
from quantbench.runner.devices import Machine, gpu_device
from quantbench.runner.doctor import kernel_status
from quantbench.runner.timing.clocks import read_clocks, summarize
from support.fake_cuda import FAKE_GPU
from support.samples import FAKE_SMALL_CACHE_CPU, ROOT


@pytest.fixture
def on_fake_gpu(suite):
    def run(*arguments, target="sm120", **variables):
        fake = ["-p", "support.fake_gpu_plugin", f"--kernel-file={ROOT / 'tests' / 'support' / 'fake_gpu_plugin.py'}"]
        selection = ["-m", target, "-k", "on_the_fake" if target == "sm120" else "cublas", "--shape=mlp_down"]
        return suite(*fake, *selection, *arguments, **variables)

    return run


def saved_batches(tmp_path):
    (path,) = tmp_path.glob("baselines/sm120-fake/*.json")
    return [record["extra_info"]["M"] for record in json.loads(path.read_text())["benchmarks"]]


def test_unchanged_passes_and_three_times_slower_fails(on_fake_gpu):
    first = on_fake_gpu("--benchmark-save=first", "--batch=1", "--in-process")
    assert "cuda-graph timer, cold cache" in first.output
    assert "SM clock 1500 to 1500 MHz, 1 case throttled by power cap" in first.output
    assert on_fake_gpu("--benchmark-compare", "--batch=1", "--in-process").code == 0
    slower = on_fake_gpu("--benchmark-compare", "--batch=1", "--in-process", MS="0.15")
    assert (slower.code, "slower than 0001_first.json: 3.00x" in slower.output) == (1, True)
    assert (
        "timer cuda-graph there and cuda-eager here"
        in on_fake_gpu("--benchmark-compare", "--eager", "--in-process").error_line()
    )


def test_another_targets_gpu_times_nothing(on_fake_gpu):
    line = on_fake_gpu("--benchmark-compare", target="sm100").error_line()
    assert "no sm100 GPU" in line
    assert "this machine's is Fake (sm120)" in line


def test_out_of_memory_fails_one_case_and_the_run_goes_on(on_fake_gpu, tmp_path):
    outcome = on_fake_gpu("--benchmark-save=x", FAULT="memory")
    assert (outcome.code, "out of GPU memory (CUDA out of memory" in outcome.output) == (1, True)
    assert saved_batches(tmp_path) == [1, 8, 64]


def test_a_fault_on_the_gpu_fails_one_case_and_the_run_goes_on_in_a_new_process(on_fake_gpu, tmp_path):
    outcome = on_fake_gpu("--benchmark-save=x", FAULT="illegal access")
    assert (outcome.code, "the kernel faulted on the GPU (CUDA error: an illegal" in outcome.output) == (1, True)
    assert "1 failed, 3 passed" in outcome.output
    assert saved_batches(tmp_path) == [1, 8, 64]


def test_clocks_come_from_a_fake_nvml_by_uuid(monkeypatch):
    import pynvml

    reasons = iter([pynvml.nvmlClocksEventReasonGpuIdle, pynvml.nvmlClocksEventReasonSwThermalSlowdown])
    speeds = {pynvml.NVML_CLOCK_SM: iter([1900, 1400]), pynvml.NVML_CLOCK_MEM: iter([9000, 9000])}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "handle"}.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: next(speeds[kind]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: next(reasons))
    device = replace(FAKE_GPU, place="cuda:0")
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
