"""`pytest -p support.fake_gpu_plugin`: a whole run on a fake sm120 device, and, as a kernel file, kernels for it."""

import os

import pytest
import torch

import quantbench
from quantbench.plugin import suite
from quantbench.runner.devices import Device
from quantbench.runner.timing import bandwidth, compute, sampling
from quantbench.runner.timing.clocks import Clocks
from support.fake_cuda import FakeCuda

# On import, so that it holds in pytest's process and in the worker's.
patch = pytest.MonkeyPatch()
torch.cuda.fake = FakeCuda(patch)
patch.setattr(suite, "gpu_device", lambda: Device("sm120", "Fake", "sm120", 2**14, "cpu"))
patch.setattr(sampling, "read_clocks", lambda device: [Clocks(1500, 9000, 0x04)])
patch.setattr(bandwidth.BandwidthCeiling, "_best_seconds", lambda self, probe, matrix, *_: matrix.nbytes / 1e12)
patch.setattr(compute.ComputeCeilings, "_best_tflops", lambda self, probe: 100.0)


@quantbench.kernel(formats=["int4"], targets=["sm120"], dtype=torch.float32)
def on_the_fake(layer):
    weight, fault = layer.dequantize(), os.environ.get("FAULT")

    def lose_the_device():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def call(x):
        if len(x) == 16 and fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if len(x) == 16 and fault == "illegal access":
            torch.cuda.synchronize = lose_the_device
            lose_the_device()
        y = torch.zeros(len(x), len(weight))
        torch.cuda.fake.launch("product", float(os.environ.get("MS", "0.05")), lambda: y.copy_(x @ weight.T))
        return y

    return call
