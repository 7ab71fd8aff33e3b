"""The order in which cuBLAS, CUTLASS and TensorRT-LLM want FP4's block scales. Row-major ones give wrong answers."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def swizzle_scales(scales: Tensor) -> Tensor:
    """uint8 [rows, blocks] -> flat tiles of 128 rows by 4 blocks, each stored as [row % 32, row // 32, block]"""
    padded = pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def swizzled_matrix(scales: Tensor) -> Tensor:
    """One-byte [rows, blocks] -> the same order as uint8, shaped [rows padded to 128, blocks padded to 4]"""
    return swizzle_scales(scales.view(torch.uint8)).view(-1, scales.shape[1] + -scales.shape[1] % 4)
