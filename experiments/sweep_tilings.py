"""Time cuda_int4's tilings on this GPU, and set the rule's choices against the best that were found.

    python experiments/sweep_tilings.py [--seconds 60] [--storage baselines]

It starts from the rule's choice and works outwards, for as long as it has. Every tiling is checked before it is timed.
"""

import argparse
import math
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch

from quantbench.checkpoints.architectures.decoder import DEFAULT_MODEL
from quantbench.checkpoints.model import open_model
from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.files.saving import require_writable_file, write_atomically
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear, Part
from quantbench.formats.schemes import INT4
from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.product import LinearProduct, product_kernel
from quantbench.kernels.cuda.tiling import Card, ProductTiling
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.kernels.targets import AMPERE_ON
from quantbench.runner.cases.matrix import DEFAULT_BATCHES
from quantbench.runner.devices import gpu_device, usable_cores
from quantbench.runner.timing.timers import Copies, Timing, make_timer

FORMAT = TileFormat("int4", 128)
HEADING = "K,N,M,overlaps,row_tiles,row_warps,k_warps,stages,splits,us"
MOST_ERROR = 1e-2  # bfloat16's roundings give 3e-3


def layers_of_a_step():
    """(K, N) -> its calls in one decode step"""
    model, calls = open_model(DEFAULT_MODEL), Counter()
    for site in model.sites:
        calls[site.shape.shard_shape(site.projections, model.default_world)] += len(site.layers)
    return calls


def candidates(card, chosen, k, n, m):
    """Those that fit, the nearest to `chosen` first."""
    splits = (1, 2, 3, 4, 6, 8) if card.has_clusters else (1,)
    tilings = (ProductTiling(*sizes) for sizes in product((1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8), (3, 4, 6), splits))
    others = [
        tiling
        for tiling in tilings
        if 128 <= tiling.threads <= 512 and tiling.shared_bytes(FORMAT.tile_bytes, m) <= card.shared_bytes
        if tiling.splits * tiling.k_warps <= k // 128 and tiling != chosen
        if math.ceil(n / tiling.rows) * tiling.splits >= card.processors / 2
    ]
    return [
        chosen,
        *sorted(others, key=lambda other: math.dist(list(map(math.log, other)), list(map(math.log, chosen)))),
    ]


def random_layer(k, n, place):
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=place)
    zeros = torch.randint(16, (n, k // 128), dtype=torch.uint8, device=place)
    return Linear(
        (Part(Int4Weight(scheme=INT4, codes=codes, scales=torch.rand(zeros.shape, device=place), zeros=zeros)),)
    )


def seconds_of(tiling, products, copies, x, expected, device):
    copies.calls = [partial(call, tiling=tiling) for call in products]
    timer = make_timer(device, copies, (x,), Timing())
    samples = [timer.sample() for _ in range(5)]
    error = (samples[-1][1].float() - expected).norm() / expected.norm()
    if not error < MOST_ERROR:
        raise KernelFault(f"{tiling} is wrong at M={len(x)}: its error is {error:.1e}")
    return statistics.median(seconds for seconds, _ in samples)


def sweep(device, layers, batches, seconds):
    """(K, N, M) -> tiling -> seconds, with the rule's choice first. Each gets an even share of the time."""
    card, architecture, end = Card.at_hand(), CudaKernel.launcher.architecture(), time.monotonic() + seconds
    times = {}
    for k, n in layers:
        layer = random_layer(k, n, device.torch_device)
        copies = Copies(lambda _, layer=layer: LinearProduct(layer, overlaps=False), n * k // 2, device, hot=False)
        products = copies.calls
        for m in batches:
            x = torch.randn(m, k, device=device.torch_device).bfloat16()
            expected = x.float() @ layer.dequantize().T
            deadline = time.monotonic() + (end - time.monotonic()) / (len(layers) * len(batches) - len(times))
            tilings, own = candidates(card, products[0].tiling_for(m), k, n, m), times.setdefault((k, n, m), {})
            compilers = ThreadPoolExecutor(usable_cores())
            kernels = {
                tiling[:4]: product_kernel(FORMAT, tiling[:4], math.ceil(m / 8), "ONE_BLOCK") for tiling in tilings
            }
            compiled = {block: compilers.submit(kernel.compile, architecture) for block, kernel in kernels.items()}
            try:
                for tiling in tilings:
                    compiled[tiling[:4]].result()
                    own[tiling] = seconds_of(tiling, products, copies, x, expected, device)
                    if time.monotonic() > deadline:
                        break
            finally:
                compilers.shutdown(wait=False, cancel_futures=True)
    return times


def as_csv(times):
    rows = (
        ",".join(map(str, (*size, 0, *tiling, f"{own[tiling] * 1e6:.3f}")))
        for size, own in times.items()
        for tiling in sorted(own, key=own.get)
    )
    return "\n".join([HEADING, *rows, ""])


def summary(times, layers):
    lines = ["ms per decode step of cuda_int4", f"{'M':>4} {'rule':>7} {'best':>7} {'ratio':>6} {'tilings':>8}"]
    for batch in dict.fromkeys(m for *_, m in times):
        own = {size: list(times[*size, batch].values()) for size in layers}
        rule, best = (sum(calls * pick(own[size]) for size, calls in layers.items()) for pick in (lambda s: s[0], min))
        count = sum(map(len, own.values()))
        lines.append(f"{batch:>4} {rule * 1e3:>7.2f} {best * 1e3:>7.2f} {rule / best:>6.3f} {count:>8}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--storage", type=Path, default=Path(__file__).parents[1] / "baselines")
    options, gpu = parser.parse_args(), gpu_device()
    if not 0 <= options.seconds < math.inf:
        sys.exit(f"--seconds cannot be {options.seconds}: give a time, such as 60")
    if not gpu or gpu.target not in AMPERE_ON:
        sys.exit("the sweep needs an NVIDIA GPU of sm80 or later, and torch finds none")
    try:
        require_writable_file(path := options.storage / gpu.key / "tilings.csv")
        found = sweep(gpu, layers_of_a_step(), DEFAULT_BATCHES, options.seconds)
        write_atomically(path, as_csv(found))
    except (InputError, KernelFault, Unsupported) as error:
        sys.exit(str(error))
    print(f"{summary(found, layers_of_a_step())}\nsaved {path}")
