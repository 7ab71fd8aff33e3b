"""Verdicts on work, and saved runs that hold it. The counts here are made up, except those in fixtures/runs."""

import csv
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from quantbench import InputError
from quantbench.cli import app
from quantbench.results.gate.baseline import Baseline, counted_cases
from quantbench.results.gate.comparison import compare_runs
from quantbench.results.gate.limits import Tolerances
from quantbench.results.gate.storage import Destinations
from quantbench.results.gate.timeline import Timeline
from quantbench.results.gate.work_judge import WorkJudge, compare_work
from quantbench.results.run import Run
from quantbench.results.saved_run import read_run, write_run
from quantbench.results.work import LineWork, OperatorWork, WorkTotals
from support.samples import ROOT

SAMPLE = ROOT / "fixtures" / "runs" / "counted.json"
(CASE,) = read_run(SAMPLE).counted
TIMED = read_run(ROOT / "baselines/sm90-nvidia-h100-80gb-hbm3/0002_cuda.json").records[0]
PRODUCT = {"mm": OperatorWork(calls=1, tensor_bytes=10**6)}


def call(*totals, **fields):
    return replace(CASE.call, work=WorkTotals(*totals), **{"lines": [], **fields})


def run_of(day, *totals, **fields):
    return Run(f"2026-01-{day:02}", counted=[replace(CASE, call=call(*totals, **fields))], source=f"{day}.json")


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments))).stdout


@pytest.mark.parametrize(
    ("totals", "outcome"),
    [
        ((1050, 1000, 0, 1), "same work"),
        ((1051, 1000, 0, 1), "more work"),
        ((900, 1000, 0, 1), "less work"),
        ((500, 1100, 0, 1), "more work"),
        ((1000, 1000, 1, 1), "more work"),
        ((1000, 1000, 0, 2), "more work"),
    ],
)
def test_each_count_is_held_to_the_limit_alone(totals, outcome):
    assert compare_work(call(1000, 1000, 0, 1), call(*totals), 0.05, "the base").outcome == outcome


@pytest.mark.parametrize(
    ("change", "grown"),
    [
        ({"cudaMemset": OperatorWork(1, 4)}, ["+4 bytes and +1 call in cudaMemset"]),
        ({"mm": OperatorWork(3, 10**6)}, ["+0 bytes and +2 calls in mm"]),
        ({"mm": OperatorWork(1, 2 * 10**6)}, ["+1,000,000 bytes and +0 calls in mm"]),
        ({"mm": OperatorWork(1, 10**6 + 4)}, []),
    ],
)
def test_a_small_operator_cannot_hide_behind_a_large_one(change, grown):
    base, head = (call(1000, 0, 0, 1, torch_operators=operators) for operators in (PRODUCT, PRODUCT | change))
    verdict = compare_work(base, head, 0.05, "the base")
    assert (verdict.has_failed, verdict.grown) == (bool(grown), grown)


def grown_lines(base, head):
    calls = (
        call(sum(line[3] for line in own), 0, 0, 1, lines=[LineWork(*line, 0, 0) for line in own])
        for own in (base, head)
    )
    return compare_work(*calls, 0.05, "the base").grown


def test_a_line_that_moved_or_whose_file_was_renamed_did_not_grow():
    base = [("old.py", 3, "load", 500), ("old.py", 4, "dot", 100), ("a.cuh", 1, "dot", 7)]
    head = [("new.py", 8, "load", 200), ("new.py", 9, "load", 300), ("new.py", 4, "dot", 250), ("a.cuh", 2, "dot", 7)]
    assert grown_lines(base, head) == ["+150 instructions at new.py:4: dot"]


def test_a_line_that_was_edited_or_went_to_another_file_shows_only_its_growth():
    kept = ("a.cuh", 1, "return y;", 10)
    base = [kept, ("a.cuh", 2, "decode(word);", 900), ("k.cu", 5, "x += m * 256;", 800), ("k.cu", 6, "sum(4);", 400)]
    head = [kept, ("b.cuh", 7, "decode(word);", 900), ("k.cu", 5, "x += m * BYTES;", 800), ("k.cu", 6, "sum(5);", 500)]
    assert grown_lines(base, [*head, ("k.cu", 7, "prefetch(w);", 200)]) == [
        "+200 instructions at k.cu:7: prefetch(w);",
        "+100 instructions at k.cu:6: sum(5);",
    ]


