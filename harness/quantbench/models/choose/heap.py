"""Keeping the process no larger than what it holds."""

import ctypes
from contextlib import suppress


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB that lie below a live one, so a run would grow with every layer."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
