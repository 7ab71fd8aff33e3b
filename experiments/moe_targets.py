"""The fused native MoE kernels against a loop over the linear ones, ORT's QMoE and the memory's bandwidth.

    python experiments/moe_targets.py
    python experiments/moe_targets.py --threads 2 --formats int4 --batches 1 8 64

Uses the suite's own layers, checks and cold timer. The kernels take short turns, so that a machine whose speed drifts
slows them all alike.
"""

import argparse
from collections import defaultdict

import torch
from turns import time_kernels

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import load_kernels
from quantbench.operations import operation_named
from quantbench.operations.operation import Problem
from quantbench.phrases import duration
from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.devices import cpu_device
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.timers import Timing, prepare_copies

FORMATS = ("int4", "mxfp4", "nvfp4", "fp8", "paro_int4", "paro_mxfp4")


def measure(operands, names, batches, device, timing):
    """(kernel, M) -> seconds"""
    kernels = [kernel for name in names for kernel in load_kernels() if kernel.name == name]
    trials, subjects = draw_trials(operands, kernels[0].arithmetic_on("cpu"), batches), defaultdict(dict)
    for kernel in kernels:
        copies = prepare_copies(kernel.prepare, operands, device, hot=False)
        for batch in batches:
            subjects[batch][kernel.name, batch] = CheckedKernel(copies, operands, trials[batch], device, timing)
    return {key: seconds for own in subjects.values() for key, seconds in time_kernels(own, timing).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="qwen3-30b-a3b")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    operation, model, device = operation_named("moe"), open_model(options.model), cpu_device(options.threads)
    timing = Timing(threads=options.threads, max_seconds=0.02, min_samples=3)
    ceiling = BandwidthCeiling(device)

    rows = []
    for request in options.formats:
        print(request, flush=True)
        operands = operation.load(Problem(operation, model, options.tp, operation.sites(model)[0], request))
        names = [f"native_moe_{request}", f"native_moe_loop_{request}", *(["ort_qmoe4"] if request == "int4" else [])]
        seconds = measure(operands, names, options.batches, device, timing)
        for batch in options.batches:
            fused, loop, ort = (seconds.get((name, batch)) for name in (*names[:2], "ort_qmoe4"))
            gbps = operands.bytes_read(batch) / fused / 1e9
            ceiling.admit(gbps)
            ratios = [f"{peer / fused:.2f}x" if peer else "-" for peer in (loop, ort)]
            rows.append([request, batch, duration(fused), *ratios, gbps])
    rows = [[*row[:-1], f"{row[-1] / ceiling.gbps:.0%}"] for row in rows]
    print(f"{model.name} at TP={options.tp} on {device.key}, threads {options.threads}, {ceiling.gbps:.1f} GB/s")
    print(as_text([Sheet("", ["<format", "M", "fused", "vs loop", "vs QMoE", "of bw"], rows)]))


if __name__ == "__main__":
    main()
