"""`pytest -n`. The GPUs are stand-ins, and every time here is made up."""

import json
import os
import re

import pytest

from quantbench.plugin.spreading.hardware import thread_variables
from support.samples import ROOT

SUPPORT = ROOT / "tests" / "support"
SIMULATED = (
    *("bench/test_linear.py", f"--kernel-file={SUPPORT / 'planted_cuda.py'}", "-m", "sm120", "--shape=64x30,128x62"),
    *("--batch=1,2", "-k", "(sound or unmasked or unknown_instruction) and (custom or M5-)"),
)


def summary(run, folder):
    """From the first failure on, less the seconds."""
    text = run.output[run.output.index("= FAILURES =") :].replace(str(folder), "")
    return [line for line in re.sub(r"=+ (.*) in [\d.]+s.*", r"\1", text).splitlines() if not line.startswith("[gw")]


@pytest.mark.slow
def test_simulated_cases_end_as_in_a_serial_run(outcomes_of, tmp_path):
    endings = []
    for workers in ("0", "2"):
        saved = tmp_path / "run.json"
        outcomes, run, folder = outcomes_of(
            *SIMULATED, "-n", workers, "--benchmark-save=x", f"--benchmark-json={saved}"
        )
        (figures,) = folder.glob("compiler/*.json")
        stored = json.dumps(json.loads(saved.read_text()) | {"datetime": None}).replace(str(folder), "")
        endings.append([run.code, sorted(outcomes), summary(run, folder), figures.read_text(), stored])
    for serial, spread in zip(*endings, strict=True):
        assert spread == serial
    assert run.code == 1
    for part in ("Compiled for sm120", "passed on a simulated sm120", "= skipped =", "FAILED: ", "not wholly checked"):
        assert part in run.output


WHERE = """
import os
from pathlib import Path

import pytest


def note(case):
    with Path("ran.txt").open("a") as log:
        print(os.environ["PYTEST_XDIST_WORKER"], case.problem.site.name, os.environ["OMP_NUM_THREADS"], file=log)


def test_first(case):
    note(case)
    if case.problem.site.name == os.environ.get("CRASH_IN") and case.batch == 8:
        os._exit(3)


def test_second(case):
    note(case)


@pytest.fixture(autouse=True, scope="session")
def crash_at_exit(request):
    if os.environ.get("CRASH_AT_EXIT"):
        request.config.pluginmanager.register(type("Crash", (), {"pytest_sessionfinish": lambda _: os._exit(3)})())
"""


@pytest.fixture
def spread(command, tmp_path):
    def run(source, *arguments, **variables):
        (tmp_path / "test_mine.py").write_text(source)
        variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "harness"), str(ROOT / "tests")])
        return command("-m", "quantbench", "run", "test_mine.py", "-n", "2", *arguments, cwd=tmp_path, **variables)

    return run


ONE_KERNEL = "-m", "sm120", "--format=int4", "-k", "triton_int4"


