"""Making one case's calls for a profiler. No reference is computed, and no output is looked at."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from quantbench.files.saving import staging_beside
from quantbench.kernels.registry import Kernel
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, kernel_threads
from quantbench.runner.timing.timers import Timing, prepare_copies

NVTX_RANGE = "quantbench"


def profile_calls(
    case: Case,
    kernel: Kernel,
    device: Device,
    timing: Timing,
    calls: int,
    seconds: float,
    trace: Path | None,
    perf_control: Path | None,
) -> int:
    """The number of calls that were made. They take the copies in turn, as timed calls do."""
    kernel.backend.load()
    dtype = kernel.dtype_on(case.target)
    operands = case.operation.load(case.problem).cast(dtype)
    inputs = [tensor.to(device.torch_device) for tensor in operands.draw(Draw(case.rows, "plain"), Arithmetic(dtype))]
    with torch.no_grad(), kernel_threads(timing.threads):
        copies = prepare_copies(kernel.prepare, operands, device, timing.hot).calls
        for call in copies:  # compiling and tuning
            call(*inputs)
        with ExitStack() as marks:
            if trace:
                marks.enter_context(_traced(trace, case.id))
            if device.is_gpu:
                marks.enter_context(_marked_for_nvidia(case.id))
            if perf_control:
                perf_control.write_text("enable\n")
                marks.callback(perf_control.write_text, "disable\n")
            made, deadline = 0, time.monotonic() + seconds
            while made < calls or time.monotonic() < deadline:
                copies[made % len(copies)](*inputs)
                made += 1
    return made


@contextmanager
def _marked_for_nvidia(name: str) -> Iterator[None]:
    """ncu and nsys can wait for either the NVTX range or the profiler's start."""
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(NVTX_RANGE), torch.cuda.nvtx.range(name):
        yield
        torch.cuda.synchronize()


@contextmanager
def _traced(path: Path, name: str) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler, torch.profiler.record_function(name):
        yield
    with staging_beside(path) as staging:
        profiler.export_chrome_trace(str(staging / path.name))
        (staging / path.name).replace(path)
