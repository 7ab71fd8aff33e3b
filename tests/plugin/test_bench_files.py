"""Whichever files of bench/ are named, a case is collected once, and under the same name."""

import pytest

from support.forking import run_pytest
from support.samples import ROOT

ALL = "--op=linear,moe,attention"


@pytest.fixture
def collected(tmp_path):
    def collect(*arguments):
        options = ["--model=qwen3-30b-a3b", "--format=int4,fp8", "--batch=1", "-m", "cpu", "--collect-only", "-q"]
        assert run_pytest([*arguments, *options], ROOT, {"PYTHONPATH": str(ROOT / "harness")}, tmp_path / "log") == 0
        return [line.split("::") for line in (tmp_path / "log").read_text().splitlines() if "[cpu-" in line]

    return collect


def test_an_operation_runs_in_its_own_file_or_else_in_the_common_one(collected):
    everything = collected(ALL)
    assert {file for file, _ in everything} == {f"bench/test_{name}.py" for name in ("linear", "moe", "attention")}
    assert sorted(name for _, name in collected("bench/test_kernels.py", ALL)) == sorted(name for _, name in everything)
    assert collected("bench/test_moe.py") == [case for case in everything if case[0] == "bench/test_moe.py"]
