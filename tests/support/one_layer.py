"""Checkpoints of one layer, written by hand from known codes and scales."""

import torch

from quantbench import open_checkpoint
from support.samples import (
    DOWN_PROJ,
    TINY_LLAMA,
    expected_of,
    relative_error,
    write_checkpoint,
)

N, K = 256, 512
CODES = torch.randint(-128, 128, (N, K), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
E4M3 = (CODES / 8).to(torch.float8_e4m3fn)


def one_layer(folder, settings, **tensors):
    named = {f"{DOWN_PROJ}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return write_checkpoint(folder, TINY_LLAMA | {"quantization_config": settings}, named)


def read(folder):
    return open_checkpoint(folder).linear(DOWN_PROJ)


def is_golden(folder, name):
    return relative_error(read(folder).dequantize(), expected_of(name)["dequantized"]) < 1e-6


def spread(scales, shape=(N, K)):
    """One for each block -> one for each weight"""
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    return scales.repeat_interleave(shape[0] // len(scales), 0).repeat_interleave(shape[1] // scales.shape[1], 1)


def some_scales(*shape):
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(1))


def in_groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


def pack_words(values, bits):
    """[R, C] -> int32 [R, C * bits / 32], the first value lowest"""
    return (values.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()
