"""Attention on the C++ core in attention_core/, which is a library of its own."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantbench.errors import InputError, Unsupported
from quantbench.kernels.cpp import FOR_THIS_CPU, Signatures, load_library
from quantbench.kernels.native.library import pointer, threads_for
from quantbench.operations.attention.cache import CACHE_FORMATS, PAGE_SIZE, SCALE_BLOCK, PagedCache

_CODE_TYPES = {"dense": torch.bfloat16, "fp8": torch.float8_e4m3fn, "nvfp4": torch.uint8}
_BLOCK_CHANNELS = 16
_ALIGNMENT = 4096


class _CachePointers(ctypes.Structure):
    _fields_ = (
        *(("packed", c_void_p), ("pages", c_int64), ("window", c_int64)),
        *(("format", c_int32), ("kv_heads", c_int32), ("head_dim", c_int32)),
        *(("score_scale", c_float), ("value_scale", c_float)),
    )


_SIGNATURES: Signatures = {
    "qb_isa": (c_char_p, []),
    "qb_page_bytes": (c_int64, [c_int, c_int]),
    "qb_pack_pages": (None, [c_int, c_int, c_void_p, c_void_p, c_int64, c_int, c_void_p]),
    "qb_attend": (c_int64, [POINTER(_CachePointers), *[c_void_p] * 3, c_int64, c_int, c_int64, c_void_p, c_int]),
}


@functools.cache
def attention_core(flags: Sequence[str] = FOR_THIS_CPU) -> ctypes.CDLL:
    return load_library(Path(__file__).parent / "attention_core", _SIGNATURES, flags)


class PackedCache:
    """The same pages, with the elements of each in the order that the core reads. An engine would write them so."""

    def __init__(self, cache: PagedCache, core: ctypes.CDLL) -> None:
        if cache.head_dim % _BLOCK_CHANNELS or cache.page_size != PAGE_SIZE:
            raise Unsupported(f"it needs pages of {PAGE_SIZE}, and a head dim that is a multiple of {_BLOCK_CHANNELS}")
        self._core = core
        kind, pages = CACHE_FORMATS.index(cache.format), len(cache.keys)
        size = 2 * pages * cache.kv_heads * core.qb_page_bytes(kind, cache.head_dim)
        self._room = np.empty(size + _ALIGNMENT, dtype=np.uint8)  # numpy asks for huge pages
        packed = self._room.ctypes.data + -self._room.ctypes.data % _ALIGNMENT
        sides = (True, cache.keys, cache.key_block_scales), (False, cache.values, cache.value_block_scales)
        for is_keys, codes, block_scales in sides:
            source, scales = pointer(codes, _CODE_TYPES[cache.format], cache.keys.shape), None
            if block_scales is not None:
                shape = pages, cache.kv_heads, PAGE_SIZE, cache.head_dim // SCALE_BLOCK
                scales = pointer(block_scales, torch.float8_e4m3fn, shape)
            core.qb_pack_pages(kind, is_keys, source, scales, pages * cache.kv_heads, cache.head_dim, packed)
        self._pointers = _CachePointers(
            *(packed, pages, cache.window or 0, kind, cache.kv_heads, cache.head_dim),
            *(cache.softmax_scale * float(cache.key_scale), float(cache.value_scale)),
        )

    def attend(
        self,
        q: Tensor,  # bfloat16 [M, heads, head dim]
        page_table: Tensor,  # int32 [M, pages]
        lengths: Tensor,  # int32 [M]
    ) -> Tensor:
        cache, m, width = self._pointers, len(q), page_table.shape[-1]
        group, out = q.shape[1] // cache.kv_heads, torch.empty_like(q)
        failed = self._core.qb_attend(
            cache,
            pointer(q, torch.bfloat16, (m, max(group, 1) * cache.kv_heads, cache.head_dim)),
            pointer(page_table, torch.int32, (m, width)),
            pointer(lengths, torch.int32, (m,)),
            *(m, group, width, out.data_ptr(), threads_for(self._core)),
        )
        if failed:
            raise InputError(f"request {failed - 1} has no tokens, or some outside the cache: correct its row")
        return out
