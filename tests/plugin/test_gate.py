"""The gate, through real pytest runs. Stored times are edited, so no verdict here depends on the machine's speed."""

import json
import socket
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from quantbench import InputError
from quantbench.cli import app
from quantbench.files.saving import require_writable_file
from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.gone import accepted_baseline, gone_cases
from quantbench.results.run import Run
from quantbench.results.scope import RunScope
from support.samples import ROOT

KERNELS = """
import os, torch, quantbench

sizes = []

def mine(layer):
    if os.environ.get("FAULT") == "skips":
        raise quantbench.Unsupported("lost its library")
    if os.environ.get("FAULT") == "raises":
        open(__file__ + ".missing")
    weight, calls = layer.dequantize(), []
    if os.environ.get("CORES") == "taken":  # a fake of a scheduler that never runs both threads at once
        from quantbench.runner.timing import stopwatch, timers
        stopwatch.is_disturbed, timers._PATIENCE_SECONDS = lambda *_: sizes[-1] == 8, 0

    def call(x):
        calls.append(len(x) == 8), sizes.append(len(x))
        is_wrong = os.environ.get("FAULT") == "late" and len(x) == 8 and sum(calls) > 5
        return x @ weight.T * (2 if is_wrong or os.environ.get("FAULT") == "wrong" else 1)

    return call

mine.__name__ = os.environ.get("NAME", "mine")
accumulate = os.environ.get("ACCUMULATE", "float32")
quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32, accumulate=accumulate)(mine)
"""
CASE = "test_linear[cpu-tiny-tp2-mlp_down-M{}-int4-mine]"


class Project:
    def __init__(self, suite, folder):
        self._suite, self.storage = suite, folder / "baselines"
        self._kernels = folder / "kernels.py"
        self._kernels.write_text(KERNELS)

    def run(self, *arguments, batch="1,8", keyword="mine", **variables):
        selection = [f"--kernel-file={self._kernels}", "--shape=mlp_down", f"--batch={batch}", "-k", keyword]
        return self._suite(*selection, "--benchmark-max-time=0", "--in-process", *arguments, **variables)

    def saved(self, pattern="*/*.json"):
        return sorted(self.storage.glob(pattern))

    def accept(self, run, name, seconds_by_batch, device=None):
        """Store `run` as if its cases had taken these times."""
        records = [json.loads(json.dumps(r)) for r in run["benchmarks"] if r["extra_info"]["M"] in seconds_by_batch]
        for record in records:
            record["stats"] |= dict.fromkeys(
                ["min", "max", "mean", "median"], seconds_by_batch[record["extra_info"]["M"]]
            )
            record["extra_info"]["device"] = device or record["extra_info"]["device"]
        path = self.storage / records[0]["extra_info"]["device"] / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run | {"benchmarks": records}))
        return path


EASY, UNBEATABLE = 100.0, 1e-9
_first_run = {}


@pytest.fixture
def project(suite, tmp_path):
    return Project(suite, tmp_path)


@pytest.fixture
def run(project):
    """What a real run saves."""
    if not _first_run:
        assert project.run("--benchmark-save=first").code == 0
        (path,) = project.saved("cpu-*/0001_first.json")
        _first_run.update(json.loads(path.read_text()))
        path.unlink()
    return _first_run


def names_in(path):
    return [record["name"] for record in json.loads(path.read_text())["benchmarks"]]


