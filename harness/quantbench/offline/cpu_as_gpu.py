"""Letting a kernel's host code, written for a GPU, run on CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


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
