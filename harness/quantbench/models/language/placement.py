"""The device that a whole model runs on."""

import torch

from quantbench.errors import InputError
from quantbench.progress import announce
from quantbench.runner.devices import gpu_device


def model_device(name: str = "auto") -> torch.device:
    """`name` is "auto", "cpu" or "cuda". torch calls a GPU available even if it has no code for it."""
    if name == "cpu":
        return torch.device("cpu")
    gpu = gpu_device()
    if gpu and not gpu.obstacle:
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(f"{gpu.obstacle}, or use the device cpu" if gpu else "torch finds no GPU: use the device cpu")
    if gpu:
        announce(f"the model runs on the CPU, since {gpu.obstacle}")
    return torch.device("cpu")
