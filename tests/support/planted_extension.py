"""An outsider's torch extension, with a kernel for each fault of the sources in extension/."""

from pathlib import Path

import torch
from torch.utils.cpp_extension import load

import quantbench

FAULTS = ["none", "overrun", "empty_grid", "long_memset", "no_opt_in", "default_stream", "synchronizes", "unknown"]
FAULTS += ["cublas", "cublas_stride", "cublas_symbol", "no_wait", "no_wait_in_a_graph", "cooperative"]
sources = sorted(map(str, Path(__file__).with_name("extension").iterdir()))
load("planted", sources, extra_cuda_cflags=["-U__CUDA_NO_HALF_CONVERSIONS__"], is_python_module=False)


@quantbench.kernel(formats=["dense"], targets=["sm120"], dtype=torch.float16, params={"f": FAULTS})
def extension(layer, f):
    w = layer.dequantize().half()
    return lambda x: torch.ops.planted.product(x, w, f)
