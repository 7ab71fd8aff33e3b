"""Compiling and tuning never count against a timeout. A hang still does, and so does compiling that never ends."""

from contextlib import closing

import pytest

from quantbench.runner.worker import parent as process
from quantbench.runner.worker.parent import WorkerLost, WorkerProcess, receive_all
from support.samples import ROOT
from support.slow_compilers import Compile

pytestmark = pytest.mark.slow

TIMEOUT, COMPILING = 1.5, 3


def started(tmp_path):
    variables = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'tests'}", "QUANTBENCH_CACHE_DIR": str(tmp_path / "cache")}
    child = WorkerProcess("the worker", "support.slow_compilers", None, variables)
    child.ask(Compile("fake_program", str(tmp_path), 0), 300)
    return child


@pytest.fixture
def child(tmp_path):
    with closing(started(tmp_path)) as child:
        yield child


def test_no_compiler_and_no_tuner_is_timed_out(child, tmp_path):
    for work in ("our_cpp", "nvrtc", "torch_extension", "triton_compiler", "triton_tuner"):
        reply = child.ask(Compile(work, str(tmp_path), COMPILING), TIMEOUT)
        assert reply["seconds"] >= COMPILING, (work, reply)


@pytest.mark.parametrize("work", ["hang_while_tuning", "hang_after_compiling"])
def test_a_hang_is_still_caught(child, tmp_path, monkeypatch, work):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 30)
    with pytest.raises(WorkerLost, match=r"gave no answer in 1\.5 s\nit was in:\n.*slow_compilers\.py"):
        child.ask(Compile(work, str(tmp_path), COMPILING), TIMEOUT)


def test_compiling_that_never_ends_is_stopped_and_named(child, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 1)
    with pytest.raises(WorkerLost, match="still compiling or tuning after 1 s"):
        child.ask(Compile("our_cpp", str(tmp_path), 1000), TIMEOUT)


def test_ranks_wait_for_one_that_compiles(child, tmp_path):
    with closing(started(tmp_path)) as other:
        child.send(Compile("nvrtc", str(tmp_path), 0))
        other.send(request := Compile("our_cpp", str(tmp_path), COMPILING))
        assert receive_all([child, other], request, TIMEOUT)[1]["seconds"] >= COMPILING
