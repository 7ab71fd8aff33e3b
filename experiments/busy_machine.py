"""How far a case's time moves beside two busy processes for each core, and whether a right kernel fails there.

    python experiments/busy_machine.py [--runs 20] [OPTION OF THE SUITE ...]

A quiet run comes before every fourth busy one, and after the last. Leave the machine alone.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from quantbench.results.saved_run import read_run

SLICE = ["--shape=gdn_out", "--format=int4", "--batch=1,16", "-k", "native or ort_nbits4"]
TARGET = 0.15


@contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_suite(options, rivals):
    with tempfile.TemporaryDirectory() as folder, busy_processes(rivals):
        command = [sys.executable, "-m", "quantbench", "run", *options, "--benchmark-json=run.json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
        return read_run(Path(folder, "run.json"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    options, selection = parser.parse_known_args()
    selection, quiet_runs, busy_runs = selection or SLICE, [], []
    for number in range(options.runs):
        if number % 4 == 0:
            quiet_runs.append(run_suite(selection, 0))
        busy_runs.append(run_suite(selection, 2 * len(os.sched_getaffinity(0))))
    quiet_runs.append(run_suite(selection, 0))

    quiet, busy = defaultdict(list), defaultdict(list)
    for times, runs in ((quiet, quiet_runs), (busy, busy_runs)):
        for record in (record for run in runs for record in run.records):
            times[record.name].append(record.seconds)
    ratios = {name: [seconds / statistics.median(quiet[name]) for seconds in busy[name]] for name in busy}
    for name, own in ratios.items():
        print(f"{name}: {statistics.median(own):.3f}x its quiet time, from {min(own):.3f} to {max(own):.3f}")
    readings = [ratio for own in ratios.values() for ratio in own]
    waited = statistics.median(record.state.waited for run in busy_runs for record in run.records)
    print(f"within {TARGET:.0%}: {sum(abs(ratio - 1) <= TARGET for ratio in readings)} of {len(readings)} readings")
    print(f"the middle reading is {statistics.median(readings):.3f}x, and waited for {waited:.0%} of its time")
    print(f"runs with a failure: {sum(bool(run.failures) for run in busy_runs)} of {options.runs}")
    print(f"cases left with no time: {sum(len(run.disturbed) for run in busy_runs)}")


if __name__ == "__main__":
    main()