def test_a_saved_run_has_its_samples_and_no_host_or_path(run, tmp_path_factory):
    text = json.dumps(run)
    assert run["quantbench_format"] == 4
    for private in (str(ROOT), str(tmp_path_factory.getbasetemp()), f'"{socket.gethostname()}"', '"/'):
        assert private not in text
    record = run["benchmarks"][1]
    info, median = record["extra_info"], record["stats"]["median"]
    assert (record["name"], len(record["stats"]["data"])) == (CASE.format(8), 5)
    expected = {"kernel": "mine", "format": "int4", "shape": "mlp_down", "M": 8, "K": 256, "N": 256, "tp": 2}
    assert info.items() >= (expected | {"calls_per_step": 3, "timer": "cpu", "flushed": True}).items()
    assert info["gbps"] == pytest.approx((256 * 256 * (4 + 20 / 128) / 8 + 8 * 512 * 4) / median / 1e9)
    assert 0 < info["rel_error"] < 1e-6


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "wrong result before timing"), ("raises", "'kernels.py.missing'"), ("skips", "(lost its library)")],
)
def test_a_saved_run_keeps_why_each_case_failed_and_no_path(project, run, tmp_path, fault, reason):
    base, head = project.accept(run, "0001_old", {1: EASY}), tmp_path / "run.json"
    assert project.run("--benchmark-compare", f"--benchmark-json={head}", batch="1", FAULT=fault).code == 1
    assert reason in json.loads(head.read_text())["reasons"][CASE.format(1)]
    assert str(tmp_path) not in head.read_text()
    assert reason in CliRunner().invoke(app, ["compare", str(base), str(head)]).stdout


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


def as_other_case(record, **changes):
    info = record["extra_info"] | changes
    name = "test_{op}[{target}-{model}-tp{tp}-{site}-M{M}-{variant}-{kernel}]".format(**info)
    return record | {"name": name, "extra_info": info}


def test_a_case_that_is_gone_is_red_until_its_removal_is_accepted(project, run, tmp_path):
    path = project.accept(run, "0001_old", {1: EASY})
    stored = json.loads(path.read_text())
    gone = as_other_case(stored["benchmarks"][0], variant="mxfp4", format="mxfp4", scheme="mxfp4")
    path.write_text(json.dumps(stored | {"benchmarks": [*stored["benchmarks"], gone]}))

    outcome = project.run("--benchmark-compare", f"--benchmark-json={tmp_path / 'night.json'}", batch="1")
    assert "1 selected case that can no longer run" in outcome.error_line()
    assert f"in the baseline, but their format is gone:\n  {gone['name']}" in outcome.output
    comment = CliRunner().invoke(app, ["report", "--markdown", str(tmp_path / "night.json")]).stdout
    assert ("| lost |" in comment, "mine is left out" in comment) == (True, False)

    assert project.run("--benchmark-save=removed", batch="1").code == 0
    compare = ["compare", str(path), str(project.saved("*/0002_removed.json")[0])]
    assert [CliRunner().invoke(app, compare + more).exit_code for more in ([], ["--allow-unchecked"])] == [1, 0]
    assert project.run("--benchmark-compare", "--benchmark-compare-fail=median:50", batch="1").code == 0


BUILT_IN = {"kernel": "torch_old", "backend": "torch"}
OPT_IN = {"kernel": "cuda_old_overlapped", "backend": "cuda_overlapped"}


@pytest.mark.parametrize(
    ("stored", "asked", "is_selected"),
    [
        (BUILT_IN, {}, True),
        (BUILT_IN, {"keyword": "TORCH and not int8", "formats": ["int4"]}, True),
        (BUILT_IN, {"keyword": "mine"}, False),
        (BUILT_IN, {"formats": ["int8"]}, False),
        (BUILT_IN, {"node_names": [CASE.format(1)]}, False),
        (BUILT_IN, {"node_names": ["test_linear"]}, True),
        (BUILT_IN, {"deselected": ["test_linear[cpu-tiny"]}, False),
        (BUILT_IN | {"M": 16}, {}, False),
        (BUILT_IN | {"tp": 1}, {}, False),
        (BUILT_IN | {"model": "other"}, {}, False),
        (BUILT_IN | {"site": "attn_out", "shape": "attn_out"}, {}, False),
        (BUILT_IN | {"op": "moe"}, {"shapes": []}, False),
        (OPT_IN, {}, False),
        (OPT_IN, {"keyword": "overlapped"}, True),
        (BUILT_IN | {"kernel": "torch_slow"}, {}, False),
        ({"site": "gdn_out", "shape": "gdn_out"}, {}, False),
        ({"site": "gdn_out", "shape": "gdn_out"}, {"shapes": []}, True),
        ({"kernel": "second"}, {}, True),
        ({"kernel": "second"}, {"files": {}}, False),
        ({"kernel": "second"}, {"files": {"renamed.py": ["mine"]}}, True),
        ({"kernel": "second"}, {"files": {"another.py": ["theirs"]}}, False),
        ({"kernel": "second", "op": "moe"}, {"shapes": []}, True),
        ({"kernel": "second", "op": "moe"}, {"shapes": [], "operations": ["linear"]}, False),
    ],
)
def test_a_slice_answers_only_for_the_gone_cases_that_it_asked_for(run, stored, asked, is_selected):
    then = run["scope"] | {"files": {"kernels.py": ["mine", "second"]}, "named": ["torch_slow"]}
    old = Run.from_stored(run | {"scope": then, "benchmarks": [as_other_case(run["benchmarks"][0], **stored)]})
    scope = RunScope(**run["scope"] | {"keyword": ""} | asked)
    assert [case.is_selected for case in gone_cases(Baseline([old]), scope)] == [is_selected]
    assert bool(accepted_baseline([old, Run("9999", scope=scope)]).entries) != is_selected
    assert accepted_baseline([Run("0000", scope=scope), old]).entries  # it came back


