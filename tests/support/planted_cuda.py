"""An outsider's CUDA kernels: one that is right, and others with one fault each."""

from math import ceil

import torch

import quantbench

planted = quantbench.kernel(formats=["dense"], targets=["sm70", "sm120"], dtype=torch.float16)


def product(layer, accumulator="float", shared_mem=0, **defines):
    gemv = quantbench.cuda_kernel("cuda/gemv.cu", f"gemv<{accumulator}, 4>", defines, include_dirs=["cuda/include"])
    w = torch.cat([part.weight.values for part in layer.parts])
    n, k = w.shape

    def call(x):
        y = x.new_empty(len(x), n)
        if len(x):
            gemv((ceil(n / 4), len(x)), 128, (x.contiguous(), w, y, n, k), shared_mem=shared_mem)
        return y

    return call


@planted
def planted_sound(layer):
    return product(layer)


@planted
def planted_half_sums(layer):
    return product(layer, "half")


@planted
def planted_unmasked(layer):
    return product(layer, UNMASKED=True)


@planted
def planted_typo(layer):
    return product(layer, TYPO=True)


@planted
def planted_unknown_instruction(layer):
    return product(layer, UNKNOWN=True)


@planted
def planted_shared_memory(layer):
    return product(layer, shared_mem=100 * 1024)
