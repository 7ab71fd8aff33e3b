"""`pytest -p support.several_gpus`: a stand-in for the GPUs that $GPUS names."""

import os

import torch

from quantbench.plugin import suite
from quantbench.runner.devices import Device

MODELS = os.environ["GPUS"].split(",")


def visible():
    return [MODELS[int(index)] for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]


torch.cuda.device_count = lambda: len(visible())
torch.cuda.get_device_name = lambda index: visible()[index]
suite.gpu_device = lambda: Device("sm120", visible()[0], "sm120", 2**14, "cpu")
