"""The native kernels' decode step against ONNX Runtime's, FP8 against float32, and with rotation against without.

    python experiments/native_targets.py --threads 1
    python experiments/native_targets.py --kernels native_mxfp4 native_fp8 --shapes mlp_down

Uses the suite's own layers, checks and cold timer. Unlike the suite, it lets the kernels of one shape take short turns,
so that a machine whose speed drifts slows them all alike.
"""

import argparse
from collections import defaultdict

import torch
from turns import time_kernels

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import load_kernels
from quantbench.operations.linear.operands import LinearOperands
from quantbench.phrases import figure
from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet
from quantbench.runner.cases.matrix import DEFAULT_BATCHES
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.devices import cpu_device
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.timers import Timing, prepare_copies

ORT = [("ort_nbits4", request) for request in ("int4:g128", "int4:g128:sym", "int4:g256:sym")]
ORT_16 = [("ort_nbits4", request) for request in ("int4:g16", "int4:g16:sym")]
INT4, MXFP4 = ("native_int4", "int4"), ("native_mxfp4", "mxfp4")
# (kernel, format) -> its peers, of which the fastest counts
COMPARISONS = {
    INT4: ORT,
    MXFP4: ORT,
    ("native_nvfp4", "nvfp4"): ORT_16,
    ("native_fp8", "fp8"): [("torch_dense_fp32", "dense")],
    ("native_paro_int4", "paro_int4"): [INT4],
    **{(f"native_paro_mxfp4_{variant}", "paro_mxfp4"): [MXFP4] for variant in ("two_pass", "fused", "single")},
}


def measure_site(model, site, arms, device, timing):
    """(arm, M) -> seconds, and arm -> weight bytes"""
    kernels = {kernel.name: kernel for kernel in load_kernels()}
    subjects, sizes = defaultdict(dict), {}
    for arm in arms:
        kernel, operands = kernels[arm[0]], LinearOperands(*model.load(site, arm[1], rank=0, world=2))
        operands = operands.cast(kernel.dtype_on("cpu"))
        copies, sizes[arm] = prepare_copies(kernel.prepare, operands, device, hot=False), operands.stored_bytes
        for batch, trials in draw_trials(operands, kernel.arithmetic_on("cpu"), DEFAULT_BATCHES).items():
            subjects[batch][arm, batch] = CheckedKernel(copies, operands, trials, device, timing)
    return {key: seconds for own in subjects.values() for key, seconds in time_kernels(own, timing).items()}, sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--kernels", nargs="+", default=[kernel for kernel, _ in COMPARISONS])
    parser.add_argument("--shapes", nargs="+", help="shape classes; all by default")
    options = parser.parse_args()
    chosen = [arm for arm in COMPARISONS if arm[0] in options.kernels]
    arms = list(dict.fromkeys([*(peer for arm in chosen for peer in COMPARISONS[arm]), *chosen]))
    threads = options.threads
    torch.set_num_threads(threads)
    model, device = open_model("qwen3.5-27b"), cpu_device(threads)
    ceiling = BandwidthCeiling(device)

    step, step_bytes = defaultdict(float), defaultdict(int)
    for site in model.sites:
        if options.shapes and site.shape_class not in options.shapes:
            continue
        print(site.name, flush=True)
        seconds, sizes = measure_site(
            model, site, arms, device, Timing(threads=threads, max_seconds=0.02, min_samples=1)
        )
        for key, value in seconds.items():
            step[key] += value * len(site.layers)
        for arm, size in sizes.items():
            step_bytes[arm] += size * len(site.layers)
        ceiling.admit(max(sizes[arm] / seconds[arm, 1] for arm in arms) / 1e9)

    rows = []
    for arm in arms:
        peers = COMPARISONS[arm] if arm in chosen else []
        ratios = [f"{min(step[p, m] for p in peers) / step[arm, m]:.2f}x" if peers else "" for m in DEFAULT_BATCHES]
        share = step_bytes[arm] / step[arm, 1] / 1e9 / ceiling.gbps
        rows.append([*arm, *(figure(step[arm, m] * 1e3) for m in DEFAULT_BATCHES), *ratios, f"{share:.0%}"])
    batches = [f"M={batch}" for batch in DEFAULT_BATCHES]
    print(f"{device.key}, threads {threads}, {ceiling.gbps:.1f} GB/s: ms per step, then speed over the fastest peer")
    print(as_text([Sheet("", ["<kernel", "<format", *batches, *batches, "of bw, M=1"], rows)]))


if __name__ == "__main__":
    main()
