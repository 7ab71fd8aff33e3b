"""A kernel whose work is known from its source. Tests copy it beside cuda/gemv.cu, and edit that."""

import os

import torch
import triton
import triton.language as tl

import quantbench

gemv = quantbench.cuda_kernel("gemv.cu", "gemv<float, 4>", include_dirs=["include"])


def clear(arguments):
    arguments["tally"].zero_()


@triton.autotune([triton.Config({}, num_warps=1, num_stages=stages, pre_hook=clear) for stages in (1, 2)], key=[])
@triton.jit
def add_one(tally):
    tl.atomic_add(tally, 1)


@quantbench.kernel(formats=["dense"], targets=["sm120"], dtype=torch.float16)
def mine(layer):
    w = layer.dequantize().half()
    n, k = w.shape
    change = os.environ.get("CHANGE")
    if change == "refuses":
        raise quantbench.Unsupported("not this layer")

    def call(x):
        y = x.new_empty(len(x), n)
        if change == "tuned":
            add_one[(1,)](x.new_empty(1, dtype=torch.int32))
        gemv(((n + 3) // 4, max(len(x), 1)), 128, (x.contiguous(), w, y, n if len(x) else 0, k))
        return y * 1 if change == "torch" else y.view(len(x), n)

    return call
