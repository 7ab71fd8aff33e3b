"""The PTX executor's CPU time on real launches, beside that of a git revision. It needs no GPU.

    python experiments/executor_speed.py [--against 2dac1e6] [--turns 3] [sm120:cuda_int4 ...]

Each is one call of a kernel at K=5120, N=17408 and M=16. `gemv` is the tests' naive kernel, at M=1. The two executors
take turns, and must write the same bytes. `replayed` is a second, equal call.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import torch

from quantbench import cuda_kernel
from quantbench.checkpoints.model import bare_source, open_model
from quantbench.files.saving import scratch_folder
from quantbench.kernels.registry import load_kernels
from quantbench.operations import OPERATIONS
from quantbench.operations.inputs import Draw
from quantbench.operations.operation import Problem
from quantbench.operations.trial import Arithmetic
from quantbench.runner.api.simulated_calls import simulated_gpu
from quantbench.simulator import ptx
from quantbench.simulator.ptx import repeats

ROOT = Path(__file__).parents[1]
K, N, ROWS = 5120, 17408, 16
CASES = (
    "sm120:cuda_int4",
    "sm120:triton_int4",
    "sm120:triton_nvfp4",
    "sm120:triton_fp8",
    "sm70:triton_int4",
    "sm120:gemv",
)


def executor_of(revision, folder):
    """Imported beside ours, under the same names."""
    archive = subprocess.run(["git", "archive", revision, "harness"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    package = next(folder.rglob("ptx/launch.py")).parent.relative_to(folder / "harness")
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "quantbench"}
    with patch.object(sys, "path", [str(folder / "harness"), *sys.path]):
        theirs = importlib.import_module(".".join(package.parts))
    sys.modules.update(ours)
    return theirs


def naive_product():
    folder = ROOT / "tests" / "support" / "cuda"
    gemv = cuda_kernel(folder / "gemv.cu", "gemv<float, 4>", include_dirs=[folder / "include"])
    x, weights, out = (torch.randn(shape).half() for shape in ((1, K), (N, K), (1, N)))
    return lambda: gemv(N // 4, 128, (x, weights, out, N, K))


def built_in_product(name, target):
    kernel, model = (
        next(kernel for kernel in load_kernels() if kernel.name == name),
        open_model(bare_source(f"{K}x{N}")),
    )
    problem, dtype = Problem(OPERATIONS["linear"], model, 1, model.sites[0], kernel.formats[0]), kernel.dtype_on(target)
    operands = problem.operation.load(problem).cast(dtype)
    inputs = operands.draw(Draw(ROWS, "plain"), Arithmetic(dtype))
    return lambda: kernel.prepare(operands.copy(torch.device("cpu"), 0), target)(*inputs)


def launches_of(target, name):
    """The arguments of `execute`, for each launch of one call."""
    product = naive_product() if name == "gemv" else built_in_product(name, target)
    with simulated_gpu(target) as gpu, patch.object(gpu, "launch") as launch:
        product()
    launches = (call.args[0] for call in launch.call_args_list)
    return [(one.ptx, one.entry, one.grid, one.block, one.arguments, one.shared_bytes, one.cluster) for one in launches]


def timed(executor, launches):
    """CPU seconds, and the bytes of the tensors afterwards. They are then put back."""
    tensors = [argument for launch in launches for argument in launch[4] if isinstance(argument, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    start = time.thread_time()
    for launch in launches:
        executor.execute(*launch)
    seconds = time.thread_time() - start
    after = [tensor.flatten().view(torch.uint8).clone() for tensor in tensors]
    for tensor, contents in zip(tensors, before, strict=True):
        tensor.copy_(contents)
    return seconds, after


def compare(case, revision, turns):
    launches = launches_of(*case.split(":"))
    with scratch_folder() as folder:
        sides = executor_of(revision, folder), ptx
        for side in sides:  # builds its core
            side.execute(".entry empty() { ret; }", "empty", (1, 1, 1), (1, 1, 1), ())
        seconds = []
        for _ in range(turns):
            (theirs, expected), (ours, found) = (timed(side, launches) for side in sides)
            with patch.object(repeats, "folder", folder / "launches"):
                if not seconds:
                    timed(ptx, launches)
                replayed, again = timed(ptx, launches)
            if not all(map(torch.equal, expected * 2, found + again)):
                sys.exit(f"{case}: the two executors write different bytes")
            seconds.append((theirs, ours, theirs / ours, replayed))
    return list(map(statistics.median, zip(*seconds, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, metavar="TARGET:KERNEL")
    parser.add_argument("--against", default="2dac1e6", metavar="REVISION")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print(f"{'CPU seconds':24}{options.against:>10}{'now':>10}{'ratio':>10}{'replayed':>10}")
    # A process stands in for one target for life.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in options.cases:
            theirs, ours, ratio, replayed = pool.submit(compare, case, options.against, options.turns).result()
            print(f"{case:24}{theirs:10.2f}{ours:10.2f}{ratio:9.2f}x{replayed:10.3f}", flush=True)


if __name__ == "__main__":
    main()
