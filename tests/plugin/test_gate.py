"""The gate, through real pytest runs. Stored times are edited, so no verdict here depends on the machine's speed."""

import json
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from support.gate_project import CASE, EASY, UNBEATABLE, names_in

pytest_plugins = ["support.gate_fixtures"]


def test_a_case_whose_threads_never_had_their_cores_has_no_time_and_does_not_fail(project, run, tmp_path):
    base, head = project.accept(run, "0001_old", {1: EASY, 8: UNBEATABLE}), tmp_path / "run.json"
    outcome = project.run("--benchmark-compare", f"--benchmark-json={head}", CORES="taken")
    assert (outcome.code, "other processes left 1 case with no time" in outcome.output) == (0, True)
    assert (names_in(head), json.loads(head.read_text())["disturbed"]) == ([CASE.format(1)], [CASE.format(8)])
    assert CliRunner().invoke(app, ["compare", str(base), str(head)]).exit_code == 0
    alone = project.run("--benchmark-compare", batch="8", CORES="taken")
    assert (alone.code, "nothing was compared" in alone.output) == (1, True)


def test_a_slower_case_fails_as_a_test_and_a_partial_save_hides_nothing(project, run, tmp_path):
    project.accept(run, "0001_whole", {1: UNBEATABLE, 8: UNBEATABLE})
    project.accept(run, "0002_partial", {1: EASY})
    outcome = project.run("--benchmark-compare", "--benchmark-autosave", f"--junitxml={tmp_path / 'junit.xml'}")
    assert outcome.code == 1
    assert "2 compared, 1 slower, 0 same, 0 inconclusive, 1 faster, 0 new" in outcome.output
    assert (
        f"the baseline is stale and would hide a slowdown; accept a run with --benchmark-save:\n  {CASE.format(1)}"
        in outcome.output
    )
    failed = {
        case.get("name"): case[0].text for case in ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")
    }
    assert list(failed) == [CASE.format(8)]
    assert "slower than 0001_whole.json" in failed[CASE.format(8)]
    assert (len(project.saved()), len(project.saved("*/history/*.json"))) == (2, 1)


def test_a_deliberate_slowdown_can_be_accepted(project, run):
    project.accept(run, "0001_old", {1: UNBEATABLE})
    assert project.run("--benchmark-compare", "--benchmark-save=slower", batch="1").code == 1
    assert names_in(project.saved("*/0002_slower.json")[0]) == [CASE.format(1)]


def test_new_cases_are_listed_and_a_changed_machine_is_named(project, run):
    path = project.accept(run, "0001_old", {1: EASY})
    stored = json.loads(path.read_text())
    stored["machine_info"]["packages"]["torch"] = "2.0.0"
    for record in stored["benchmarks"]:
        record["extra_info"] |= {"waited": 0.39, "waits_left_out": None}  # as format 2 has it
    path.write_text(json.dumps(stored), encoding="utf-8-sig")
    outcome = project.run("--benchmark-compare")
    assert outcome.code == 0
    assert f"new, and so not gated:\n  {CASE.format(8)}" in outcome.output
    assert "since 0001_old.json: torch went from 2.0.0 to" in outcome.output
    assert "the baseline 0001_old.json was taken on a busy machine" in outcome.output


def test_a_case_that_now_skips_fails(project, run):
    project.accept(run, "0001_old", {1: EASY})
    outcome = project.run("--benchmark-compare", FAULT="skips")
    assert outcome.code == 1
    assert "the baseline has this case, and it now skips (lost its library)" in outcome.output
    assert "1 failed, 1 skipped" in outcome.output


def test_compare_gives_the_gates_own_verdicts_and_a_damaged_history_file_stops_neither(project, run):
    accepted = project.accept(run, "0001_old", {1: run["benchmarks"][0]["stats"]["median"], 8: UNBEATABLE})
    for night in range(1, 6):
        seconds = {1: night * 1e-4, 8: UNBEATABLE * (1 + night % 2 / 20)}
        project.accept(run | {"datetime": f"2020-01-0{night}"}, f"history/000{night}_night", seconds)
    (accepted.parent / "history" / "0006_cut.json").write_text('{"quantbench_format": 1, "bench')
    (project.storage / "limits.toml").write_text('"M1-" = "900%"')
    assert "left out of the history" in project.run("--benchmark-compare", "--benchmark-autosave").output

    (latest,) = project.saved("*/history/0007_*.json")
    online = [{"name": r["name"], **r["extra_info"]["verdict"]} for r in json.loads(latest.read_text())["benchmarks"]]
    offline = CliRunner().invoke(app, ["compare", str(accepted), str(latest), "--json"])
    assert offline.exit_code == 1
    assert json.loads(offline.stdout)["cases"] == online
    assert [(verdict["history"], verdict["limit"] == 10) for verdict in online] == [(5, True), (5, False)]


def test_an_explicit_limit_and_an_explicit_run_are_honoured(project, run):
    project.accept(run, "0001_old", {1: UNBEATABLE})
    project.accept(run, "0002_new", {1: EASY})
    assert project.run("--benchmark-compare=1", "--benchmark-compare-fail=median:50", batch="1").code == 0
    outcome = project.run("--benchmark-compare=old", "--benchmark-compare-fail=min:10%", batch="1")
    assert outcome.code == 1
    assert "Field 'min' has failed" in outcome.output


def test_history_and_other_devices_are_no_baseline(project, run):
    project.accept(run, "history/0001_night", {1: EASY})
    other = project.accept(run, "0001_old", {1: EASY}, device="sm90-other")
    line = project.run("--benchmark-compare").error_line()
    assert "no baseline for cpu-" in line
    assert "only for other devices: sm90-other" in line
    assert "device sm90-other there and cpu-" in project.run(f"--benchmark-compare={other}").error_line()


def test_a_first_night_saves_its_run_and_is_still_red(project):
    assert "no baseline" in project.run("--benchmark-compare", "--benchmark-autosave").error_line()
    assert len(project.saved("*/history/*.json")) == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {"ACCUMULATE": "split"}, "accumulate float32 there and split here"),
        (["--hot"], {}, "cache cold there and hot here"),
        ([], {"NAME": "mine_renamed"}, "all new"),
        (["-n", "2"], {}, "timed CPU cases would disturb each other"),
        (["--benchmark-disable"], {}, "nothing to compare"),
        (["-k", "no_such_case"], {}, "nothing was compared"),
        (["bench/test_sharding.py"], {}, "was taken as the name of a baseline"),
    ],
)
def test_a_gate_that_compared_nothing_is_never_green(project, run, arguments, variables, message):
    project.accept(run, "0001_old", {1: EASY, 8: EASY})
    assert message in project.run("--benchmark-compare", *arguments, **variables).error_line()


def test_a_lost_gpu_is_red_even_when_the_cpu_cases_pass(project, run):
    project.accept(run, "0001_old", {1: EASY, 8: EASY})
    outcome = project.run("--benchmark-compare", "-m", "cpu or sm120", keyword="mine or cublas")
    assert "no sm120 GPU" in outcome.error_line()
    assert "2 compared, 0 slower" in outcome.output
