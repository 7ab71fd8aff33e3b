"""The native attention kernel against the memory's bandwidth, and against torch's attention on a bfloat16 cache.

    python experiments/attention_targets.py
    python experiments/attention_targets.py --threads 2 --models qwen3-30b-a3b

Uses the suite's own caches, checks and cold timer, at TP=2. The kernels take short turns, so that a machine whose speed
drifts slows them all alike. "unpaged" is torch's attention alone, on keys and values that were gathered beforehand.
"""

import argparse

import torch
from turns import time_kernels

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import load_kernels
from quantbench.operations import OPERATIONS
from quantbench.operations.operation import Problem
from quantbench.operations.trial import Arithmetic
from quantbench.phrases import duration
from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.devices import cpu_device
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.timers import Timing, prepare_copies

ARMS = [("native", "dense"), ("native", "fp8"), ("native", "nvfp4"), ("torch", "dense"), ("unpaged", "dense")]


def unpaged(cache, target):
    gathered = {}

    def one(q, table, length):
        if (key := (int(table[0]), length)) not in gathered:
            pair = (pages[table.long()].transpose(0, 1).flatten(1, 2) for pages in (cache.keys, cache.values))
            gathered[key] = [tokens[None, :, :length].contiguous() for tokens in pair]
        grouped = q.unflatten(0, (1, cache.kv_heads, -1))
        out = torch.nn.functional.scaled_dot_product_attention(grouped, *gathered[key], scale=cache.softmax_scale)
        return out.flatten(0, 2)

    return lambda q, page_table, lengths: torch.stack(list(map(one, q, page_table, lengths.tolist())))


def measure(model, batch, context, device, timing):
    """arm -> seconds, arm -> bytes, and the heads in a group"""
    attention = OPERATIONS["attention"]
    prepare = {kernel.name.removesuffix("_attention"): kernel.prepare for kernel in load_kernels()}
    prepare["unpaged"] = unpaged
    subjects, sizes = {}, {}
    for arm in ARMS:
        problem = Problem(attention, model, 2, attention.sites(model)[0], arm[1], (("context", context),), batch)
        operands = attention.load(problem)
        trials = draw_trials(operands, Arithmetic(torch.bfloat16), [batch])[batch]
        copies, sizes[arm] = prepare_copies(prepare[arm[0]], operands, device, hot=False), operands.stored_bytes
        for call in copies.calls:
            call(*trials[1].inputs)
        subjects[arm] = CheckedKernel(copies, operands, trials, device, timing)
    heads = attention.dimensions(problem)
    return time_kernels(subjects, timing), sizes, heads["heads"] // heads["kv"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", default=["llama-3.1-8b", "qwen3.5-27b"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--context", type=int, default=4096)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device, timing = cpu_device(options.threads), Timing(threads=options.threads, max_seconds=0.04, min_samples=3)
    rows = []
    for name in options.models:
        for batch in options.batches:
            seconds, sizes, group = measure(open_model(name), batch, options.context, device, timing)
            ceiling = BandwidthCeiling(device)  # beside each group of times, since it drifts too
            for arm in ARMS:
                share = sizes[arm] / seconds[arm] / 1e9 / ceiling.gbps
                ratios = (f"{seconds[peer, 'dense'] / seconds[arm]:.2f}x" for peer in ("torch", "unpaged"))
                rows.append(
                    [name, group, batch, *arm, duration(seconds[arm]), f"{ceiling.gbps:.1f}", f"{share:.0%}", *ratios]
                )
    print(f"{device.key}, threads {options.threads}, context {options.context}")
    headers = ["<model", "group", "M", "<kernel", "<cache", "time", "bw, GB/s", "of bw", "vs torch", "vs unpaged"]
    print(as_text([Sheet("", headers, rows)]))


if __name__ == "__main__":
    main()
