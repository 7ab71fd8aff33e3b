"""Real ranks: right in every format, and one that is wrong, dead or stuck fails its case and leaves no process."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.formats.encoding import draw_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import FORMATS, choose_scheme
from quantbench.operations.trial import Arithmetic
from quantbench.runner.ranks.reference import activate, draw_mlp_trials
from support.processes import is_running, wait_until
from support.samples import ROOT, TINY_LLAMA, write_json

FAULTY = """
import os, time, torch, torch.distributed as dist, quantbench
from pathlib import Path

@quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32)
def faulty(layer):
    Path(os.environ["PIDS"], str(os.getpid())).touch()
    weight = layer.dequantize()

    def call(x):
        fault = len(x) if dist.get_rank() == 1 else 0
        if fault == 2:
            os._exit(3)
        if fault == 4:
            Path(os.environ["PIDS"]).with_name("stuck").touch()
            time.sleep(1000)
        return x @ weight.T * (1.01 if fault == 3 else 1)

    return call
"""


@pytest.fixture
def arguments(tmp_path):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA)
    fixed = ["-m", "ranks", "-p", "no:cacheprovider", "--benchmark-max-time=0", "--hot"]
    return [
        "-m",
        "pytest",
        "bench/test_ranks.py",
        *fixed,
        f"--model={model}",
        f"--benchmark-storage={tmp_path / 'saved'}",
    ]


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "pids").mkdir()
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return [f"--kernel-file={tmp_path / 'faulty.py'}", "-k", "faulty"]


def test_every_format_equals_the_unsharded_mlp_and_is_timed_with_the_all_reduce_apart(command, arguments, tmp_path):
    outcome = command(*arguments, "--batch=3", f"--benchmark-json={tmp_path / 'run.json'}")
    assert outcome.code == 0, outcome.output
    assert "on 2 gloo ranks" in outcome.output
    records = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert {record["extra_info"]["format"] for record in records} == set(FORMATS)
    for record in records:
        assert 0 < record["extra_info"]["all_reduce_seconds"] < record["stats"]["median"]
        assert 0 < record["extra_info"]["compute_seconds"] < record["stats"]["median"]


@pytest.mark.parametrize("format_name", ["int4", "paro_mxfp4"])
def test_the_reference_fails_ranks_that_hold_each_others_shards(format_name):
    scheme = choose_scheme(format_name, 256)
    gate_up, down = (Linear(tuple(draw_part(256, 256, scheme, seed) for seed in seeds)) for seeds in ((0, 1), (2,)))
    trial = draw_mlp_trials(gate_up, down, Arithmetic(torch.float32, "int8/32"), {4: 4}, 0, 2)[4][0]

    def mlp(order):
        hidden = [
            activate(gate_up.shard("column", rank, 2).reference(trial.column.inputs[0], "int8/32"), False)
            for rank in (0, 1)
        ]
        return sum(down.shard("row", rank, 2).reference(hidden[i], "int8/32") for i, rank in enumerate(order))

    assert trial.check_whole(mlp((0, 1)), "now") < 1e-9
    with pytest.raises(KernelFault, match="from the unsharded MLP"):
        trial.check_whole(mlp((1, 0)), "now")


@pytest.mark.slow
def test_a_rank_that_dies_is_wrong_or_hangs_fails_its_case_alone(command, arguments, faulty, tmp_path):
    outcome = command(
        *arguments, *faulty, "--batch=2,3,4,1", "--rank-timeout=40", f"--junitxml={tmp_path / 'junit.xml'}"
    )
    assert "3 failed, 1 passed" in outcome.output
    died, wrong, stuck = (failure.text for failure in ElementTree.parse(tmp_path / "junit.xml").findall(".//failure"))
    assert "rank 1 died with status 3" in died
    assert "on rank 1: in gate and up: wrong result" in wrong
    assert "rank 1 gave no answer in 40 s" in stuck
    ranks = [path.name for path in (tmp_path / "pids").iterdir()]
    assert len(ranks) >= 7  # two for each case, but a sound rank may be ended before it has prepared
    assert not any(map(is_running, ranks))


@pytest.mark.slow
def test_stuck_ranks_end_when_pytest_is_killed(arguments, faulty, tmp_path):
    with subprocess.Popen(
        [sys.executable, *arguments, *faulty, "--batch=4"], cwd=ROOT, stdout=subprocess.DEVNULL
    ) as run:
        try:
            wait_until((tmp_path / "stuck").exists)
        finally:
            os.kill(run.pid, signal.SIGKILL)
    ranks = [path.name for path in (tmp_path / "pids").iterdir()]
    assert len(ranks) == 2
    wait_until(lambda: not any(map(is_running, ranks)))


@pytest.mark.slow
def test_under_torchrun_four_ranks_run_and_one_saves(command, arguments, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    outcome = command(
        *launcher, *arguments, "--batch=1", "-k", "native_mxfp4", "--benchmark-save=four", GLOO_SOCKET_IFNAME="lo"
    )
    assert outcome.code == 0, outcome.output
    (saved,) = (tmp_path / "saved").glob("*/*.json")
    assert [record["extra_info"]["tp"] for record in json.loads(saved.read_text())["benchmarks"]] == [4]
