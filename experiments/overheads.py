"""What the worker process, the checks beyond the timed inputs, and the probes add to a run of the suite.

    python experiments/overheads.py [pytest's options]

All are timed inside one real run, since two runs on a shared machine differ by more than any adds.
"""

import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from quantbench.operations.inputs import FEW_ROWS
from quantbench.operations.linear.operands import LinearOperands
from quantbench.runner.checks import checked_kernel, margins
from quantbench.runner.probing import Probing
from quantbench.runner.suite.worker import SuiteWorker
from quantbench.runner.timing.timers import Copies
from quantbench.runner.worker import global_settings
from quantbench.runner.worker.child import serve
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from quantbench.runner.worker.messages import Request
from quantbench.runner.worker.parent import WorkerProcess

seconds = Counter()
_charging = []


def charge(owner, name, account, share=lambda *arguments: 1):
    """Add that share of each call's time to the account. A call inside another that is charged counts once."""
    original = getattr(owner, name)

    def timed(*arguments, **options):
        part = 0 if _charging else share(*arguments)
        if not part:
            return original(*arguments, **options)
        _charging.append(account)
        start = time.perf_counter()
        try:
            return original(*arguments, **options)
        finally:
            seconds[_charging.pop()] += (time.perf_counter() - start) * part

    setattr(owner, name, timed)


def share_of_extra_rows(operands, inputs, arithmetic):
    """Of a default run: the ragged sizes' inputs, and the padded ones of M=1 and of the other sizes."""
    rows = [len(tensors[0]) for tensors in inputs]
    return (sum(count for count in rows if 1 < count < FEW_ROWS) + 1 + FEW_ROWS) / sum(rows)


def make_worker(files):
    charge(LinearOperands, "trials", "references", share_of_extra_rows)
    charge(LinearOperands, "shifted", "copies")
    charge(checked_kernel.CheckedKernel, "check_ragged", "calls")
    charge(
        checked_kernel.CheckedKernel, "_check_call", "calls", lambda _, call, number, trial, when: is_extra(trial, when)
    )
    charge(checked_kernel, "_require_untouched", "margins")
    charge(margins.GuardedInputs, "__init__", "margins")
    charge_the_spare_copy("copies")
    for name in ("_read_all", "_write_all"):
        charge(global_settings, name, "isolation")
    return TimedWorker(KernelLibrary(files))


class TimedWorker(SuiteWorker):
    def handle(self, request):
        start = time.perf_counter()
        try:
            return super().handle(request)
        finally:
            seconds["handling"] += time.perf_counter() - start


@dataclass(frozen=True)
class TakeAccounts(Request):
    def run(self, worker) -> dict[str, float]:
        accounts = dict(seconds)
        seconds.clear()
        return accounts


def is_extra(trial, when):
    return "second copy" in when or ("zeros" in when and len(trial.expected) == 1)


def charge_the_spare_copy(account):
    """The other copies cost what they did, since their rows are moved as they are copied."""
    original = Copies.__init__

    def initialize(copies, *arguments, **options):
        start = time.perf_counter()
        original(copies, *arguments, **options)
        seconds[account] += (time.perf_counter() - start) / 2 if copies.spare else 0

    Copies.__init__ = initialize


def main():
    start_child, ask = WorkerProcess.start, WorkerProcess.ask

    def start_ours(child):
        child._command[-4:-1] = [__file__, "--worker"]
        start_child(child)

    def timed_ask(child, request, timeout):
        start = time.perf_counter()
        try:
            return ask(child, request, timeout)
        finally:
            seconds["asking"] += time.perf_counter() - start
            if child.is_running:
                seconds.update(ask(child, TakeAccounts(), timeout))

    charge(Probing, "run", "probes")
    WorkerProcess.start, WorkerProcess.ask = start_ours, timed_ask
    start = time.perf_counter()
    status = pytest.main([str(Path(__file__).parents[1] / "bench"), *sys.argv[1:]])
    whole = time.perf_counter() - start
    seconds["isolation"] += seconds["asking"] - seconds["handling"]  # the worker's start, and every message
    checks = {name: round(seconds[name], 1) for name in ("references", "calls", "copies", "margins")}
    parts = {
        "isolation": seconds["isolation"],
        f"extra checks {checks}": sum(checks.values()),
        "probes": seconds["probes"],
    }
    for what, part in parts.items():
        print(f"{what}: {part:.1f} s of {whole:.0f}, which adds {part / (whole - part):.1%}")
    sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        del sys.argv[1]
        serve(make_worker, KernelFiles)
    else:
        main()
