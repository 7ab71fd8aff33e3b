"""Whose fault an error of a kernel's host code is: the kernel's, or that of a GPU which is not quite there."""

import re
import traceback
from pathlib import Path

import triton
from triton.runtime.errors import InterpreterError as TritonStopped

from quantbench.errors import InputError, InterpreterError, KernelFault, NotSimulated, Unsupported, first_line
from quantbench.runner.worker.child import describe_error
from quantbench.simulator.extensions import NEEDS_THE_CUDA_BUILD
from quantbench.simulator.thin_front import Unanswered


def explained(error: Exception, has_cuda: bool) -> Exception:
    """As one of ours. With `has_cuda`, torch's tensors are truly on `cuda:0`."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    if isinstance(cause, KernelFault | Unsupported | InputError):
        return cause
    described = f"{type(cause).__name__}: {first_line(cause)}"
    if isinstance(error, TritonStopped) and isinstance(cause, NotImplementedError):
        return InterpreterError(first_line(cause))
    if isinstance(error, TritonStopped) and not _is_kernels_assertion(cause):
        return InterpreterError(f"{described}\n\n{describe_error(cause)}")
    if not has_cuda and (isinstance(cause, Unanswered) or _wants_a_gpu(error)):
        return NotSimulated(f"its host code ({first_line(cause)}) {NEEDS_THE_CUDA_BUILD}")
    return KernelFault(describe_error(error) if cause is error else f"{described}\n\n{describe_error(error)}")


def _is_kernels_assertion(error: BaseException) -> bool:
    """`assert` or tl.device_assert, and not one of Triton's own."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, AssertionError) and (not _is_in_triton(frame) or "assert" in frame.name)


def _is_in_triton(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(triton.__file__).parent)


def _wants_a_gpu(error: Exception) -> bool:
    """Raised outside Triton, by a line or with a message that speaks of the device."""
    frames = traceback.extract_tb(error.__traceback__)
    if "/torch/cuda/" in frames[-1].filename:
        return True
    is_refusal = isinstance(error, AssertionError | RuntimeError | ImportError | OSError | ValueError)
    speaks_of_it = re.search(r"(?i)cuda|gpu|nvidia|cpu", f"{frames[-1].line} {error}")
    return is_refusal and bool(speaks_of_it) and not any(map(_is_in_triton, frames))
