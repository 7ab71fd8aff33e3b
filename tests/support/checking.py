"""Putting a kernel through the suite's own checks, outside pytest's matrix."""

import torch

from quantbench.checkpoints.model import open_model
from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.operations import operation_named
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.operation import Operands, Problem
from quantbench.operations.probe import Subject, copy_of
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.feeding import Feeder, as_kernel_faults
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


def run_probes(kernel, problem, kinds=("check",), name=None, selected_rows=(1, 8, 16, 64)):
    """On a CPU, in this process. Returns what could not be checked."""
    arithmetic = kernel.arithmetic_on("cpu")
    operands = problem.operation.load(problem).cast(arithmetic.dtype)
    subject, make = Subject(operands, arithmetic, selected_rows, kernel.refuses), copy_of(operands)
    own_call = kernel.prepare(make(torch.device("cpu")), "cpu")
    feeder = Feeder(
        lambda given: kernel.prepare(given, "cpu"), own_call, make, FAKE_SMALL_CACHE_CPU, BRIEF, as_kernel_faults
    )
    probes = [probe for probe in problem.operation.probes(problem) if probe.kind in kinds]
    probes = [probe for probe in probes if name is None or name in probe.name]
    assert probes
    with torch_threads(1):
        return [gap for probe in probes for feed in probe.feeds(subject) for gap in feeder.check(feed, probe.kind)]


def problem_for(op, model, request, world=1, options=(), batch=None):
    operation, opened = operation_named(op), open_model(model)
    return Problem(operation, opened, world, operation.sites(opened)[0], request, options, batch)
