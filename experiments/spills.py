"""Whether any launch of our CUDA kernels spills registers. It needs no GPU, and takes about a minute a target.

    python experiments/spills.py sm120 sm90

The suite compiles only the launches of one model. This takes every tiling that the rule gives a target's usual card.
"""

import sys
from itertools import product
from math import ceil

from quantbench.formats.schemes import WHOLE
from quantbench.kernels.cuda.packing import TileFormat
from quantbench.kernels.cuda.product import product_kernel
from quantbench.kernels.cuda.prologue import prologue_kernel
from quantbench.kernels.cuda.quantizers import block_quantizer, token_quantizer
from quantbench.kernels.cuda.tiling import Card, choose_tiling
from quantbench.kernels.nvrtc.compiler import nvrtc_for
from quantbench.kernels.targets import ADA_ON, AMPERE_ON, HOPPER_ON
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.simulator.compiler_figures import SHARED_LIMITS
from quantbench.simulator.triton_launches import read_usage

FOUR_BITS = [("int4", 128), ("int4", 32), ("mxfp4", 32), ("nvfp4", 16)]
EIGHT_BITS = [("int8", WHOLE), ("int8", 128), ("fp8", WHOLE), ("fp8", 128)]
TARGETS = "sm70", *AMPERE_ON
ROWS_FOR_EACH_PROCESSOR = 8, 40, 56, 100, 1000


def formats_of(target):
    if target == "sm70":
        return [TileFormat(*sizes, "float16") for sizes in FOUR_BITS + EIGHT_BITS]
    codes = [sizes for sizes in EIGHT_BITS if sizes[0] == "int8" or target in ADA_ON]
    codes += FOUR_BITS[2:] if target == "sm120" else []
    return [*(TileFormat(*sizes) for sizes in FOUR_BITS), *(TileFormat(*sizes, "codes") for sizes in codes)]


def kinds_of(tile_format):
    """Each with its number of tokens, and its further macros."""
    most = tile_format.most_tokens
    yield from (("ONE_BLOCK", tokens, {}) for tokens in range(8, most + 1, 8))
    yield "MANY_BLOCKS", most, {}
    if tile_format.operands == "bfloat16":
        for tokens, gating in product((8, 16, 32, most), ("SILU", "NO_GATING")):
            yield "ROUTED", tokens, {"GATING": gating, "TOP_K": 8}


def products(target):
    card = Card(SETTINGS[target].processors, SHARED_LIMITS[target], target in HOPPER_ON, is_volta=target == "sm70")
    for tile_format, rows in product(formats_of(target), ROWS_FOR_EACH_PROCESSOR):
        for kind, tokens, defines in kinds_of(tile_format):
            sizes = tile_format.tile_bytes, rows * card.processors, 5120, tokens
            tiling = choose_tiling(card, *sizes, token_bytes=tile_format.token_bytes)
            settings = tile_format, tiling[:4], ceil(tokens / 8), kind
            yield f"product {settings} {defines}", product_kernel(*settings, **defines)


def prologues(target):
    is_volta = target == "sm70"
    steps = [(True, False), (True, True), (False, True)] if target in HOPPER_ON else [(True, False)]
    calls = [
        (prologue_kernel, *step, tokens, for_quantizer)
        for step, tokens, for_quantizer in product(steps, (1, 2, 4), {False, is_volta})
    ]
    if target not in HOPPER_ON:
        calls += [(token_quantizer, "fp8", True, rotates) for rotates in (False, True)]
    for base, group, operands in formats_of(target):
        if operands == "codes" and base.endswith("fp4"):
            calls += [(block_quantizer, base, group, finds_scale) for finds_scale in {False, base == "nvfp4"}]
        elif operands == "codes":
            calls.append((token_quantizer, base))
    return [(f"{make.__name__} {settings}", make(*settings)) for make, *settings in calls]


def spilled_bytes(kernel, target):
    binary = kernel.compile(target)
    return read_usage(binary.cubin, binary.entry)[1]


def main(targets):
    has_spilled = False
    for target in targets:
        kernels = dict([*products(target), *prologues(target)])
        spills = {launch: spilled_bytes(kernel, target) for launch, kernel in kernels.items()}
        lines = [f"  {count} bytes: {launch}" for launch, count in spills.items() if count]
        print(f"{target}, NVRTC {nvrtc_for(target).version}: {len(lines)} of {len(spills)} spill", *lines, sep="\n")
        has_spilled |= bool(lines)
    return int(has_spilled)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TARGETS))
