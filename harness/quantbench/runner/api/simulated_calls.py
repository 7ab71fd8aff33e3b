"""A callable on the simulated GPU, in the caller's own process. torch is loaded by then, so it gets the thin front."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils import cpp_extension
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.runner.simulated.explaining import explained
from quantbench.runner.simulated.requests import Simulation
from quantbench.simulator.cuda_launches import CudaLauncher
from quantbench.simulator.extensions import NEEDS_THE_CUDA_BUILD
from quantbench.simulator.gpu import PtxLaunch, SimulatedGpu
from quantbench.simulator.thin_front import ThinGpu
from quantbench.simulator.triton_launches import TritonLauncher

# What the front and the two launchers set attributes of.
_PATCHED = (
    *(torch, torch.cuda, torch.library.CustomOpDef, cpp_extension),
    *(triton.runtime.driver, JITFunction, Autotuner, CudaKernel),
)
_NEEDS_A_WORKER = "cannot be simulated in pytest's own process: give the kernel to the suite, with --kernel-file"
_CALLS = 2  # the second meets whatever the first has left behind


class CallersGpu(ThinGpu):
    """Unlike a worker, the caller may have a real GPU of another kind, whose memory the executor cannot read."""

    is_given_activations = False  # a callable's first input may be anything

    def launch(self, launch: PtxLaunch, *arguments: Any, **options: Any) -> None:
        with self.keeping_faults(), torch._C.DisableTorchFunction():
            if elsewhere := [one.device for one in launch.arguments if isinstance(one, Tensor) and not one.is_cpu]:
                raise Unsupported(f"a tensor was made on {elsewhere[0]} before the test began: make it in the test")
        super().launch(launch, *arguments, **options)


@contextmanager
def simulated_gpu(target: str) -> Iterator[SimulatedGpu]:
    """Inside, `device="cuda"` works and every launch is simulated. Afterwards, torch and Triton are as they were."""
    before = [dict(vars(owner)) for owner in _PATCHED]
    gpu = CallersGpu(target)
    CudaLauncher(gpu)
    TritonLauncher(gpu)
    Autotuner.run = _forgetting(Autotuner.run)
    replaced = [
        (owner, name, value)
        for owner, attributes in zip(_PATCHED, before, strict=True)
        for name, value in attributes.items()
        if vars(owner)[name] is not value
    ]
    try:
        with gpu.host_code():
            yield gpu
    finally:
        for owner, name, value in replaced:
            setattr(owner, name, value)


def _forgetting(tune: Callable[..., Any]) -> Callable[..., Any]:
    """The simulated GPU draws a config at random. A real one must not find that in the tuner's cache."""

    def run(tuner: Autotuner, *arguments: Any, **options: Any) -> Any:
        with patch.multiple(tuner, cache={}, cache_results=False):
            return tune(tuner, *arguments, **options)

    return run


def check_calls(
    gpu: SimulatedGpu, function: Callable[..., Any], inputs: Sequence[Any], check: Callable[[object], float]
) -> Simulation:
    """Each call gets copies of the inputs. `check` takes its output, and returns the relative error."""
    gpu.begin_case()
    errors = []
    for _ in range(_CALLS):
        arguments = [value.to("cpu", copy=True) if isinstance(value, Tensor) else value for value in inputs]
        try:
            output = gpu.call(lambda *_, given=arguments: function(*given), *filter(torch.is_tensor, arguments))
        except Exception as error:
            gpu.raise_fault()  # a launch's own comes before whatever the host code made of it
            raise gap_behind(error, is_the_kernels=True) or explained(error, has_cuda=True) from None
        if not gpu.launch_count:
            raise NotSimulated("it launches nothing through Triton or cuda_kernel, so there is no PTX to run")
        with torch._C.DisableTorchFunction():  # our own tensors need not pass for a GPU's
            errors.append(check(output))
    return Simulation(max(errors), gpu.lines)


def gap_behind(error: Exception, is_the_kernels: bool = False) -> NotSimulated | None:
    """If it was raised only because the GPU is not real. A test's own assertion never was."""
    is_torchs = "/torch/cuda/" in traceback.extract_tb(error.__traceback__)[-1].filename
    if isinstance(error, KernelFault) or (isinstance(error, AssertionError) and not (is_the_kernels or is_torchs)):
        return None
    ours = explained(error, has_cuda=False)
    if isinstance(ours, NotSimulated) or (
        isinstance(ours, InputError | Unsupported) and NEEDS_THE_CUDA_BUILD in str(ours)
    ):
        return NotSimulated(str(ours).replace(NEEDS_THE_CUDA_BUILD, _NEEDS_A_WORKER))
    return None
