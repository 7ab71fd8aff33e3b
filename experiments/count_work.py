"""The work of one call of a linear kernel, counted on the simulated GPU. It needs no GPU, and gives no time.

    python experiments/count_work.py sm120 cuda_int4 triton_int4 -K 5120 -N 17408 -M 1 16
    python experiments/count_work.py sm70 my_gemv --kernel-file mine.py --format dense

The result is checked against the reference. `--first-blocks 4` scales up from so many blocks, and checks nothing.
Launches of torch's own operators are not counted.
"""

import argparse
import linecache
import sys
from pathlib import Path

import torch

from quantbench.checkpoints.model import bare_source, open_model
from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported
from quantbench.kernels.registry import load_kernels
from quantbench.operations import OPERATIONS
from quantbench.operations.inputs import Draw
from quantbench.operations.operation import Problem
from quantbench.runner.api.simulated_calls import simulated_gpu
from quantbench.runner.checks.accuracy import check_output
from quantbench.simulator.counting import counting


def count_calls(kernel, options):
    """Yields M, the work, the bytes of codes and scales, and the verdict."""
    model, arithmetic = open_model(bare_source(f"{options.K}x{options.N}")), kernel.arithmetic_on(options.target)
    problem = Problem(OPERATIONS["linear"], model, 1, model.sites[0], options.format or kernel.formats[0])
    operands = problem.operation.load(problem).cast(arithmetic.dtype)
    inputs = [operands.draw(Draw(rows, "plain"), arithmetic) for rows in options.M]
    trials = [None] * len(inputs) if options.first_blocks else operands.trials(inputs, arithmetic)
    layer = operands.copy(torch.device("cpu"), 0)
    with simulated_gpu(options.target) as gpu:
        gpu.is_given_activations = True
        call = kernel.prepare(layer, options.target)
        for rows, given, trial in zip(options.M, inputs, trials, strict=True):
            with counting(options.first_blocks) as work:
                output = gpu.call(call, *given)
            with torch._C.DisableTorchFunction():
                verdict = f"right, error {check_output(trial, output):.2g}" if trial else "estimated, not checked"
            yield rows, work, operands.stored_bytes, verdict


def ratios(counts, weights, stored_bytes):
    conflicts = f"{counts.shared_wavefronts / counts.fewest_wavefronts:.2f}" if counts.fewest_wavefronts else "-"
    return f"{32 * counts.instructions / weights:14.3f}{counts.global_bytes / stored_bytes:12.3f}{conflicts:>12}"


def costliest_lines(work, count):
    """By instructions. Then those that fetch the most, and that have the most bank conflicts."""

    def ranked(cost, count):
        costs = {line: cost(counts) for line, counts in work.by_line.items() if cost(counts)}
        return sorted(costs, key=costs.get, reverse=True)[:count]

    fetching = ranked(lambda counts: counts.global_bytes, count // 2)
    conflicting = ranked(lambda counts: counts.shared_wavefronts - counts.fewest_wavefronts, count // 2)
    return dict.fromkeys(ranked(lambda counts: counts.instructions, count) + fetching + conflicting)


def print_work(kernel, options):
    weights = options.K * options.N
    for rows, work, stored_bytes, verdict in count_calls(kernel, options):
        print(f"{ratios(work.total, weights, stored_bytes)}{work.launches:10}  {kernel.key}, M={rows}: {verdict}")
        for line in costliest_lines(work, options.lines):
            source = f"{Path(line.file).name}:{line.number}  {linecache.getline(*line).strip()[:80]}"
            print(f"{ratios(work.by_line[line], weights, stored_bytes)}{'':14}{source}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("kernels", nargs="*", help="by default, those of the kernel files")
    parser.add_argument("--kernel-file", type=Path, action="append", default=[])
    parser.add_argument("--format", help="by default, each kernel's first")
    parser.add_argument("-K", type=int, default=2048)
    parser.add_argument("-N", type=int, default=2048)
    parser.add_argument("-M", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--lines", type=int, default=6, help="how many of the costliest to show")
    parser.add_argument("--first-blocks", type=int)
    options = parser.parse_args()
    known = [kernel for kernel in load_kernels(options.kernel_file) if options.target in kernel.targets]
    names = options.kernels or [kernel.name for kernel in known if kernel.file]
    linear = {kernel.name for kernel in known if kernel.op == "linear"}
    if not names or not linear.issuperset(names):
        parser.error(f"name linear kernels of {options.target}: choose from {', '.join(sorted(linear))}")
    print(f"{'instructions':>14}{'bytes a':>12}{'wavefronts':>12}{'launches':>10}")
    print(f"{'a weight':>14}{'stored byte':>12}{'/ fewest':>12}")
    has_failed = False
    for kernel in (kernel for kernel in known if kernel.name in names):
        try:
            print_work(kernel, options)
        except (InputError, KernelFault, NotSimulated, Unsupported) as error:
            print(f"{kernel.key} fails: {error}")
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