def test_a_layer_stays_on_one_worker_and_the_largest_start_first(spread, tmp_path):
    outcome = spread(WHERE, *ONE_KERNEL, OMP_NUM_THREADS="64")
    assert outcome.code == 0, outcome.output
    ran = [line.split() for line in (tmp_path / "ran.txt").read_text().splitlines()]
    assert len(ran) == 2 * 4 * len({layer for _, layer, _ in ran})
    assert len({(worker, layer) for worker, layer, _ in ran}) == len({layer for _, layer, _ in ran})
    assert {worker: layer for worker, layer, _ in reversed(ran)} in (
        {"gw0": "mlp_gate_up", "gw1": "mlp_down"},
        {"gw1": "mlp_gate_up", "gw0": "mlp_down"},
    )
    assert {int(threads) for *_, threads in ran} == {max(1, len(os.sched_getaffinity(0)) // 2)}


@pytest.mark.slow
def test_a_crash_fails_one_case_and_the_rest_still_run(spread, tmp_path):
    outcome = spread(WHERE, *ONE_KERNEL, "--shape=mlp_down,attn_out", "--benchmark-json=run.json", CRASH_IN="mlp_down")
    assert (outcome.code, "1 failed, 15 passed" in outcome.output) == (1, True), outcome.output
    saved = json.loads((tmp_path / "run.json").read_text())
    ((name, reason),) = saved["reasons"].items()
    assert ("mlp_down-M8-" in name, "crashed while running" in reason) == (True, True)
    assert "ERROR: a worker crashed" in saved["notes"][0]


def test_a_crash_after_the_last_case_is_not_green(spread):
    outcome = spread(WHERE, *ONE_KERNEL, "--shape=attn_out", "--max-worker-restart=0", CRASH_AT_EXIT="1")
    assert "8 passed" in outcome.output
    assert "a worker crashed" in outcome.error_line()


def test_stopping_at_the_first_failure_exits_1_and_accepts_nothing(spread, tmp_path):
    outcome = spread("def test_all(case):\n    assert not case\n", *ONE_KERNEL, "-x", "--benchmark-json=run.json")
    assert (outcome.code, json.loads((tmp_path / "run.json").read_text())["complete"]) == (1, False)


@pytest.mark.slow
def test_quantbench_run_spreads_the_suite_from_any_folder(command, tmp_path):
    selection = "--shape=64x32", "--format=int4", "--batch=1,2", "-k", "test_linear and decode_matmul"
    outcome = command("-m", "quantbench", "run", "-n", "2", "--benchmark-disable", *selection, cwd=tmp_path)
    assert (outcome.code, "No case failed, of 2 that ran" in outcome.output) == (0, True), outcome.output


TIMED = """
import os

import pytest

from quantbench.results.conditions import Conditions
from quantbench.results.details import CallableResult
from quantbench.results.record import Record


@pytest.mark.sm120
@pytest.mark.parametrize("size", range(1, 7))
def test_timed(gated, benchmark, size):
    benchmark.extra_info["gpu"] = os.environ["PYTEST_XDIST_WORKER"], os.environ["CUDA_VISIBLE_DEVICES"]
    seconds = size * (3e-3 if str(size) == os.environ.get("SLOWER") else 1e-3)
    gated(lambda: Record.of("", [seconds] * 9, Conditions(timer="cuda-graph"), callable=CallableResult(0)))
"""
GPUS = {"GPUS": "Other,Fake,Fake,Fake", "CUDA_VISIBLE_DEVICES": "3,1"}


@pytest.mark.slow
def test_timed_cases_get_a_gpu_each_one_saved_run_and_one_verdict(spread, tmp_path):
    first = spread(TIMED, "-p", "support.several_gpus", "--benchmark-save=first", "--benchmark-only", **GPUS)
    assert first.code == 0, first.output
    (path,) = tmp_path.glob("baselines/*/*.json")
    records = json.loads(path.read_text())["benchmarks"]
    assert [record["stats"]["median"] for record in records] == pytest.approx([size * 1e-3 for size in range(1, 7)])
    assert {tuple(record["extra_info"]["gpu"]) for record in records} == {("gw0", "3"), ("gw1", "1")}

    options = "-p", "support.several_gpus", "--benchmark-compare", "--benchmark-json=second.json"
    second = spread(TIMED, *options, SLOWER="4", **GPUS)
    assert (second.code, second.output.count("6 compared, 1 slower")) == (1, 1), second.output
    assert json.loads((tmp_path / "second.json").read_text())["bases"][0].startswith("0001_first.json")


@pytest.mark.parametrize(
    ("visible", "options", "message"),
    [
        ("1", [], "2 workers cannot time their cases on 1 GPU: use -n 1"),
        ("0,1", [], "cannot hold the times of Other and Fake"),
        ("1,2", ["--dist=each"], "drop --dist"),
        ("1,2", ["--benchmark-columns=min"], "--benchmark-columns is for pytest-benchmark's own table"),
    ],
)
def test_what_cannot_be_spread_is_refused_in_one_line(spread, visible, options, message):
    outcome = spread(TIMED, "-p", "support.several_gpus", *options, **GPUS | {"CUDA_VISIBLE_DEVICES": visible})
    assert (outcome.code, message in outcome.error_line()) == (4, True), outcome.output


@pytest.mark.parametrize(("workers", "asked", "threads"), [(4, "", "4"), (4, "2", "2"), (4, "64", "4"), (32, "", "1")])
def test_the_workers_threads_add_up_to_the_cores(monkeypatch, workers, asked, threads):
    monkeypatch.setenv("QUANTBENCH_OWN_CORES", "16")
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert thread_variables(workers)["OMP_NUM_THREADS"] == threads
