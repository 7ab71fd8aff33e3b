"""What the pull-request comment says of failures, and of cases that were only simulated."""

import shlex
import shutil
import traceback
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from quantbench.cli import app
from quantbench.report.documents import Report
from quantbench.results.failure_details import FaultLine, fault_line_in, shared_command
from quantbench.results.gate.timeline import Timeline
from quantbench.results.run import Run
from support.samples import ROOT

SUPPORT = ROOT / "tests" / "support"


def comment_on(*runs):
    for day, run in enumerate(runs, 1):
        run.datetime = f"2026-01-{day:02}"
    return Report(Timeline(runs), None).render("markdown")


def code_blocks(comment):
    return [token.content.splitlines() for token in MarkdownIt().parse(comment) if token.type == "fence"]


@pytest.mark.slow
def test_a_simulated_fault_comes_with_its_line_and_a_command_that_replays_it(command, tmp_path):
    shutil.copytree(SUPPORT / "cuda", tmp_path / "my kernels" / "cuda")
    mine = shutil.copy(SUPPORT / "planted_cuda.py", tmp_path / "my kernels")
    selection = "-m", "sm120", "--shape=64x30", "--batch=1", "-k", "test_linear and (sound or unmasked or typo)"
    command("-m", "quantbench", "run", f"--kernel-file={mine}", *selection, "--benchmark-json=pr.json", cwd=tmp_path)
    comment = CliRunner().invoke(app, ["report", "--markdown", str(tmp_path / "pr.json")]).stdout
    assert comment.startswith("### Kernels: 2 failed, 1 case right on a simulated sm120, nothing was timed\n"), comment
    assert "past the end of argument 2" in comment
    (overrun, replay), (typo, _) = code_blocks(comment)
    source = (SUPPORT / "cuda" / "gemv.cu").read_text().splitlines()
    for shown, mark in ((overrun, "w[row * k + i]"), (typo, "missing")):
        ((number, text),) = ((number, line.strip()) for number, line in enumerate(source, 1) if mark in line)
        assert shown == f"my kernels/cuda/gemv.cu:{number}: {text}"
    assert str(tmp_path) not in (tmp_path / "pr.json").read_text()
    again = command("-m", *shlex.split(replay), cwd=tmp_path)
    assert ("= 1 failed, " in again.output, "past the end of argument 2" in again.output) == (True, True)


MINE = """
import os, time, pytest, torch

@pytest.mark.parametrize("name", ["a or b"])
def test_asserts(name):
    assert name == "c"

def test_timed(checked_benchmark):
    checked_benchmark(lambda x: time.sleep(float(os.environ["PAUSE"])) or x + 1, torch.ones(4), lambda x: x + 1)
"""


@pytest.mark.slow
def test_a_slower_case_and_a_users_own_test_are_replayed_too(command, tmp_path):
    (tmp_path / "test_mine.py").write_text(MINE)
    run = "-m", "quantbench", "run", "test_mine.py", "--benchmark-max-time=0"
    command(*run, "--benchmark-save=first", cwd=tmp_path, PAUSE="0.002")
    gate = "--benchmark-compare", "--benchmark-compare-fail=median:200%"
    command(*run, *gate, "--benchmark-json=pr.json", cwd=tmp_path, PAUSE="0.1")
    comment = CliRunner().invoke(app, ["report", "--markdown", str(tmp_path / "pr.json")]).stdout
    assert "- test_timed: slower than 0001_first.json" in comment
    assert code_blocks(comment) == [
        ['test_mine.py:6: assert name == "c"', "quantbench run 'test_mine.py::test_asserts[a or b]'"],
        [f"quantbench run test_mine.py::test_timed {' '.join(gate)}"],
    ]


def test_the_line_is_the_innermost_of_the_users_own():
    try:
        shlex.split(MarkdownIt().parse(None))
    except TypeError:
        line = fault_line_in(traceback.format_exc(), ROOT)
    assert (line.file, line.text) == ("tests/report/test_comment.py", "shlex.split(MarkdownIt().parse(None))")
    died = f'it was in:\n  File "{__file__}", line 3 in inner\n  File "{__file__}", line 4 in outer'
    assert fault_line_in(died, Path("/elsewhere")) == FaultLine("test_comment.py", 3, "import shlex")


@pytest.mark.parametrize(
    "message", ["wrong result in rows 1:3", "/no/such/file.cu:3: reads", f"{ROOT}/pytest.ini:1: no"]
)
def test_a_fault_that_names_no_source_has_no_line(message):
    assert fault_line_in(message, ROOT) is None


def test_a_command_keeps_no_absolute_path():
    words = [
        "pytest",
        "--model=/home/me/models/tiny",
        "--kernel-file=/repo/a b/k.py",
        "--model=org/name",
        "/home/me/k.py",
    ]
    expected = "pytest --model=tiny '--kernel-file=a b/k.py' --model=org/name k.py"
    assert shared_command(words, Path("/repo")) == expected


def test_users_text_stays_text():
    text = "```\n# <b>*x*</b> [a](b) @octocat | ````"
    details = {"reasons": {"a": text[4:]}, "fault_lines": {"a": FaultLine(text, 1, text)}, "replays": {"a": text}}
    comment = comment_on(Run(failures={"a": "failed"}, **details))
    flat = text.replace("\n", " ")
    assert code_blocks(comment) == [[f"{flat}:1: {flat}", flat]]
    inline = [child for token in MarkdownIt().parse(comment) for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "code_inline", "softbreak"}
    assert "@octocat" in [child.content for child in inline if child.type == "code_inline"]


RIGHT = {"a": "passed", "b": "passed", "c": "refused"}


@pytest.mark.parametrize(
    ("cases", "fields", "start"),
    [
        (RIGHT, {}, ""),
        (RIGHT | {"d": "not run"}, {}, "1 could not be run, "),
        (RIGHT | {"d": "passed"}, {"failures": {"d": "failed"}}, "1 failed, "),
        (RIGHT, {"notes": ["ERROR: never checked for accuracy: c"]}, "the run failed, "),
        (RIGHT, {"complete": False}, "interrupted, "),
    ],
)
def test_the_title_of_a_simulated_run_says_what_was_checked(cases, fields, start):
    comment = comment_on(Run(simulated={"sm90": cases}, **fields))
    assert comment.splitlines()[0] == f"### Kernels: {start}2 cases right on a simulated sm90, nothing was timed"
    assert "give an earlier run" not in comment


def test_a_simulated_pass_clears_only_a_simulated_failure():
    def title(**failed):
        later = Run(simulated={"sm90": {"a": "passed"}})
        return comment_on(Run(failures={"a": "failed"}, **failed), later).splitlines()[0]

    assert "1 failed" in title()
    assert "failed" not in title(simulated={"sm90": {"a": "failed"}})
