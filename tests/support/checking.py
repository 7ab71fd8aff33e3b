"""Putting a kernel through the suite's own checks, outside pytest's matrix."""

from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.operation import Operands
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import RAGGED_SIZES, draw_trials
from quantbench.runner.devices import torch_threads
from quantbench.runner.timing.sampling import take_samples
from quantbench.runner.timing.timers import Timing, prepare_copies
from support.samples import FAKE_SMALL_CACHE_CPU

BRIEF = Timing(max_seconds=0, min_samples=12)


def built_in(name):
    return next(kernel for kernel in load_kernels() if kernel.name == name)


def as_kernel(function, dtype, activations=None, **declared):
    dtype = str(dtype).removeprefix("torch.")
    return Kernel("probe", (), (), dtype=dtype, activations=activations, function=function, **declared)


def check_and_time(kernel, layer, rows, device=FAKE_SMALL_CACHE_CPU, timing=BRIEF):
    """`layer` may also be another operation's operands."""
    arithmetic = kernel.arithmetic_on(device.target)
    operands = (layer if isinstance(layer, Operands) else LinearOperands(layer)).cast(arithmetic.dtype)
    ragged = [size for size in RAGGED_SIZES if size != rows]
    trials = draw_trials(operands, arithmetic, [rows], ragged)
    copies = prepare_copies(kernel.prepare, operands, device, timing.hot)
    prepared = CheckedKernel(copies, operands, trials[rows], device, timing)
    with torch_threads(timing.threads):
        prepared.check_before_timing()
        samples = take_samples(prepared.sample, prepared.timer, device, timing).samples
        prepared.check_after_timing()
        prepared.check_ragged([trials[size][0] for size in ragged])
    return prepared.rel_error, samples
