"""A kernel whose work is known from its source. Tests copy it beside cuda/gemv.cu, and edit that."""

import os

import torch

import quantbench

gemv = quantbench.cuda_kernel("gemv.cu", "gemv<float, 4>", include_dirs=["include"])


@quantbench.kernel(formats=["dense"], targets=["sm120"], dtype=torch.float16)
def mine(layer):
    w = layer.dequantize().half()
    n, k = w.shape
    change = os.environ.get("CHANGE")
    if change == "refuses":
        raise quantbench.Unsupported("not this layer")

    def call(x):
        y = x.new_empty(len(x), n)
        gemv(((n + 3) // 4, max(len(x), 1)), 128, (x.contiguous(), w, y, n if len(x) else 0, k))
        return y * 1 if change == "torch" else y.view(len(x), n)

    return call
