"""Saved runs and verdicts, without pytest around them."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantbench import InputError
from quantbench.gate.baseline import Baseline
from quantbench.gate.history import History
from quantbench.gate.limits import Limits
from quantbench.gate.runs import FORMAT_VERSION, add_run, numbered_runs, read_records, write_run
from quantbench.gate.verdict import Judge
from quantbench.report.case_table import case_tables
from quantbench.report.documents import Report
from quantbench.report.results import kernel_results
from quantbench.report.saved_runs import SavedRuns
from quantbench.report.step_table import step_tables
from quantbench.saving import unfinished_saves
from samples import ROOT, write_json

SAMPLES = ROOT / "fixtures" / "runs"


def record(seconds, **conditions):
    stats = dict.fromkeys(["min", "max", "mean", "median"], seconds) | {"stddev": 0, "iqr": 0}
    return {"name": "case", "stats": stats, "extra_info": conditions}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(version):
    path = SAMPLES / f"format{version}.json"
    records = read_records(path)
    assert records == json.loads(path.read_text())["benchmarks"]
    results = kernel_results(records)
    assert "torch_int4" in "\n".join(case_tables(results) + step_tables(results))
    assert Judge(Baseline([path]), History([]), Limits()).judge(records[0]).ratio == 1


def test_a_compared_run_opens_with_its_verdicts_and_the_machines_state():
    path = SAMPLES / "format1-compared.json"
    assert [case["outcome"] for case in json.loads(Report(SavedRuns([path]), None).render("json"))["cases"]].count(
        "slower"
    ) == 1
    record = read_records(path)[0]
    record["extra_info"]["yardsticks"] = {
        name: 1.5 * seconds for name, seconds in record["extra_info"]["yardsticks"].items()
    }
    assert Judge(Baseline([path]), History([]), Limits()).judge(record).machine == pytest.approx(1.5)


def test_pytest_benchmarks_own_command_reads_our_files(command, tmp_path):
    outcome = command("-m", "pytest_benchmark", "compare", SAMPLES / "format1.json", cwd=tmp_path)
    assert outcome.code == 0
    assert "torch_int4" in outcome.output


def test_each_timer_mode_keeps_its_own_baseline(tmp_path):
    for name, stored in {"cold": record(2.0, cache="cold"), "hot": record(1.0, cache="hot")}.items():
        add_run(tmp_path, name, {"benchmarks": [stored]})
    baseline = Baseline(numbered_runs(tmp_path))
    assert baseline.find("case", {"cache": "cold"}).source == "0001_cold.json"
    assert Judge(baseline, History([]), Limits()).judge(record(1.0, cache="cold", threads=2)).outcome == "incomparable"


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
        ({"quantbench_format": 1, "benchmarks": [record(1, waited="no")]}, "damaged case"),
        ([], "does not hold a JSON object"),
    ],
)
def test_a_damaged_baseline_is_refused_not_passed_over(tmp_path, run, message):
    with pytest.raises(InputError, match=message):
        read_records(write_json(tmp_path / "0001_x.json", run))


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_run(tmp_path / "run.json", {"benchmarks": [record(1.0)]})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space left on device"):
        write_run(tmp_path / "run.json", {"benchmarks": []})
    assert [read_records(path) for path in tmp_path.iterdir()] == [[record(1.0)]]


def test_a_save_writes_through_a_link_and_never_replaces_a_pipe(tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    write_run(tmp_path / "link.json", {"benchmarks": []})
    assert read_records(tmp_path / "real.json") == []
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a device or a pipe"):
        write_run(tmp_path / "pipe", {"benchmarks": []})


SAVE = """
import os, signal, sys
from pathlib import Path
from quantbench.gate.records import make_record
from quantbench.gate.runs import add_run

if sys.argv[2] == "killed":
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
for seconds in sys.argv[3:]:
    add_run(Path(sys.argv[1]), sys.argv[2], {"benchmarks": [make_record("case", [float(seconds)], {})]})
"""


def test_processes_that_save_at_once_each_get_a_number(command, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda first: command("-c", SAVE, tmp_path, "same", *range(first, first + 40)), (1, 41)))
    assert sorted(read_records(path)[0]["stats"]["min"] for path in numbered_runs(tmp_path)) == list(range(1, 81))


def test_a_kill_during_a_save_leaves_the_old_runs_and_no_lock_and_is_reported(command, tmp_path):
    first = add_run(tmp_path, "first", {"benchmarks": [record(1.0)]})
    assert command("-c", SAVE, tmp_path, "killed", 2).code == -9
    assert numbered_runs(tmp_path) == [first]
    assert add_run(tmp_path, "next", {"benchmarks": [record(3.0)]}).name == "0002_next.json"
    (line,) = unfinished_saves(tmp_path)
    assert "a save was cut short" in line
