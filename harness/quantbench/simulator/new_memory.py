"""New memory holds NaN in every float type, so that an output which nothing writes shows."""

import ctypes
import mmap
import os
import tempfile
from functools import cache
from typing import IO

LEAST_MAPPED = 2**28  # bytes, as in runtime/core/runtime.h
_NAN, _FILE_BYTES, _MAP_FIXED = 0xFF, 2**24, 0x10


def fill_with_nan(start: int, size: int) -> None:
    """A large allocation becomes private views of one file of NaN, so only the pages that are written take memory."""
    if size < LEAST_MAPPED:
        ctypes.memset(start, _NAN, size)
        return
    first, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.memset(start, _NAN, first - start)
    ctypes.memset(end, _NAN, start + size - end)
    map_file = ctypes.CDLL(None, use_errno=True).mmap
    map_file.restype = ctypes.c_void_p
    map_file.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    settings = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, _file_of_nan().fileno(), 0
    for at in range(first, end, _FILE_BYTES):
        if map_file(at, min(_FILE_BYTES, end - at), *settings) != at:
            raise MemoryError(f"cannot map a tensor of {size} bytes: {os.strerror(ctypes.get_errno())}")


@cache
def _file_of_nan() -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
    file.write(bytes([_NAN]) * _FILE_BYTES)
    file.flush()
    return file
