"""How far apart copies of one kernel are in the step table, as measured and as levelled.

python experiments/twin_kernels.py
python experiments/twin_kernels.py --neighbour    # beside a process that is busy for a few seconds at a time
"""

import argparse
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np

from quantbench.results.levelling import levelled
from quantbench.results.record import grouped, kernel_records
from quantbench.results.saved_run import read_run
from quantbench.results.steps import Step

TWINS = """
import torch
import quantbench
from quantbench.kernels.native import native_mxfp4

@quantbench.kernel(
    formats=["mxfp4"], targets=["cpu"], dtype=torch.float32, activations="int8/32", params={"copy": [1, 2, 3]}
)
def twin(layer, copy):
    return native_mxfp4(layer)
"""


def come_and_go():
    block = np.ones(2**25, np.float32)
    while True:
        until = time.monotonic() + random.uniform(0.5, 3)
        while time.monotonic() < until:
            block *= 1.0
        time.sleep(random.uniform(0.5, 3))


def gaps(records):
    """Between every two copies, at each M."""
    found = []
    for own in grouped(records, lambda record: record.result.M).values():
        steps = [Step(records).seconds for records in grouped(own, lambda record: record.kernel_label).values()]
        found += [max(pair) / min(pair) - 1 for pair in combinations(steps, 2)]
    return np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--neighbour", action="store_true")
    parser.add_argument("--save", type=Path, help="keep the run")
    options = parser.parse_args()
    if options.neighbour:
        multiprocessing.Process(target=come_and_go, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        (kernels := Path(folder, "twins.py")).write_text(TWINS)
        run = options.save or Path(folder, "run.json")
        selection = f"--kernel-file={kernels}", "-k", "twin", f"--benchmark-json={run}"
        subprocess.run([sys.executable, "-m", "pytest", "-q", *selection], check=True, stdout=subprocess.DEVNULL)
        records = kernel_records(read_run(run).records)
    for name, own in (("measured", gaps(records)), ("levelled", gaps(levelled(records)))):
        within = f"{(own <= 0.05).sum()} of {len(own)} pairs within 5%"
        print(f"{name}: {within}, the middle one {np.median(own):.1%} apart and the worst {own.max():.1%}")


if __name__ == "__main__":
    main()
