"""What `quantbench quantize torch` saves: codes int8 [N, K], scales [N], and smoothing [K], which multiplies x."""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    stored = containers.eight_bit(module, declared.scheme, ".scales", codes=".codes")
    return containers.smoothed(module, stored, ".smoothing")
