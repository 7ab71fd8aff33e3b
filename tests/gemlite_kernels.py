"""The built-in GemLite adapters, declared as a user's would be, which gives them the checks that need no GPU."""

import triton
import triton.language as tl
from gemlite import quant_utils

import quantbench
from quantbench.kernels.registry import load_kernels


@triton.jit
def round_half_up(values):
    return tl.floor(values + 0.5)


if triton.knobs.runtime.interpret:  # which cannot run the libdevice call that GemLite rounds INT8 with
    quant_utils.round_triton = round_half_up


def declare(built_in):
    def prepare(layer):
        return built_in.function(layer)

    prepare.__name__ = built_in.name
    arithmetic = vars(built_in.arithmetic_on(built_in.targets[0]))
    quantbench.kernel(formats=built_in.formats, targets=built_in.targets, **arithmetic)(prepare)


for kernel in load_kernels():
    if kernel.backend.name == "gemlite":
        declare(kernel)