def test_the_newest_baseline_of_the_same_compiler_is_used_with_the_users_limit():
    runs = [run_of(day, 100 * day, 0, 0, 1, compilers={"NVRTC": version}) for day, version in ((1, "a"), (2, "b"))]

    def outcome(compilers, **limits):
        judge = WorkJudge(Baseline(runs, counted_cases), Tolerances(limits))
        return judge.judge(replace(CASE, call=call(200, 0, 0, 1, compilers=compilers))).outcome

    assert [outcome({"NVRTC": version}) for version in "abc"] == ["more work", "same work", "incomparable"]
    assert outcome({"Triton": "c"}) == outcome({"NVRTC": "a"}, M1=1.0) == "same work"


def test_the_build_of_torch_matters_only_if_both_sides_use_its_operators():
    plain, on_cpu, on_cuda = (
        replace(CASE, call=call(1, 1, 1, 1, torch_operators=operators, torch_build=build))
        for operators, build in (({}, "CPU"), (PRODUCT, "CPU"), (PRODUCT, "CUDA"))
    )
    assert (plain.differences(on_cuda), on_cpu.differences(on_cuda)) == ("", "torch's build CPU there and CUDA here")


def test_work_and_times_are_accepted_in_folders_of_their_own(tmp_path):
    saved, _ = Destinations(tmp_path, "x", None, None).save(Run(records=[TIMED], counted=[CASE]), "cpu")
    kept = {path.parent.name: (len(read_run(path).records), read_run(path).counted) for path in saved}
    assert kept == {"sm90-nvidia-h100-80gb-hbm3": (1, []), "sm120-simulated": (0, [CASE])}


def test_work_is_no_stand_in_for_a_baselines_times(tmp_path):
    base = write_run(tmp_path / "a.json", replace(run_of(1, 1, 1, 1, 1), records=[replace(TIMED, name=CASE.name)]))
    comparison = compare_runs(base, write_run(tmp_path / "b.json", run_of(2, 1, 1, 1, 1)))
    assert (comparison.has_failed, comparison.failures) == (True, {CASE.name: "lost"})


def test_a_report_judges_the_newest_work_against_the_oldest_and_shows_no_time(tmp_path):
    for day, instructions in ((1, 1000), (2, 1040), (3, 1080)):
        write_run(tmp_path / f"{day}.json", run_of(day, instructions, 64, 0, 1))
    assert printed("report", "--markdown", tmp_path).startswith("### Kernels: 1 with more work")
    assert "Work of one call on a simulated sm120" in printed("report", tmp_path)
    (row,) = csv.DictReader(printed("report", "--csv", tmp_path).splitlines())
    assert (row["seconds"], row["ratio"], row["instructions"], row["outcome"]) == ("", "", "1080", "more work")


def test_the_work_of_a_case_that_has_since_failed_is_not_shown():
    assert Timeline([run_of(1, 1, 1, 1, 1), Run("2026-02-01", failures={CASE.name: "failed"})]).counted == []


def test_a_gone_case_is_put_right_by_a_later_run_of_the_same_cases():
    lacking = replace(run_of(1, 1, 1, 1, 1), failures={"other": "lost"}, gone=["other"])
    assert (Timeline([lacking]).failures, Timeline([lacking, run_of(2, 1, 1, 1, 1)]).failures) == (
        {"other": "lost"},
        {},
    )


@pytest.mark.parametrize("damage", [{"work": {"instructions": -1}}, {"lines": [[1]]}, {"name": None}])
def test_damaged_work_is_refused_by_its_field(tmp_path, damage):
    stored = json.loads(SAMPLE.read_text())
    stored["counted"][0] |= damage
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"in case 1, (instructions|lines|name) "):
        read_run(tmp_path / "run.json")
