"""What counts of work are worth: the tilings that were timed on an H100, counted on the simulated GPU.

    python experiments/worth_of_counts.py [--counts counts.json]

It needs no GPU. Each launch is counted on its first cluster, and scaled to its grid. A few are also counted whole.
`--counts` keeps the counts in a file, and a later run starts from them.
"""

import argparse
import csv
import json
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr
from sweep_tilings import random_layer

from quantbench.files.saving import write_atomically
from quantbench.kernels.cuda.product import LinearProduct
from quantbench.kernels.cuda.tiling import ProductTiling
from quantbench.results.gate.work_judge import WORK_LIMIT
from quantbench.results.record import grouped
from quantbench.runner.api.simulated_calls import simulated_gpu
from quantbench.simulator.counting import counting

SWEEP = Path(__file__).parents[1] / "fixtures/runs/h100-sweep.csv"
COUNTS = ("instructions", "global_bytes", "shared_wavefronts")
LIMITS = (0.02, WORK_LIMIT, 0.1, 0.25, 0.5)
TIE = 0.02  # two times that are closer are called the same
WHOLE_LAUNCHES = 5


class SweptLaunch(NamedTuple):
    k: int
    n: int
    m: int
    overlaps: int
    tiling: ProductTiling
    microseconds: float

    @property
    def problem(self):
        return self[:4]

    @property
    def key(self):
        return ",".join(map(str, (*self.problem, *self.tiling)))


def read_sweep():
    rows = list(csv.reader(SWEEP.read_text().split()))[1:]
    return [SweptLaunch(*map(int, row[:4]), ProductTiling(*map(int, row[4:9])), float(row[9])) for row in rows]


@cache
def product_of(k, n, overlaps):
    return LinearProduct(random_layer(k, n, "cpu"), bool(overlaps))


def count(gpu, launch, first_blocks):
    product, x = product_of(launch.k, launch.n, launch.overlaps), torch.zeros(launch.m, launch.k, dtype=torch.bfloat16)
    with counting(first_blocks) as work:
        gpu.call(lambda x: product(x, tiling=launch.tiling), x)
    return [getattr(work.total, name) for name in COUNTS]


def count_sweep(launches, path):
    """A launch's key -> its counts. After "whole ", those of all its blocks."""
    counts = json.loads(path.read_text()) if path and path.exists() else {}
    whole = random.Random(0).sample([launch for launch in launches if launch.n <= 8192], WHOLE_LAUNCHES)
    # In this order, the executor loads each compiled kernel once.
    by_kernel = sorted(launches, key=lambda launch: (launch.tiling[:4], launch.m))
    wanted = [(launch.key, launch, 1) for launch in by_kernel] + [(f"whole {one.key}", one, None) for one in whole]
    with simulated_gpu("sm90") as gpu:
        for done, (key, launch, first_blocks) in enumerate(wanted, 1):
            if key not in counts:
                counts[key] = count(gpu, launch, first_blocks)
                if path and (done % 100 == 0 or not first_blocks):
                    write_atomically(path, json.dumps(counts))
    return counts


def print_scaling(counts):
    print("Scaled from one cluster, over the whole launch's count")
    for key in (key.removeprefix("whole ") for key in counts if key.startswith("whole ")):
        print(f"  {key:30}", *(f"{ratio:8.4f}" for ratio in np.divide(counts[key], counts[f"whole {key}"])))


def print_correlations(launches, work, times, problems):
    """`work` is [launch, count], and each of `problems` holds indices of launches."""
    print(f"\nSpearman's rank correlation with the time\n  {'':44}", *(f"{name:>18}" for name in COUNTS))
    overall = (spearmanr(column, times).statistic for column in work.T)
    print(f"  {f'all {len(times)} launches':44}", *(f"{value:18.2f}" for value in overall))
    within = np.array([[spearmanr(column[own], times[own]).statistic for column in work.T] for own in problems])
    batches = np.array([launches[own[0]].m for own in problems])
    rows = {f"in each of {len(problems)} problems: median": np.median(within, 0)}
    rows |= {"  lowest": within.min(0), "  highest": within.max(0)}
    rows |= {f"  median at M={m}": np.median(within[batches == m], 0) for m in np.unique(batches)}
    for name, values in rows.items():
        print(f"  {name:44}", *(f"{value:18.2f}" for value in values))
    losses = [times[own][work[own, 0].argmin()] / times[own].min() for own in problems]
    sizes = [launch.k * launch.n for launch in launches]
    print(f"K x N alone has {spearmanr(sizes, times).statistic:.2f}, over all launches")
    print(f"The fewest instructions took {np.median(losses):.2f}x the best time, and at worst {max(losses):.2f}x")


def print_verdicts(title, work, times, groups):
    """Each launch of a group is taken as a change from each other one, and judged as the gate would."""
    pairs = np.array([(old, new) for own in groups for old in own for new in own if old != new])
    growth, slowdown = work[pairs[:, 1]] / work[pairs[:, 0]], times[pairs[:, 1]] / times[pairs[:, 0]]
    is_slower, is_faster = slowdown > 1 + TIE, slowdown < 1 / (1 + TIE)
    print(f"\n{title}: {len(pairs)} changes, of which {is_slower.mean():.0%} were slower by over {TIE:.0%}")
    print(f"  {'limit':>6}{'more work':>11}{'of those, slower':>18}{'faster':>8}{'of the slower, caught':>23}")
    for limit in LIMITS:
        if (flagged := growth.max(1) > 1 + limit).any():
            shares = f"{flagged.mean():11.1%}{is_slower[flagged].mean():18.0%}{is_faster[flagged].mean():8.0%}"
            print(f"  {limit:6.0%}{shares}{flagged[is_slower].mean():23.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=Path)
    options, launches = parser.parse_args(), read_sweep()
    counts = count_sweep(launches, options.counts)
    work = np.array([counts[launch.key] for launch in launches], float)
    times = np.array([launch.microseconds for launch in launches])

    def alike_in(key):
        return list(grouped(range(len(launches)), lambda index: key(launches[index])).values())

    problems = alike_in(lambda one: one.problem)
    print_scaling(counts)
    print_correlations(launches, work, times, problems)
    print_verdicts("Another tiling", work, times, problems)
    same_grid = alike_in(lambda one: (one.problem, one.tiling.rows, one.tiling.splits, one.tiling.threads))
    print_verdicts("Another tiling, with the same grid and threads", work, times, same_grid)
    same_tiling = alike_in(lambda one: (one.k, one.n, one.overlaps, one.tiling))
    print_verdicts("The same tiling, at another M", work, times, same_tiling)


if __name__ == "__main__":
    main()
