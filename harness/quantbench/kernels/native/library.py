"""The core's C interface, and the checks that stand between a tensor and a pointer."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_uint32, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from quantbench.errors import InputError, Unsupported
from quantbench.kernels.cpp import FOR_THIS_CPU, Signatures, load_library

SOURCES = Path(__file__).parent / "core"
STRETCH = 128

FormatCode = IntEnum("FormatCode", ["int4", "mxfp4", "nvfp4", "fp8", "int8", "dense"], start=0)
SCALE_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}  # with a scale for each row of a panel
PANEL_SCALE, NO_SCALES = 3, 4


class PanelLayout(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("block", c_int32), ("scale_type", c_int32), ("has_zeros", c_int32))


class PartPointers(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("row_scales", c_void_p),
        ("n", c_int64),
        ("scale", c_float),
        ("least_exponents", c_void_p),
    )


class RotationPointers(ctypes.Structure):
    _fields_ = (("channel_scales", c_void_p), ("turns", c_void_p), ("pairs", c_void_p), ("rounds", c_int64))


_LAYOUT, _PARTS, _ROTATIONS = POINTER(PanelLayout), POINTER(PartPointers), POINTER(RotationPointers)
_SIGNATURES: Signatures = {
    "qb_isa": (c_char_p, []),
    "qb_lanes": (c_int, []),
    "qb_has_threads": (c_int, []),
    "qb_fields": (c_int, [_LAYOUT]),
    "qb_fp8_depth": (c_int, []),
    "qb_block_bytes": (c_int, [_LAYOUT]),
    "qb_rotate": (None, [_ROTATIONS, c_int64, c_void_p, c_int64, c_int64, c_void_p, c_int]),
    "qb_encode": (None, [_LAYOUT, _ROTATIONS, c_int64, c_void_p, c_int64, c_int64, c_void_p, c_int]),
    "qb_gemm": (None, [_LAYOUT, _PARTS, c_int64, c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int]),
    "qb_moe": (c_int, [c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int]),
    "qb_multiply_bytes": (c_int64, [c_int64]),
    "qb_read": (c_uint32, [c_void_p, c_int64, c_int, c_int]),
}


@cache
def default_core(flags: Sequence[str] = FOR_THIS_CPU) -> ctypes.CDLL:
    return load_library(SOURCES, _SIGNATURES, flags)


def panel_rows() -> int:
    """One for each lane of this CPU's vectors."""
    return default_core().qb_lanes()


def fp8_word() -> torch.dtype:
    """As many of a row's codes as lie together, which depends on how this CPU decodes them."""
    return torch.int32 if default_core().qb_fp8_depth() == 4 else torch.uint8


def threads_for(core: ctypes.CDLL) -> int:
    threads = torch.get_num_threads()
    if threads > 1 and not core.qb_has_threads():
        raise Unsupported("this C++ compiler has no OpenMP: use --threads=1, or set CXX to one that has")
    return threads


def pointer(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> int:
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        found = f"{'' if tensor.is_contiguous() else 'strided '}{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise InputError(f"the native core needs contiguous {dtype} {list(shape)} on the CPU, and got {found}")
    return tensor.data_ptr()


def read_all(matrix: Tensor, streams: int) -> int:
    """The XOR of every word of a float32 tensor: a read that does nothing else."""
    core = default_core()
    return core.qb_read(pointer(matrix, torch.float32, matrix.shape), matrix.nbytes, streams, threads_for(core))
