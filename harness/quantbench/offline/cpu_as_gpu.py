"""Letting a kernel's host code, written for a GPU, run on CPU tensors."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quantbench.kernels.triton_kernels.settings import SETTINGS


def answer_device_queries(target: str) -> None:
    """From now on, torch.cuda describes the target's usual card to whoever chooses launch settings by it."""
    major, minor = (12, 0) if target.startswith("gfx") else divmod(int(target[2:]), 10)
    processors = SETTINGS[target].processors
    answers = {
        "current_device": 0,
        "device": nullcontext(),
        "get_device_capability": (major, minor),
        "get_device_properties": SimpleNamespace(
            name=target, major=major, minor=minor, multi_processor_count=processors
        ),
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)


class CpuAsGpu(TorchFunctionMode):
    """`device="cuda"` and `.cuda()` give CPU tensors, and `.is_cuda` is true of them."""

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def _on_cpu(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value
