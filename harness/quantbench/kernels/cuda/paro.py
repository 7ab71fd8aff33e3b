"""The launches of one ParoQuant call. With `overlaps`, each may start before the one ahead of it has ended."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.product import LinearProduct
from quantbench.kernels.cuda.prologue import Prologue
from quantbench.kernels.registry import Call

TOKENS = "bf16:e4m3/token"  # how the MXFP4 kernels quantize x


def int4(layer: Linear, overlaps: bool) -> Call:
    prologue, multiply = Prologue(layer, overlaps), LinearProduct(layer, overlaps)
    return lambda x: multiply(*prologue(x, rotates=True, quantizes=False))


def two_pass(layer: Linear, overlaps: bool) -> Call:
    prologue, multiply = Prologue(layer, overlaps), _part_by_part(layer, overlaps)

    def call(x: Tensor) -> Tensor:
        rotated, _ = prologue(x, rotates=True, quantizes=False, for_quantizer=True)
        return multiply(*prologue(rotated, rotates=False, quantizes=True))

    return call


def fused(layer: Linear, overlaps: bool) -> Call:
    prologue, multiply = Prologue(layer, overlaps), _part_by_part(layer, overlaps)
    return lambda x: multiply(*prologue(x, rotates=True, quantizes=True))


def single(layer: Linear, overlaps: bool) -> Call:
    prologue, multiply = Prologue(layer, overlaps), LinearProduct(layer, overlaps)
    return lambda x: multiply(*prologue(x, rotates=True, quantizes=True))


def _part_by_part(layer: Linear, overlaps: bool) -> Callable[..., Tensor]:
    products = [LinearProduct(Linear((part,)), overlaps) for part in layer.parts]
    if len(products) == 1:
        return products[0]
    return lambda x, scales: torch.cat([multiply(x[i], scales[i]) for i, multiply in enumerate(products)], dim=1)
