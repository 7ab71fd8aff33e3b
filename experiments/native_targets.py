"""The native kernels' decode step against their peers', the memory's bandwidth and the integer multiplier's peak.

    python experiments/native_targets.py --threads 1
    python experiments/native_targets.py --kernels native_mxfp4 native_fp8 --shapes mlp_down

Uses the suite's own layers, checks and cold timer. Unlike the suite, it lets the kernels of one shape take short turns,
so that a machine whose speed drifts slows them all alike. llama.cpp's products need the ggml extra.
"""

import argparse
import time
from collections import defaultdict

import torch
from turns import time_kernels

from quantbench.checkpoints.model import open_model
from quantbench.kernels.native.library import default_core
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

KERNELS = {kernel.name: kernel for kernel in load_kernels()}
ORT = [("ort_nbits4", request) for request in ("int4:g128", "int4:g128:sym", "int4:g256:sym")]
ORT_16 = [("ort_nbits4", request) for request in ("int4:g16", "int4:g16:sym")]
INT4, MXFP4 = ("native_int4", "int4"), ("native_mxfp4", "mxfp4")
FLOAT32 = [("torch_dense_fp32", "dense")]
# (kernel, format), and its peers, of which the fastest counts
COMPARISONS = [
    (INT4, ORT),
    (("native_int4", "int4:g32:sym"), [("ggml_q4_0", "int4:g32:sym")]),
    (("native_int4", "int4:g32"), [("ggml_q4_1", "int4:g32")]),
    (MXFP4, ORT),
    (MXFP4, [("ggml_mxfp4", "mxfp4")]),
    (("native_nvfp4", "nvfp4"), ORT_16),
    (("native_nvfp4", "nvfp4"), [("ggml_nvfp4", "nvfp4")]),
    *((("native_int8", "int8"), [(peer, "int8")]) for peer in ("ort_nbits8", "torch_fbgemm_int8", "ggml_q8_0")),
    (("native_fp8", "fp8"), FLOAT32),
    (("native_fp8", "fp8"), [("ggml_fp8", "fp8")]),
    (("native_bf16", "dense"), FLOAT32),
    (("native_bf16", "dense"), [("ggml_bf16", "dense")]),
    (("native_paro_int4", "paro_int4"), [INT4]),
    *(((f"native_paro_mxfp4_{variant}", "paro_mxfp4"), [MXFP4]) for variant in ("two_pass", "fused", "single")),
]


def multiplier_peak():
    """Products of bytes a second on one core, each with its addition, and with nothing to decode or scale."""
    rates = []
    for _ in range(15):
        start = time.thread_time()
        rates.append(default_core().qb_multiply_bytes(2**17) / (time.thread_time() - start))
    return max(rates)


def measure_site(model, site, arms, device, timing):
    """(arm, M) -> seconds, arm -> weight bytes, and the number of weights"""
    subjects, sizes = defaultdict(dict), {}
    for arm in arms:
        kernel, operands = KERNELS[arm[0]], LinearOperands(*model.load(site, arm[1], rank=0, world=2))
        operands = operands.cast(kernel.dtype_on("cpu"))
        copies, sizes[arm] = prepare_copies(kernel.prepare, operands, device, hot=False), operands.stored_bytes
        for batch, trials in draw_trials(operands, kernel.arithmetic_on("cpu"), DEFAULT_BATCHES).items():
            subjects[batch][arm, batch] = CheckedKernel(copies, operands, trials, device, timing)
    times = {key: seconds for own in subjects.values() for key, seconds in time_kernels(own, timing).items()}
    return times, sizes, operands.layer.in_features * operands.layer.out_features


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--kernels", nargs="+", default=list(KERNELS), help="ours; all by default")
    parser.add_argument("--peers", nargs="+", default=list(KERNELS), help="all by default")
    parser.add_argument("--shapes", nargs="+", help="shape classes; all by default")
    options = parser.parse_args()
    peer_names = [name for name in options.peers if name in KERNELS and not KERNELS[name].backend.is_absent]
    chosen = [(arm, peers) for arm, peers in COMPARISONS if arm[0] in options.kernels and peers[0][0] in peer_names]
    if not chosen:
        parser.error("no comparison has one of these kernels and one of these peers: see COMPARISONS")
    arms = list(dict.fromkeys(own for arm, peers in chosen for own in (*peers, arm)))
    threads = options.threads
    torch.set_num_threads(threads)
    model, device = open_model("qwen3.5-27b"), cpu_device(threads)
    ceiling = BandwidthCeiling(device)

    step, step_bytes, weights, peak = defaultdict(float), defaultdict(int), 0, 0.0
    for site in model.sites:
        if options.shapes and site.shape_class not in options.shapes:
            continue
        print(site.name, flush=True)
        seconds, sizes, size_of_layer = measure_site(
            model, site, arms, device, Timing(threads=threads, max_seconds=0.02, min_samples=1)
        )
        for key, value in seconds.items():
            step[key] += value * len(site.layers)
        for arm, size in sizes.items():
            step_bytes[arm] += size * len(site.layers)
        weights += size_of_layer * len(site.layers)
        peak = max(peak, threads * multiplier_peak())
        ceiling.admit(max(sizes[arm] / seconds[arm, 1] for arm in arms) / 1e9)

    times = []
    for arm in arms:
        shares = [f"{step_bytes[arm] / step[arm, 1] / 1e9 / ceiling.gbps:.0%}"]
        for m in DEFAULT_BATCHES[1:]:
            shares.append(f"{m * weights / step[arm, m] / peak:.0%}" if KERNELS[arm[0]].activations else "")
        times.append([*arm, *(figure(step[arm, m] * 1e3) for m in DEFAULT_BATCHES), *shares])
    ratios = [
        [*arm, peers[0][0], *(f"{min(step[peer, m] for peer in peers) / step[arm, m]:.2f}x" for m in DEFAULT_BATCHES)]
        for arm, peers in chosen
    ]
    batches = [f"M={batch}" for batch in DEFAULT_BATCHES]
    shares = ["of bw\nM=1", *(f"of peak\n{batch}" for batch in batches[1:])]
    print(f"{device.key}, threads {threads}, {ceiling.gbps:.1f} GB/s, {peak / 1e9:.0f} G products of bytes a second")
    sheets = [
        Sheet("ms per step", ["<kernel", "<format", *batches, *shares], times),
        Sheet("speed over the peer", ["<kernel", "<format", "<peer", *batches], ratios),
    ]
    print(as_text(sheets))


if __name__ == "__main__":
    main()
