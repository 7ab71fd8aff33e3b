"""No kernel can lose a run, or alter another's. Every fault here is planted in a kernel of our own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from quantbench import InputError
from quantbench.results.gate.baseline import Baseline
from quantbench.results.saved_run import read_run
from quantbench.runner.worker.global_settings import OwnSettings, _read_all
from support.processes import is_running, wait_until
from support.samples import ROOT, TINY_LLAMA, write_json

# The fault depends on M. No check uses these sizes unless it is asked to.
FAULTY = """
import ctypes, os, signal, subprocess, time, torch, quantbench
from pathlib import Path

PR_SET_DUMPABLE = 4

def note(pid):
    Path(os.environ["PIDS"], str(pid)).touch()

def hang_holding_the_gil():
    note(subprocess.Popen(["sleep", "1000"]).pid)
    Path(os.environ["PIDS"]).with_name("stuck").touch()
    ctypes.PyDLL(None).sleep(1000); ctypes.PyDLL(None).sleep(1000)

def die_behind_a_fork():
    if os.fork() == 0:
        note(os.getpid())
        time.sleep(1000)
    os.abort()

FAULTS = {
    21: lambda: ctypes.string_at(0),
    22: die_behind_a_fork,
    23: lambda: ctypes.CDLL(None).exit(0),
    24: lambda: os.kill(os.getpid(), signal.SIGKILL),
    25: hang_holding_the_gil,
    26: lambda: 1 / 0,
}

@quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32)
def faulty(layer):
    note(os.getpid())
    weight = layer.dequantize()

    def call(x):
        if len(x) in FAULTS:
            print(f"about to multiply {len(x)} rows")
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # writing a core file could outlast the timeout
            FAULTS[len(x)]()
        return x @ weight.T

    return call
"""
SELECTION = "--shape=mlp_down", "--hot", "-k", "faulty"


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "pids").mkdir()
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return f"--kernel-file={tmp_path / 'faulty.py'}"


def survivors(tmp_path):
    return [path.name for path in (tmp_path / "pids").iterdir() if is_running(path.name)]


def test_each_way_to_die_fails_one_case_by_name_and_the_rest_are_saved(suite, faulty, tmp_path):
    options = "--case-timeout=5", "--benchmark-save=x", f"--junitxml={tmp_path / 'junit.xml'}"
    outcome = suite(faulty, *SELECTION, "--batch=1,21,22,23,24,25,26,8", *options)
    assert (outcome.code, "6 failed, 2 passed" in outcome.output) == (1, True), outcome.output
    failures = ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")
    said = {int(case.get("name").split("-")[4][1:]): case[0].text for case in failures}
    causes = ["SIGSEGV", "SIGABRT", "died with status 0", "when memory runs out", "no answer in 5", "ZeroDivisionError"]
    for batch, cause in enumerate(causes, 21):
        assert cause in said[batch]
        assert batch == 26 or f"about to multiply {batch} rows" in said[batch]
    assert all("faulty.py" in said[batch] for batch in (21, 22, 25, 26))
    run = read_run(next(tmp_path.glob("baselines/*/0001_x.json")))
    assert ([record.kernel.M for record in run.records], len(run.failures)) == ([1, 8], 6)
    assert run.machine_info.backends["outside"]["torch"] == torch.__version__
    wait_until(lambda: not survivors(tmp_path))  # a killed process needs a core to end


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_run_is_kept_as_history_and_leaves_no_process(faulty, tmp_path, number):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    options = [f"--model={model}", f"--benchmark-storage={tmp_path / 'saved'}", f"--junitxml={tmp_path / 'junit.xml'}"]
    arguments = ["bench/test_kernels.py", faulty, *SELECTION, "--batch=1,25,8", "--benchmark-save=x", *options]
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_XDIST_WORKER"}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as run:
        try:
            wait_until((tmp_path / "stuck").exists)
        finally:
            run.send_signal(number)
    assert run.returncode != 0
    wait_until(lambda: not survivors(tmp_path))
    if number != signal.SIGKILL:
        (path,) = tmp_path.glob("saved/**/*.json")
        assert (path.parent.name, [record.kernel.M for record in read_run(path).records]) == ("history", [1])
        assert (tmp_path / "junit.xml").exists()
        with pytest.raises(InputError, match="was interrupted, so it is no baseline"):
            Baseline([read_run(path)])


@pytest.mark.slow
def test_ab_survives_a_crash_and_a_hang(command, faulty, tmp_path):
    model, path = write_json(tmp_path / "tiny.json", TINY_LLAMA), tmp_path / "faulty.py"
    options = f"--model={model}", "--batch=21,25,1", "--case-timeout=5", "--least-effect=300%", "--json"
    outcome = command("-m", "quantbench", "ab", path, path, *SELECTION, *options)
    crashed, hung, sound = json.loads(outcome.output[outcome.output.index("{") :])["cases"]
    assert ("SIGSEGV" in crashed["complaint"], "no answer in 5 s" in hung["complaint"]) == (True, True)
    assert (outcome.code, "ratio" in sound) == (1, True)
    wait_until(lambda: not survivors(tmp_path))


def test_a_file_that_exits_as_it_is_imported_is_refused(suite, tmp_path):
    (tmp_path / "exits.py").write_text("import os\nos._exit(0)")
    assert "died with status 0" in suite(f"--kernel-file={tmp_path / 'exits.py'}").error_line()


def test_a_debugger_stops_in_the_kernels_own_frame(suite, faulty):
    outcome = suite(faulty, *SELECTION, "--batch=26", "--pdb", typed="up\np len(x), weight.shape\nquit\n")
    assert "(26, torch.Size([256, 256]))" in outcome.output


MEDDLING = """
import os, threading, torch, quantbench

