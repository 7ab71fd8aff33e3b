"""Saved runs and verdicts, without pytest around them."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantbench import InputError
from quantbench.files.saving import unfinished_saves
from quantbench.report.documents import Report
from quantbench.results.conditions import Conditions
from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.history import History
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import Tolerances
from quantbench.results.gate.timeline import Timeline
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import RUN_FILE, add_run, numbered_runs, read_run, write_run
from support.samples import ROOT, read_records, write_json

SAMPLES = ROOT / "fixtures" / "runs"


def record(seconds, **conditions):
    stats = dict.fromkeys(["min", "max", "mean", "median"], seconds) | {"stddev": 0, "iqr": 0}
    return {"name": "case", "stats": stats, "extra_info": conditions}


def run_of(*stored):
    return Run.of(map(Record.from_stored, stored))


def judge_of(*paths):
    return Judge(Baseline(map(read_run, paths)), History([]), Tolerances())


@pytest.mark.parametrize("version", range(1, RUN_FILE.version + 1))
def test_every_released_format_opens_whole(version):
    path = SAMPLES / f"format{version}.json"
    run = read_run(path)
    for opened, stored in zip(run.records, json.loads(path.read_text())["benchmarks"], strict=True):
        again = opened.as_stored()
        assert again.pop("extra_info").items() >= stored.pop("extra_info").items()
        assert again == stored
    assert "torch_int4" in Report(Timeline([run]), None).render("table")
    assert judge_of(path).judge(run.records[0]).ratio == 1


def test_format_1_reads_as_linear_with_float32_accumulation():
    for case in read_run(SAMPLES / "format1.json").records:
        conditions = case.conditions
        assert (conditions.op, conditions.accumulate, list(conditions.dimensions)) == ("linear", "float32", ["K", "N"])
        flop = 2 * conditions.rows * conditions.dimensions["K"] * conditions.dimensions["N"]
        assert case.kernel.tflops == pytest.approx(flop / case.seconds / 1e12)


def test_a_users_own_extra_info_opens_whatever_it_holds():
    odd = {"threads": "many", "dimensions": [1, 2], "K": [3], "dtype": {"x": 1}, "op": 5}
    assert Record.from_stored(record(1.0, **odd)).entry["extra_info"] == odd


def test_a_compared_run_opens_with_its_verdicts_and_the_machines_state():
    path = SAMPLES / "format1-compared.json"
    cases = json.loads(Report(Timeline([read_run(path)]), None).render("json"))["cases"]
    assert [case["outcome"] for case in cases].count("slower") == 1
    stored = read_records(path)[0]
    yardsticks = stored["extra_info"]["yardsticks"]
    yardsticks |= {name: 1.5 * seconds for name, seconds in yardsticks.items()}
    assert judge_of(path).judge(Record.from_stored(stored)).machine == pytest.approx(1.5)


def test_pytest_benchmarks_own_command_reads_our_files(command, tmp_path):
    outcome = command("-m", "pytest_benchmark", "compare", SAMPLES / f"format{RUN_FILE.version}.json", cwd=tmp_path)
    assert outcome.code == 0
    assert "torch_int4" in outcome.output


def test_each_timer_mode_keeps_its_own_baseline(tmp_path):
    for name, stored in {"cold": record(2.0, cache="cold"), "hot": record(1.0, cache="hot")}.items():
        add_run(tmp_path, name, run_of(stored))
    judge = judge_of(*numbered_runs(tmp_path))
    assert judge.baseline.find("case", Conditions(cache="cold")).run.source == "0001_cold.json"
    assert judge.judge(Record.from_stored(record(1.0, cache="cold", threads=2))).outcome == "incomparable"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"benchmarks": []}, "not saved by quantbench"),
        ({"quantbench_format": 99, "benchmarks": []}, "upgrade"),
        ({"quantbench_format": 1, "benchmarks": [{"name": "case"}]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(float("nan"))]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(0)]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(1, yardsticks={"vector": 0})]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(1, yardsticks=[1])]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(1, waited="no")]}, "waited is 'no', not a finite number"),
        ([], "does not hold a JSON object"),
    ],
)
def test_a_damaged_baseline_is_refused_not_passed_over(tmp_path, run, message):
    with pytest.raises(InputError, match=message):
        read_records(write_json(tmp_path / "0001_x.json", run))


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_run(tmp_path / "run.json", run_of(record(1.0)))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space left on device"):
        write_run(tmp_path / "run.json", run_of())
    assert [read_records(path) for path in tmp_path.iterdir()] == [[record(1.0)]]


def test_a_save_writes_through_a_link_and_never_replaces_a_pipe(tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    write_run(tmp_path / "link.json", run_of())
    assert read_records(tmp_path / "real.json") == []
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a device or a pipe"):
        write_run(tmp_path / "pipe", run_of())


SAVE = """
import os, signal, sys
from pathlib import Path
from quantbench.results.record import Record
from quantbench.results.saved_run import add_run
from quantbench.results.run import Run

if sys.argv[2] == "killed":
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
for seconds in sys.argv[3:]:
    add_run(Path(sys.argv[1]), sys.argv[2], Run.of([Record.from_samples("case", [float(seconds)], {})]))
"""


def test_processes_that_save_at_once_each_get_a_number(command, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda first: command("-c", SAVE, tmp_path, "same", *range(first, first + 40)), (1, 41)))
    assert sorted(read_records(path)[0]["stats"]["min"] for path in numbered_runs(tmp_path)) == list(range(1, 81))


def test_a_kill_during_a_save_leaves_the_old_runs_and_no_lock_and_is_reported(command, tmp_path):
    first = add_run(tmp_path, "first", run_of(record(1.0)))
    assert command("-c", SAVE, tmp_path, "killed", 2).code == -9
    assert numbered_runs(tmp_path) == [first]
    (line,) = unfinished_saves(tmp_path)
    assert "a save was cut short" in line
    assert add_run(tmp_path, "next", run_of(record(3.0))).name == "0002_next.json"
    assert not unfinished_saves(tmp_path)
