"""Compiling and tuning never count against a timeout. A hang still does, and so does compiling that never ends."""

from contextlib import closing

import pytest

from quantbench.runner.worker import parent as process
from quantbench.runner.worker.parent import WorkerLost, WorkerProcess, receive_all
from support.samples import ROOT
from support.slow_compilers import Compile

pytestmark = pytest.mark.slow

TIMEOUT, COMPILING = 1.5, 3


def started(tmp_path, *works):
    """Each of `works` has run once, so that no import or cold disk counts against the short timeout."""
    variables = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'tests'}", "QUANTBENCH_CACHE_DIR": str(tmp_path / "cache")}
    child = WorkerProcess("the worker", "support.slow_compilers", None, variables)
    for work in works:
        child.ask(Compile(work, str(tmp_path), 0), 300)
    return closing(child)


def test_no_compiler_and_no_tuner_is_timed_out(tmp_path):
    works = "our_cpp", "nvrtc", "torch_extension", "triton_compiler", "triton_tuner"
    with started(tmp_path, *works) as child:
        for work in works:
            reply = child.ask(Compile(work, str(tmp_path), COMPILING), TIMEOUT)
            assert reply["seconds"] >= COMPILING, (work, reply)


@pytest.mark.parametrize("work", ["hang_while_tuning", "hang_after_compiling", "hang_without_a_core"])
def test_a_hang_is_still_caught(tmp_path, monkeypatch, work):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 30)
    said = r"gave no answer in 1\.5 s\nit was in:\n.*slow_compilers\.py"
    with started(tmp_path, "our_cpp", "triton_tuner") as child, pytest.raises(WorkerLost, match=said):
        child.ask(Compile(work, str(tmp_path), COMPILING), TIMEOUT)


def test_compiling_that_never_ends_is_stopped_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 1)
    with started(tmp_path, "our_cpp") as child, pytest.raises(WorkerLost, match="still compiling or tuning after 1 s"):
        child.ask(Compile("our_cpp", str(tmp_path), 1000), TIMEOUT)


def test_ranks_wait_for_one_that_compiles(tmp_path):
    with started(tmp_path, "nvrtc") as child, started(tmp_path, "our_cpp") as other:
        child.send(Compile("nvrtc", str(tmp_path), 0))
        other.send(request := Compile("our_cpp", str(tmp_path), COMPILING))
        assert receive_all([child, other], request, TIMEOUT)[1]["seconds"] >= COMPILING
