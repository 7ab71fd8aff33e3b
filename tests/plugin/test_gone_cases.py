"""A case that the baseline has, and that can no longer run."""

import json

import pytest
from typer.testing import CliRunner

from quantbench.cli import app
from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.gone import accepted_baseline, gone_cases
from quantbench.results.run import Run
from quantbench.results.scope import RunScope
from support.gate_project import CASE, EASY

pytest_plugins = ["support.gate_fixtures"]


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