def test_a_run_that_stops_early_is_not_accepted(project):
    outcome = project.run("--benchmark-save=x", "-x", batch="1,8,16", FAULT="late")
    assert "kept as history and not accepted" in outcome.error_line()
    assert (project.saved(), len(project.saved("*/history/*.json"))) == ([], 1)


def test_a_run_that_stops_early_goes_beside_the_finished_json(project, run, tmp_path):
    (tmp_path / "out.json").write_text(json.dumps(run))
    outcome = project.run(f"--benchmark-json={tmp_path / 'out.json'}", "-x", batch="1,8,16", FAULT="late")
    assert f"What was measured is in {tmp_path / 'out.partial.json'}" in outcome.output
    assert json.loads((tmp_path / "out.json").read_text()) == run
    assert names_in(tmp_path / "out.partial.json") == [CASE.format(1)]


def test_a_saved_run_is_never_overwritten_by_the_json_option(project, run):
    path = project.accept(run, "0001_old", {1: EASY})
    assert "would be taken for a baseline" in project.run(f"--benchmark-json={path}").error_line()
    with pytest.raises(InputError, match="is a stored run"):
        require_writable_file(path)  # as every other command's --save does


def test_a_case_that_now_skips_fails(project, run):
    project.accept(run, "0001_old", {1: EASY})
    outcome = project.run("--benchmark-compare", FAULT="skips")
    assert outcome.code == 1
    assert "the baseline has this case, and it now skips (lost its library)" in outcome.output
    assert "1 failed, 1 skipped" in outcome.output


def test_a_case_that_goes_wrong_during_timing_is_never_saved(project, tmp_path):
    outcome = project.run("--benchmark-save=x", f"--benchmark-json={tmp_path / 'out.json'}", FAULT="late")
    assert outcome.code == 1
    assert "wrong result while being timed" in outcome.output
    assert names_in(project.saved()[0]) == names_in(tmp_path / "out.json") == [CASE.format(1)]
    assert json.loads(project.saved()[0].read_text())["failures"] == {CASE.format(8): "failed"}


def test_a_run_in_which_every_case_failed_replaces_the_last_good_file_and_is_no_baseline(project, tmp_path):
    project.run("--benchmark-save=x", f"--benchmark-json={tmp_path / 'out.json'}", batch="8", FAULT="wrong")
    assert json.loads((tmp_path / "out.json").read_text())["failures"] == {CASE.format(8): "failed"}
    assert not project.saved()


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


def test_a_run_that_cannot_be_saved_is_red_and_is_kept_elsewhere(project, run, tmp_path):
    project.storage.mkdir(exist_ok=True)
    folder = project.storage / run["benchmarks"][0]["extra_info"]["device"]
    folder.mkdir(exist_ok=True)
    (folder / "history").write_text("a file, where the folder should be")
    line = project.run("--benchmark-autosave", batch="1", TMPDIR=str(tmp_path)).error_line()
    assert "could not save" in line
    assert names_in(Path(line.partition("This run is kept in ")[2])) == [CASE.format(1)]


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
