"""Putting a kernel through the suite's own checks, outside pytest's matrix."""

from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.measure.devices import torch_threads
from quantbench.measure.subject import Subject, as_given_to, draw_trials, prepare_copies
from quantbench.measure.timers import Timing
from samples import FAKE_SMALL_CACHE_CPU

BRIEF = Timing(max_seconds=0, min_samples=12)


def built_in(name):
    return next(kernel for kernel in load_kernels() if kernel.name == name)


def as_kernel(function, dtype, activations=None):
    return Kernel(function, formats=(), targets=(), dtype=dtype, activations=activations)


def check_and_time(kernel, layer, rows, device=FAKE_SMALL_CACHE_CPU, timing=BRIEF):
    dtype = kernel.dtype_on(device.target)
    layer = as_given_to(layer, dtype)
    trials = draw_trials(layer, dtype, kernel.activations, {rows: rows})[rows]
    subject = Subject(prepare_copies(kernel, layer, device, timing.hot), trials, device, timing)
    with torch_threads(timing.threads):
        subject.check_before_timing()
        samples = subject.time().samples
        subject.check_after_timing()
    return subject.rel_error, samples