declared = quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32)
os.environ["SET_BY_THE_FILE"] = "1"

def state():
    return torch.backends.mkldnn.enabled, torch.get_default_dtype(), torch.backends.cuda.matmul.allow_tf32

def spin():
    while True:
        pass

def right(layer, expected):
    weight = layer.dequantize()

    def call(x):
        assert (state(), torch.get_num_threads(), os.environ["SET_BY_THE_FILE"]) == (expected, 1, "1")
        return x @ weight.T

    return call

@declared
def probe_meddles(layer):
    torch.backends.mkldnn.enabled = False
    torch.set_default_dtype(torch.float64)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_num_threads(2)
    return right(layer, state())

@declared
def probe_innocent(layer):
    return right(layer, (True, torch.float32, False))

@declared
def probe_spins(layer):
    threading.Thread(target=spin, name="spinning", daemon=True).start()
    raise quantbench.Unsupported("it only spins")

@declared
def probe_alone(layer):
    assert "spinning" not in [thread.name for thread in threading.enumerate()]
    return right(layer, (True, torch.float32, False))

@declared
def probe_patches(layer):
    torch.nn.functional.linear = lambda x, weight: x @ weight.T * 2
    return right(layer, (True, torch.float32, False))
"""


def test_what_one_kernel_changes_holds_for_it_alone(suite, tmp_path):
    (tmp_path / "meddling.py").write_text(MEDDLING)
    selection = "--shape=mlp_down", "--batch=1,8", "--format=int4,dense", "-k", "probe or fp32", "--benchmark-disable"
    outcome = suite(f"--kernel-file={tmp_path / 'meddling.py'}", "--allow-unchecked", *selection)
    assert "10 passed, 2 skipped" in outcome.output, outcome.output
    assert "torch_dense_fp32 failed after probe_alone, probe_patches had run in its process" in outcome.error_line()


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: torch.set_default_device("meta"),
        lambda: torch.set_flush_denormal(True),
        lambda: torch.use_deterministic_algorithms(True),
        lambda: torch.set_autocast_enabled("cpu", True),
        lambda: os.environ.pop("PATH"),
        lambda: os.chdir(Path.cwd().parent),
    ],
)
def test_a_setting_is_undone_and_comes_back_for_its_owner(change):
    before, own = _read_all(), OwnSettings()
    with own.applied():
        change()
        changed = _read_all()
    assert _read_all() == before != changed
    with own.applied():
        assert _read_all() == changed


USERS_TESTS = """
def test_mine(case, timed):
    with timed(case) as kernel:
        kernel.check_before_timing()
        kernel.time()
        assert len(kernel.measurement.samples) >= 5
        kernel.check_after_timing()

def test_plain(benchmark, tp_shard):
    benchmark.extra_info.update(note="mine", dtype=__import__("torch").bfloat16)
    benchmark(tp_shard("mlp_down", "int4", 1, 2).dequantize)
"""


def test_a_users_own_tests_keep_their_fixtures(command, tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    options = (
        f"--model={model}",
        "--shape=mlp_down",
        "--batch=1",
        "--hot",
        "-k",
        "fp32 or plain",
        "--benchmark-json=out",
    )
    outcome = command("-m", "quantbench", "run", "test_mine.py", *options, cwd=tmp_path)
    assert outcome.code == 0, outcome.output
    mine, plain = read_run(tmp_path / "out").records
    assert (mine.kernel.kernel, plain.extra_info()["note"]) == ("torch_dense_fp32", "mine")
    assert plain.conditions.dtype == "torch.bfloat16"
