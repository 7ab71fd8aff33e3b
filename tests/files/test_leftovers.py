"""What runs that fail, stop early or are killed leave on the disk: nothing is lost, and nothing grows for ever."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from conftest import users_environment
from quantbench.files.interrupts import interrupted_only_afterwards
from quantbench.files.saving import scratch_folder, write_atomically
from quantbench.models.language.output import Manifest, replacing, write_manifest
from quantbench.plugin import failures
from quantbench.results.run import Run
from quantbench.results.saved_run import read_run, write_run


def test_a_run_that_was_cut_short_replaces_only_its_like(tmp_path, capsys):
    path, beside = tmp_path / "ab.json", tmp_path / "ab.partial.json"
    runs = [Run("1", complete=False), Run("2", complete=False), Run("3"), Run("4", complete=False)]
    assert [write_run(path, run) for run in [*runs, Run("5", complete=False)]] == [path, path, path, beside, beside]
    assert (read_run(path).datetime, read_run(beside).datetime) == ("3", "5")
    assert capsys.readouterr().err.count(f"{path} is left as it was. What was measured is in {beside}") == 2

    beside.write_text("the user's own")
    assert write_run(path, runs[0]).name == "ab.partial.partial.json"


def test_a_signal_waits_until_every_file_is_in_place():
    order = []
    before = signal.signal(signal.SIGINT, lambda *_: order.append("interrupted"))
    with interrupted_only_afterwards():
        signal.raise_signal(signal.SIGINT)
        order.append("saved")
    signal.signal(signal.SIGINT, before)
    assert order == ["saved", "interrupted"]


OWNER = """
import sys
from pathlib import Path
from quantbench.files.saving import scratch_folder, staging_beside

with scratch_folder() as scratch, staging_beside(Path(sys.argv[1])) as staging:
    for folder in (scratch, staging):
        (folder / "large").touch()
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_runs_folders_are_cleared_by_the_next_and_a_living_ones_never(tmp_path, monkeypatch):
    def later_run():
        with scratch_folder():
            write_atomically(tmp_path / "other.json", "")
        return len(list(tmp_path.rglob("large")))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spared = ["quantbench-rescued", "quantbench-users.tmp"]
    for name in spared:
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").touch()
    arguments = [sys.executable, "-c", OWNER, tmp_path / "out"]
    environment = users_environment() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(arguments, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert later_run() == 2
        owner.kill()
    assert later_run() == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.json", *spared]


KILLED_BETWEEN_RENAMES = """
import os, signal, sys
from pathlib import Path
from quantbench.models.language.output import replacing

with replacing(Path(sys.argv[1])):
    rename = Path.rename
    Path.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), signal.SIGKILL))
"""


def test_a_model_that_a_kill_left_half_replaced_is_never_cleared(command, tmp_path):
    def save(text):
        with replacing(tmp_path / "model") as folder:
            (folder / "weights").write_text(text)
            write_manifest(folder, Manifest("torch"))

    save("first")
    assert command("-c", KILLED_BETWEEN_RENAMES, tmp_path / "model").code == -signal.SIGKILL
    save("second")
    save("third")
    kept = {path.name.partition("-")[0]: (path / "weights").read_text() for path in tmp_path.iterdir()}
    assert kept == {"model": "third", "model.previous": "first"}


@pytest.mark.parametrize(("cases", "kept"), [(1, ["b2", "b3", "c0"]), (9, ["c0", "c1", "c2", "c3"])])
def test_failure_files_are_bounded_over_all_runs(tmp_path, monkeypatch, cases, kept):
    def save(path, time, metadata):
        save_file({"x": np.zeros(10_000, np.uint8)}, path, metadata)
        os.utime(path, (time, time))

    monkeypatch.setattr(failures, "_MOST_BYTES", 35_000)
    save(tmp_path / "users.safetensors", 0, {"format": "pt"})
    for run, (start, count) in {"a": (100, 9), "b": (200, 9), "c": (300, cases)}.items():
        monkeypatch.setattr(failures, "time", SimpleNamespace(time=lambda start=start: start))
        files = failures.FailureFiles(tmp_path)
        for case in range(count):
            if path := files.path_for(f"{run}{case}"):
                save(Path(path), start + case, {"quantbench_format": "1", "failure": "wrong"})
            files.pytest_runtest_logreport(SimpleNamespace(failed=True))
    assert sorted(path.stem for path in tmp_path.iterdir()) == [*kept, "users"]
