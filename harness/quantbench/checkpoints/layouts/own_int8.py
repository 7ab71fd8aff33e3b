"""What `quantbench quantize torch` saves: codes int8 [N, K], scales [N], and smoothing [K], which multiplies x."""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.formats.schemes import INT8


def describe(module: Module) -> Stored:
    stored = containers.eight_bit(module, INT8, INT8.block, ".scales", codes=".codes")
    return containers.smoothed(module, stored, ".smoothing")
