"""Kernels for the card of made_up_card.py."""

import quantbench

KERNEL_MS, LAUNCH_MS = 0.05, 0.01  # made up: what a kernel takes there, and what its launch from Python adds

PRODUCT = quantbench.cuda_kernel("cuda/card.cu", "product")
STORE = quantbench.cuda_kernel("cuda/card.cu", "store")


def store(to, index, value):
    STORE(1, 1, (to, index, float(value)))
    return to


def plain_product(layer):
    weight = layer.dequantize()

    def call(x):
        y = x.new_empty(len(x), len(weight))
        PRODUCT(len(x), len(weight), (x, weight, y, x.shape[1]))
        return y

    return call
