"""Compiling and tuning never count against a timeout. A hang still does, and so does compiling that never ends."""

from contextlib import closing

import pytest

from quantbench.runner.worker import parent as process
from quantbench.runner.worker.parent import Child, ChildLost, receive_all
from support.samples import ROOT

pytestmark = pytest.mark.slow

TIMEOUT, COMPILING = 1.5, 3


def started(tmp_path):
    variables = {"PYTHONPATH": f"{ROOT / 'harness'}:{ROOT / 'tests'}", "QUANTBENCH_CACHE_DIR": str(tmp_path / "cache")}
    child = Child("the worker", "support.slow_compilers", {}, variables)
    child.ask(300, do="fake_program", folder=str(tmp_path), seconds=0)
    return child


@pytest.fixture
def child(tmp_path):
    with closing(started(tmp_path)) as child:
        yield child


def test_no_compiler_and_no_tuner_is_timed_out(child, tmp_path):
    for work in ("our_cpp", "nvrtc", "torch_extension", "triton_compiler", "triton_tuner"):
        reply = child.ask(TIMEOUT, do=work, folder=str(tmp_path), seconds=COMPILING)
        assert reply["seconds"] >= COMPILING, (work, reply)


@pytest.mark.parametrize("work", ["hang_while_tuning", "hang_after_compiling"])
def test_a_hang_is_still_caught(child, tmp_path, monkeypatch, work):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 30)
    with pytest.raises(ChildLost, match=r"gave no answer in 1\.5 s\nit was in:\n.*slow_compilers\.py"):
        child.ask(TIMEOUT, do=work, folder=str(tmp_path), seconds=COMPILING)


def test_compiling_that_never_ends_is_stopped_and_named(child, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "COMPILE_TIMEOUT", 1)
    with pytest.raises(ChildLost, match="still compiling or tuning after 1 s"):
        child.ask(TIMEOUT, do="our_cpp", folder=str(tmp_path), seconds=1000)


def test_ranks_wait_for_one_that_compiles(child, tmp_path):
    with closing(started(tmp_path)) as other:
        child.send(do="nvrtc", folder=str(tmp_path), seconds=0)
        other.send(do="our_cpp", folder=str(tmp_path), seconds=COMPILING)
        assert receive_all([child, other], TIMEOUT)[1]["seconds"] >= COMPILING
