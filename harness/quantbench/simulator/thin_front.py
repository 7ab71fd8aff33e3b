"""The simulated GPU on a build of torch that has no CUDA: CPU tensors pass for its own, and it answers questions."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from quantbench.errors import NotSimulated
from quantbench.kernels.triton.settings import SETTINGS
from quantbench.simulator.compiler_figures import SHARED_LIMITS
from quantbench.simulator.extensions import NEEDS_THE_CUDA_BUILD, refuse_cuda_extensions
from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.new_memory import fill_with_nan

_CLAIMED = torch.device("cuda", 0)
_CLAIMS: dict[object, object] = {
    torch.Tensor.device.__get__: _CLAIMED,
    torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    torch.Tensor.get_device: 0,
}
_UNWRITTEN = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
# Between the host and a GPU, which waits for all that is before it.
_MAY_COPY = (
    "to",
    "cpu",
    "tensor",
    "as_tensor",
    "item",
    "tolist",
    "numpy",
    "equal",
    "__bool__",
    "__float__",
    "__setitem__",
)
_WARP = 32


class Unanswered(AttributeError):
    """Host code asked what only a real device knows. That is a gap of ours, and no fault of the kernel's."""


class _Answers(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise Unanswered(f"it asks for {name}")


class _Properties(dict):
    def __missing__(self, name: str) -> Any:
        raise Unanswered(f"it asks for {name}")


class ThinGpu(SimulatedGpu):
    """It patches torch and Triton, for the rest of this process's life."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        triton.runtime.driver.set_active(absent_driver(target))
        _answer_for_torch(target)
        torch.cuda.synchronize = self._synchronize
        refuse_cuda_extensions(NEEDS_THE_CUDA_BUILD)
        torch.compile = _refusing_compile  # type: ignore[assignment]

    def host_code(self) -> "CpuAsGpu":
        return CpuAsGpu(self)

    def _synchronize(self, device: object = None) -> None:
        self.begin_other_work()
        self.end_other_work()


def _refusing_compile(function: object = None, **_: object) -> Callable[..., object]:
    """Only the call is refused, since a library may compile what the kernel never calls."""

    def refuse(*_: object, **__: object) -> None:
        raise NotSimulated(f"torch.compile {NEEDS_THE_CUDA_BUILD}")

    return refuse if function else _refusing_compile


def absent_driver(target: str) -> Any:
    """Stands in for Triton's driver. It describes the target's usual card, and can launch nothing."""
    kind, architecture = ("hip", target) if target.startswith("gfx") else ("cuda", int(target[2:]))
    properties = _Properties(
        max_shared_mem=SHARED_LIMITS[target],
        multiprocessor_count=SETTINGS[target].processors,
        warpSize=_WARP,
        max_num_regs=2**16,
    )
    return _Answers(
        get_current_target=lambda: GPUTarget(kind, architecture, _WARP),
        get_current_device=lambda: target,  # Triton keeps compiled kernels apart by this
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: _CLAIMED,
        get_device_capability=lambda device=None: _capability(target),
        utils=_Answers(get_device_properties=lambda device: properties),
    )


def _answer_for_torch(target: str) -> None:
    major, minor = _capability(target)
    properties = _Answers(
        name=target,
        major=major,
        minor=minor,
        multi_processor_count=SETTINGS[target].processors,
        shared_memory_per_block_optin=SHARED_LIMITS[target],
        warp_size=_WARP,
    )
    answers = {
        **dict.fromkeys(["empty_cache", "set_device"]),
        "is_available": True,
        "is_bf16_supported": major >= 8,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": target,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer, getattr(torch.cuda, name)))
    torch.cuda.device = torch.cuda.device_of = lambda *_: nullcontext()  # type: ignore[assignment, misc]
    # The dispatcher would run a custom operator's body outside CpuAsGpu, or find no code for a CPU tensor.
    operator: Any = torch.library.CustomOpDef
    operator.__call__ = lambda self, *args, **kwargs: self._init_fn(*args, **kwargs)


def _capability(target: str) -> tuple[int, int]:
    return (12, 0) if target.startswith("gfx") else divmod(int(target[2:]), 10)


def _answering(answer: object, original: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        # torch itself would go on to use the device.
        is_torch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        return original(*args, **kwargs) if is_torch else answer

    return ask


class CpuAsGpu(TorchFunctionMode):
    """`device="cuda"` and `.cuda()` give CPU tensors, and those say that they are on `cuda:0`."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _CLAIMS and args[0].is_cpu:
            return _CLAIMS[function]
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device:
            return function(*args, **kwargs or {})
        result = function(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})
        if function in _UNWRITTEN and result.is_cpu:
            fill_with_nan(result.data_ptr(), result.untyped_storage().nbytes())
        elif function not in _UNWRITTEN and (written := _written_by(function, args, kwargs or {}, result)) is not None:
            self._gpu.begin_other_work()
            self._gpu.end_other_work(written)
        return result


def _written_by(function: Callable, args: tuple, kwargs: dict, result: object) -> list[torch.Tensor] | None:
    """What its kernel surely writes on a GPU, or None if it gives the GPU nothing to do."""
    name = getattr(function, "__name__", "")
    if name in _MAY_COPY or "out" in kwargs:
        is_the_same = name == "to" and result is args[0]
        return None if is_the_same else []
    if not isinstance(result, torch.Tensor | tuple) or isinstance(result, torch.Size):
        return None
    given = {one.untyped_storage().data_ptr() for one in tree_leaves((args, kwargs)) if _has_storage(one)}
    results = list(filter(_has_storage, tree_leaves(result)))
    if re.fullmatch(r"\w*[^_]_|__i(?!ter)\w+__", name):  # in place
        return results if name in ("zero_", "fill_") else []
    return [one for one in results if one.untyped_storage().data_ptr() not in given] or None


def _has_storage(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value)


def _on_cpu(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value
