"""How often `quantbench ab` and the stored-baseline gate cry wolf, and how often they catch a planted slowdown.

    python experiments/verdict_rates.py ab|gate|quiet [--runs 20] [--unchanged 40] [--shapes gdn_out]

`ab` and `gate` run the real commands on the default model, so leave the machine alone. `quiet` simulates.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from quantbench.results.gate.comparison import compare_runs
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run

SHAPES = {"mlp_down": (8704, 5120), "gdn_out": (3072, 5120), "attn_qkv": (5120, 7168)}  # K and N on one rank
HISTORY_RUNS = 6

# Two real kernels. The planted case spins after each call, for a share of the time that the call took.
KERNELS = """
import time, torch, quantbench
from quantbench.kernels.native import native_int4
from quantbench.kernels.ort.linear import ort_nbits4

PLANTED, FACTOR = {planted!r}, {factor!r}

def slowed(name, call, layer):
    def timed(x):
        factor = FACTOR if (name, layer.in_features, layer.out_features, len(x)) == PLANTED else 1
        start = time.thread_time()
        output = call(x)
        end = start + (time.thread_time() - start) * factor
        while time.thread_time() < end:
            pass
        return output
    return timed

declared = quantbench.kernel(formats=["int4"], targets=["cpu"], dtype=torch.float32, activations="int8/group")

@declared
def probe_native(layer):
    return slowed("probe_native", native_int4(layer), layer)

@declared
def probe_ort(layer):
    return slowed("probe_ort", ort_nbits4(layer), layer)
"""


def cases_of(shapes):
    return list(product(("probe_native", "probe_ort"), shapes, (1, 8, 16, 64)))


def selection(shapes):
    return ["--format=int4", f"--shape={','.join(shapes)}", "-k", "probe"]


def write_kernels(path, case=None, factor=1):
    planted = case and (case[0], *SHAPES[case[1]], case[2])
    path.write_text(KERNELS.format(planted=planted, factor=factor))
    return str(path)


def quantbench(folder, *arguments):
    start = time.monotonic()
    command = [sys.executable, "-m", "quantbench", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stdout + done.stderr)
    return done, time.monotonic() - start


def paired_run(folder, shapes, case):
    base, head = write_kernels(folder / "base.py"), write_kernels(folder / "head.py", case, 1.1)
    done, seconds = quantbench(folder, "ab", base, head, *selection(shapes), "--json")
    return done.returncode, {found["name"]: found for found in json.loads(done.stdout)["cases"]}, seconds


def nightly_run(folder, shapes, case, options=("--benchmark-compare", "--benchmark-autosave")):
    kernels = write_kernels(folder / "kernels.py", case, 1.25)
    done, seconds = quantbench(
        folder, "run", f"--kernel-file={kernels}", *selection(shapes), *options, "--benchmark-json=run.json"
    )
    records = json.loads((folder / "run.json").read_text())["benchmarks"]
    return done.returncode, {found["name"]: found["extra_info"].get("verdict") for found in records}, seconds


def simulated_run(folder, shapes, case, random_numbers=np.random.default_rng(0)):  # noqa: B008 - one stream for all runs
    """A new baseline and history each time. Runs differ by 0.5%, and so do the samples of one run."""
    paths = [folder / f"{number}.json" for number in range(HISTORY_RUNS + 2)]
    for number, path in enumerate(paths):
        records = []
        for kernel, shape, batch in cases_of(shapes):
            is_planted = (kernel, shape, batch) == case and path == paths[-1]
            level = 1e-3 * random_numbers.normal(1, 0.005) * (1.03 if is_planted else 1)
            samples = (level * random_numbers.normal(1, 0.005, 20)).tolist()
            records.append(Record.from_samples(f"-{shape}-M{batch}-int4-{kernel}", samples, {"timer": "cuda-graph"}))
        write_run(path, Run(f"2026-01-{number + 1:02}", records=records))
    comparison = compare_runs(paths[0], paths[-1], paths[1:-1])
    return int(comparison.has_failed), {name: found.as_stored() for name, found in comparison.verdicts.items()}, 0.0


def measure_rates(run, folder, shapes, runs, unchanged_runs):
    cases = cases_of(shapes)
    plants = random.Random(0).sample(cases * (runs // len(cases) + 1), runs)
    schedule = random.Random(0).sample([*plants, *[None] * unchanged_runs], runs + unchanged_runs)
    false_alarms = caught = bystanders = 0
    seconds, unchanged = [], []
    for case in schedule:
        status, verdicts, elapsed = run(folder, shapes, case)
        if len(verdicts) != len(cases):
            sys.exit(f"only {len(verdicts)} of {len(cases)} cases have a verdict")
        seconds.append(elapsed)
        slower = [name for name, verdict in verdicts.items() if verdict["outcome"] == "slower"]
        if case:
            (name,) = (name for name in verdicts if f"-{case[1]}-M{case[2]}-int4-{case[0]}" in name)
            caught, bystanders = caught + (status == 1 and name in slower), bystanders + len({*slower} - {name})
            seen = f"planted {name}: {verdicts[name]['outcome']} at {verdicts[name]['ratio']:.3f}"
        else:
            false_alarms += status
            unchanged += verdicts.values()
            ratios = [verdict["ratio"] for verdict in verdicts.values()]
            seen = f"unchanged: {min(ratios):.3f} to {max(ratios):.3f}"
        unclear = sum(verdict["outcome"] == "inconclusive" for verdict in verdicts.values())
        print(f"{elapsed:5.1f} s, exit {status}, {len(slower)} slower, {unclear} inconclusive; {seen}", file=sys.stderr)

    print(f"unchanged runs that failed: {false_alarms} of {unchanged_runs}")
    print(f"planted slowdowns caught: {caught} of {runs}; other cases failed in those runs: {bystanders}")
    for outcome in ("same", "inconclusive", "faster"):
        print(
            f"unchanged cases called {outcome}: {sum(v['outcome'] == outcome for v in unchanged)} of {len(unchanged)}"
        )
    if limits := [verdict["limit"] for verdict in unchanged if "limit" in verdict]:
        print(f"limit of the middle case: {statistics.median(limits):.3f}x")
    if any(seconds):
        print(f"seconds a run: median {statistics.median(seconds):.0f}, longest {max(seconds):.0f}")


def main():
    experiments = {"ab": paired_run, "gate": nightly_run, "quiet": simulated_run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--runs", type=int, default=20, help="with a planted slowdown")
    parser.add_argument("--unchanged", type=int, help="runs without one. Default: as many")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="each gives 8 cases")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the saved runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=not options.keep)
        if options.experiment == "gate":
            nightly_run(folder, options.shapes, None, ["--benchmark-save=accepted"])
            early = sum(nightly_run(folder, options.shapes, None)[0] for _ in range(HISTORY_RUNS))
            print(f"of the first {HISTORY_RUNS} runs, which build the history, {early} failed")
        measure_rates(
            experiments[options.experiment], folder, options.shapes, options.runs, options.unchanged or options.runs
        )


if __name__ == "__main__":
    main()
