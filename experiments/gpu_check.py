"""All that needs a GPU, in under eight minutes: the GPU tests, a baseline of the kernels, and a sweep of the tilings.

    make gpu-check

Each step has a deadline, and passes on the time that it does not use. At its deadline a step skips the cases that are
left, saves those that it has, and fails. This file is also the pytest plugin that does the skipping.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
HARNESS = HERE.parent / "harness"  # for a checkout that was never installed
DEADLINE = "QUANTBENCH_DEADLINE"  # in seconds since the epoch
GRACE_SECONDS = 10  # for the case in hand and the save, and as much again after SIGTERM
OUT_OF_TIME = "make gpu-check had no time left for it"
PYTEST = ("-m", "pytest", "-p", "gpu_check", "-q")


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    arguments: tuple[str, ...]  # Python's. {seconds} is the time that it has


def gpu_test_files():
    """Only these are collected, since others import packages that a GPU machine may lack."""
    files = sorted((HERE.parent / "tests").rglob("test_*.py"))
    return [
        str(file.relative_to(HERE.parent))
        for file in files
        if re.search(r"pytest\.mark\.gpu\b", file.read_text("utf-8"))
    ]


def steps_for(target):
    from quantbench.kernels.registry import load_kernels

    def timing(name, seconds, *selection):
        return Step(
            name, seconds, (*PYTEST, "bench/test_kernels.py", "-m", target, *selection, f"--benchmark-save={name}")
        )

    backends = {kernel.backend.name for kernel in load_kernels() if target in kernel.targets}
    steps = [
        Step("tests", 75, (*PYTEST, *gpu_test_files(), "-m", "gpu")),
        timing("attention", 30, "--op=attention"),
        timing("moe", 60, "--op=moe", "--model=qwen3-30b-a3b"),
        timing("prefill", 35, "--batch=4096", "--shape=attn_out"),
    ]
    if "cuda_overlapped" in backends:
        steps.append(timing("overlapped", 45, "-k", "overlapped"))
    steps.append(timing("linear", 165))  # late, since it has the most use for time that is left over
    if "cuda" in backends:
        steps.append(Step("tilings", 40, (str(HERE / "sweep_tilings.py"), "--seconds={seconds}")))
    return steps


def run(step, deadline):
    """Whether it passed in time."""
    path = os.pathsep.join(filter(None, [str(HERE), str(HARNESS), os.environ.get("PYTHONPATH")]))
    left = max(deadline - time.time() - GRACE_SECONDS, 1)  # less what Python takes to start
    process = subprocess.Popen(
        [sys.executable, *(argument.replace("{seconds}", f"{left:.0f}") for argument in step.arguments)],
        cwd=HERE.parent,
        env=os.environ | {"PYTHONPATH": path, DEADLINE: str(deadline)},
    )
    for graces, stop in enumerate((process.terminate, process.kill), start=1):
        try:
            return process.wait(deadline + graces * GRACE_SECONDS - time.time()) == 0 and graces == 1
        except subprocess.TimeoutExpired:
            stop()
    process.wait()
    return False


def run_all(steps, start):
    """The exit code."""
    deadline, lines, failed = start, [], []
    for step in steps:
        print(f"\n== {step.name}", flush=True)
        deadline, began = deadline + step.seconds, time.time()
        if not run(step, deadline):
            failed.append(step.name)
        outcome = "passed" if step.name not in failed else "ran out of time" if time.time() > deadline else "FAILED"
        lines.append(f"{step.name:<11}{time.time() - began:>4.0f} s  {outcome}")
    print("", *lines, "What was timed and right is saved under baselines/. Commit it.", sep="\n")
    return int(bool(failed))


def main():
    start = time.time()
    sys.path.insert(0, str(HARNESS))
    from quantbench.runner.devices import gpu_device

    if not (gpu := gpu_device()):
        return "gpu-check needs a GPU, and torch finds none: `make test-targets` runs the checks that need no GPU"
    if gpu.obstacle or not gpu.target:
        return f"gpu-check cannot use {gpu.name}: {gpu.obstacle or f'{gpu.architecture} belongs to no target'}"
    return run_all(steps_for(gpu.target), start)


_SKIPPED = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > float(os.environ[DEADLINE]):
        item.config.stash[_SKIPPED] = True
        pytest.skip(OUT_OF_TIME)


@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish(session):
    yield
    if _SKIPPED in session.config.stash and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


if __name__ == "__main__":
    sys.exit(main())
