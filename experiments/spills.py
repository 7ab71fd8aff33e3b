"""Whether any launch of our CUDA product spills registers. It needs no GPU, and takes about a minute a target.

    python experiments/spills.py sm120 sm90

The suite compiles only the launches of one model. This takes every tiling that the rule gives a target's usual card.
"""

import sys
from itertools import product
from math import ceil

from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.product import product_kernel
from quantbench.kernels.cuda.tiling import MOST_TOKENS, Card, choose_tiling
from quantbench.kernels.nvrtc.compiler import nvrtc_for
from quantbench.kernels.targets import AMPERE_ON
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.simulator.compiler_figures import SHARED_LIMITS
from quantbench.simulator.triton_launches import read_usage

FORMATS = [TileFormat("int4", 128), TileFormat("int4", 32), TileFormat("mxfp4", 32), TileFormat("nvfp4", 16)]
ROWS_FOR_EACH_PROCESSOR = 8, 40, 56, 100, 1000
KINDS = [
    *(("ONE_BLOCK", tokens, ()) for tokens in range(8, MOST_TOKENS + 1, 8)),
    ("MANY_BLOCKS", MOST_TOKENS, ()),
    *(
        ("ROUTED", tokens, (("GATING", gating), ("TOP_K", 8)))
        for tokens, gating in product((8, 16, 32, MOST_TOKENS), ("SILU", "NO_GATING"))
    ),
]


def launches(target):
    card = Card(SETTINGS[target].processors, SHARED_LIMITS[target], has_clusters=int(target[2:]) >= 90)
    found = []
    for tile_format, (kind, tokens, defines), rows in product(FORMATS, KINDS, ROWS_FOR_EACH_PROCESSOR):
        tiling = choose_tiling(card, tile_format.tile_bytes, rows * card.processors, 5120, tokens)
        found.append((tile_format, tiling[:4], ceil(tokens / 8), kind, defines))
    return list(dict.fromkeys(found))


def spilled_bytes(launch, target):
    *settings, defines = launch
    binary = product_kernel(*settings, **dict(defines)).compile(target)
    return read_usage(binary.cubin, binary.entry)[1]


def main(targets):
    has_spilled = False
    for target in targets:
        spills = {launch: spilled_bytes(launch, target) for launch in launches(target)}
        lines = [f"  {count} bytes: {launch}" for launch, count in spills.items() if count]
        print(f"{target}, NVRTC {nvrtc_for(target).version}: {len(lines)} of {len(spills)} spill", *lines, sep="\n")
        has_spilled |= bool(lines)
    return int(has_spilled)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or AMPERE_ON))
