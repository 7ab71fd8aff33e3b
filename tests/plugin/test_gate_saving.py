"""What a real pytest run saves, and what it leaves alone when it fails or stops early."""

import json
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quantbench import InputError
from quantbench.cli import app
from quantbench.files.saving import require_writable_file
from support.gate_project import CASE, EASY, names_in
from support.samples import ROOT

pytest_plugins = ["support.gate_fixtures"]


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


def test_a_run_that_cannot_be_saved_is_red_and_is_kept_elsewhere(project, run, tmp_path):
    project.storage.mkdir(exist_ok=True)
    folder = project.storage / run["benchmarks"][0]["extra_info"]["device"]
    folder.mkdir(exist_ok=True)
    (folder / "history").write_text("a file, where the folder should be")
    line = project.run("--benchmark-autosave", batch="1", TMPDIR=str(tmp_path)).error_line()
    assert "could not save" in line
    assert names_in(Path(line.partition("This run is kept in ")[2])) == [CASE.format(1)]
