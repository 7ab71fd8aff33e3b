"""cuBLAS's plain product, for host code that calls it. torch's CPU product stands in, and sums in float32."""

import ctypes
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantbench.errors import KernelFault, NotSimulated
from quantbench.simulator.gpu import Work

_TYPES = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}  # by cudaDataType
# Of alpha and beta, by cublasComputeType_t.
_FACTOR_TYPES = dict.fromkeys((64, 65), torch.float16) | dict.fromkeys((68, 69, 74, 75, 77), torch.float32)


class BlasMatrix(NamedTuple):
    """Column-major. It has `rows` and `columns` after it is transposed."""

    address: int
    data_type: int
    leading: int
    is_transposed: int
    rows: int
    columns: int

    @property
    def nbytes(self) -> int:
        if self.data_type not in _TYPES:
            raise NotSimulated(f"the simulated GPU lacks cuBLAS's products of cudaDataType {self.data_type}")
        length, count = (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)
        if self.leading < length:
            raise KernelFault(f"cuBLAS is given a leading dimension of {self.leading} for columns of {length}")
        return ((count - 1) * self.leading + length) * _TYPES[self.data_type].itemsize

    def tensor(self) -> Tensor:
        strides = (self.leading, 1) if self.is_transposed else (1, self.leading)
        return _at(self.address, self.nbytes, _TYPES[self.data_type]).as_strided((self.rows, self.columns), strides)


def product(a: BlasMatrix, b: BlasMatrix, c: BlasMatrix, compute_type: int, alpha: int, beta: int) -> Work:
    """c = alpha * a @ b + beta * c. The factors are addresses on the host, and are read at once."""
    if not (dtype := _FACTOR_TYPES.get(compute_type)):
        raise NotSimulated(f"the simulated GPU lacks cuBLAS's compute type {compute_type}")
    return partial(_multiply, a, b, c, *(_at(factor, dtype.itemsize, dtype).item() for factor in (alpha, beta)))


def _multiply(a: BlasMatrix, b: BlasMatrix, c: BlasMatrix, alpha: float, beta: float) -> None:
    c.tensor().copy_(torch.addmm(*(matrix.tensor().float() for matrix in (c, a, b)), alpha=alpha, beta=beta))


def _at(address: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
