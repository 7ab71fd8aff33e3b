"""What a CPU sample is charged for. No test here depends on how fast the machine is."""

import itertools
import json
from types import SimpleNamespace

import pytest

from quantbench.errors import CoresBusy
from quantbench.runner.timing import stopwatch, timers
from quantbench.runner.timing.stopwatch import Usage, charged_seconds, is_disturbed, time_alone, time_lap
from support.samples import ROOT


def usage(wall, on_core, waited=0, sleeps=0, others_on_core=0, others_waited=0):
    return Usage(wall, on_core, waited, sleeps, on_core + others_on_core, others_waited)


@pytest.mark.parametrize(
    ("situation", "threads", "charged"),
    [
        pytest.param(usage(10, 10), 1, 10, id="alone"),
        pytest.param(usage(10, 6, waited=4), 1, 6, id="another process has the core"),
        pytest.param(usage(10, 6), 1, 6, id="the hypervisor has the core"),
        pytest.param(usage(10, 1, sleeps=1), 1, 10, id="it sleeps"),
        pytest.param(usage(10, 1, waited=4, sleeps=1), 1, 6, id="it sleeps, and then waits for a core"),
        pytest.param(usage(10, 1, sleeps=1, others_on_core=5, others_waited=4), 1, 6, id="its helper waits for a core"),
        pytest.param(usage(10, 1, waited=9, others_on_core=9), 1, 10, id="it yields the core to its helper"),
        pytest.param(usage(10, 2, waited=8, others_on_core=10), 2, 6, id="its other thread goes on without it"),
    ],
)
def test_only_time_off_the_core_is_left_out(situation, threads, charged):
    assert charged_seconds(situation.wall, situation.on_core, situation, threads) == charged


@pytest.mark.parametrize(
    ("situation", "disturbed"),
    [
        pytest.param(usage(10, 10, others_on_core=10), False, id="both have a core"),
        pytest.param(usage(10, 10, others_on_core=2, others_waited=8), True, id="it spins for a thread that has none"),
        pytest.param(usage(10, 2, waited=8, others_on_core=10), True, id="a thread spins for it"),
        pytest.param(usage(10, 2, waited=8), False, id="it uses one thread of two"),
        pytest.param(usage(10, 7, waited=3, others_on_core=13, others_waited=7), False, id="it crowds itself"),
    ],
)
def test_threads_that_wait_for_each_other_through_no_fault_of_theirs_are_disturbed(situation, disturbed):
    assert is_disturbed(situation.wall, situation, threads=2) == disturbed
    assert not is_disturbed(situation.wall, situation, threads=1)


def test_beside_busy_processes_work_and_sleep_are_charged_and_waiting_is_not(command):
    # The work is defined in the scheduler's own accounts. By the wall clock it takes three times as long.
    charged = json.loads(command("-m", "support.busy_core", cwd=ROOT / "tests", OMP_NUM_THREADS="1").output)
    assert [charged["work"], charged["own work"]] == pytest.approx([0.05, 0.05], rel=0.2)
    assert min(charged["sleep"], charged["a thread's work"]) > 0.045


def test_without_the_schedulers_accounts_the_wall_clock_is_used(monkeypatch):
    clocks = SimpleNamespace(perf_counter=itertools.count().__next__, thread_time=float, process_time=float)
    monkeypatch.setattr(stopwatch, "time", clocks)
    monkeypatch.setattr(stopwatch, "_has_scheduler_statistics", lambda: False)
    assert (time_lap(list).seconds, time_alone(list)) == (1, 1)


def test_a_disturbed_sample_is_taken_again_and_never_kept(monkeypatch):
    timer, laps = SimpleNamespace(), iter([(9.0, True), (8.0, True), (1.0, False), *[(9.0, True)] * 3])

    def sample():
        seconds, timer.was_disturbed = next(laps)
        return seconds

    monkeypatch.setattr(timers, "_PATIENCE_SECONDS", -1)
    assert timers.undisturbed(sample, timer) == 1.0
    with pytest.raises(CoresBusy, match="--threads=1"):
        timers.undisturbed(sample, timer)
