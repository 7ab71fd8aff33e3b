"""Saved runs and verdicts, without pytest around them."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantbench import InputError
from quantbench.gate.baseline import Baseline, Entry
from quantbench.gate.runs import FORMAT_VERSION, add_run, numbered_runs, read_records, write_run
from quantbench.gate.verdict import judge
from quantbench.report.case_table import case_tables
from quantbench.report.results import kernel_results
from quantbench.report.step_table import step_tables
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
    assert "torch_int4" in "\n".join(case_tables(results, {}) + step_tables(results))
    first = records[0]
    assert judge(first["stats"], first["extra_info"], Baseline([path]).find(first["name"], {}), []).ratio == 1


def test_pytest_benchmarks_own_command_reads_our_files(command, tmp_path):
    outcome = command("-m", "pytest_benchmark", "compare", SAMPLES / "format1.json", cwd=tmp_path)
    assert outcome.code == 0
    assert "torch_int4" in outcome.output


@pytest.mark.parametrize(
    ("ratio", "outcome"), [(0.3, "passed"), (1, "passed"), (1.7, "passed"), (1.8, "slower"), (3, "slower")]
)
def test_the_default_limit(ratio, outcome):
    assert judge(record(ratio)["stats"], {}, Entry(record(1.0), "base"), []).outcome == outcome


@pytest.mark.parametrize(
    ("ratio", "machine", "outcome"),
    [(1.9, 1.4, "passed"), (3, 9.0, "slower"), (1.6, 0.6, "slower"), (1, 0.1, "passed")],
)
def test_the_limit_follows_the_machines_speed_but_never_excuses_three_times(ratio, machine, outcome):
    entry = Entry(record(1.0, yardstick_seconds=1.0), "base")
    assert judge(record(ratio)["stats"], {"yardstick_seconds": machine}, entry, []).outcome == outcome


def test_each_timer_mode_keeps_its_own_baseline(tmp_path):
    for name, stored in {"cold": record(2.0, cache="cold"), "hot": record(1.0, cache="hot")}.items():
        add_run(tmp_path, name, {"benchmarks": [stored]})
    baseline = Baseline(numbered_runs(tmp_path))
    assert baseline.find("case", {"cache": "cold"}).source == "0001_cold.json"
    conditions = {"cache": "cold", "threads": 2}
    assert judge(record(1.0)["stats"], conditions, baseline.find("case", conditions), []).outcome == "incomparable"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"benchmarks": []}, "not saved by quantbench"),
        ({"quantbench_format": 99, "benchmarks": []}, "upgrade"),
        ({"quantbench_format": 1, "benchmarks": [{"name": "case"}]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(float("nan"))]}, "damaged case"),
        ({"quantbench_format": 1, "benchmarks": [record(0)]}, "damaged case"),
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


def test_runs_that_save_at_once_each_get_a_number(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: add_run(tmp_path, "same", {"benchmarks": [record(i + 1)]}), range(16)))
    assert sorted(read_records(path)[0]["stats"]["min"] for path in numbered_runs(tmp_path)) == list(range(1, 17))
