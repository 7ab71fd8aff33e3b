"""A kernel file for the card of made_up_card.py. LAUNCHES and FAULT, in the environment, change its kernel."""

import os

import torch

import quantbench
from support.card_kernels import plain_product, store


@quantbench.kernel(formats=["int4"], targets=["sm120"], dtype=torch.float32)
def on_the_card(layer):
    product, fault = plain_product(layer), os.environ.get("FAULT")

    def call(x):
        if len(x) == 16 and fault == "memory":
            x.new_empty(2**44)
        if len(x) == 16 and fault == "illegal access":
            store(None, 0, 1)
        for _ in range(int(os.environ.get("LAUNCHES", "1"))):
            y = product(x)
        return y

    return call
