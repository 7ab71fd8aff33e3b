"""The core's C interface. The structs mirror those of core/interface.h."""

import ctypes
import struct
from array import array
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from quantbench.kernels.cpp import FOR_THIS_CPU, Signatures, load_library
from quantbench.simulator.ptx.program import Instruction

_INSTRUCTION = struct.Struct("QqiiiIBB30s")
_LANEWISE = struct.Struct("Q4I?7x")
_EXACT_FLOATS = ("-ffp-contract=off", "-frounding-math")


class Region(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("address", c_uint64), ("size", c_int64))


class Effects(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("pieces", "before", "after", "was_read")),
        *((name, c_int64) for name in ("piece_bytes", "value_bytes", "instructions")),
        ("uses_host_addresses", c_bool),
    )


Keep = CFUNCTYPE(None, POINTER(Effects))
Follow = CFUNCTYPE(c_bool, c_uint64, POINTER(Region))
Report = CFUNCTYPE(None, c_int64, c_int64, c_int64)
Leave = CFUNCTYPE(None, c_void_p, c_int64, c_bool)


class Spans(ctypes.Structure):
    _fields_ = (("bounds", c_void_p), ("count", c_int64))


class CoreLaunch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("code", "lanewise", "operands", "initial_values")),
        *((name, c_void_p) for name in ("regions", "shared", "constants")),
        ("instruction_count", c_int64),
        *((name, c_int64) for name in ("registers", "region_count", "shared_count", "constant_bytes", "local_bytes")),
        *((name, c_int64 * 3) for name in ("grid", "block", "cluster")),
        *((name, c_int64) for name in ("patience", "patience_seconds", "most_entries", "first_clusters")),
        ("from_the_end", c_int64),
        ("reached", c_void_p),
        ("tallies", c_void_p),
        ("follow", Follow),
        ("report", Report),
        ("keep", Keep),
        ("least_instructions", c_int64),
        ("leave", Leave),
        *((name, Spans) for name in ("written_earlier", "read_earlier")),
    )


class Finding(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        *((name, c_int64) for name in ("pc", "block", "thread", "address", "size", "other_pc", "other_thread")),
        ("other_block", c_int64),
        ("may_be_harmless", c_bool),
    )


_SIGNATURES: Signatures = {
    "qb_handler": (c_void_p, [c_char_p]),
    "qb_lanewise_handler": (c_void_p, [c_char_p]),
    "qb_write": (None, [c_char_p, c_char_p, c_int64, c_char_p]),
    "qb_hash": (None, [c_void_p, c_int64, c_char_p, c_void_p]),
    "qb_execute": (c_int64, [POINTER(CoreLaunch), POINTER(Finding), POINTER(Finding)]),
}


@cache
def core() -> ctypes.CDLL:
    return load_library(
        Path(__file__).parent / "core", _SIGNATURES, (*FOR_THIS_CPU, *_EXACT_FLOATS, "-fvisibility=hidden")
    )


@cache
def _handler(name: str) -> int:
    return core().qb_handler(name.encode())


@cache
def _lanewise_handler(name: str | None) -> int:
    return core().qb_lanewise_handler(name.encode()) if name else 0


def regions_of(places: Iterable[tuple[int, int, int]]) -> bytes:
    """From the fields of each."""
    return b"".join(Region(*fields) for fields in places)


def assemble(instructions: list[Instruction]) -> tuple[array, array, array]:
    """The code, its lanewise form, and the operands that it indexes."""
    code, lanewise, operands = array("B"), array("B"), array("i")
    for instruction in instructions:
        types = b"".join([of_type.packed for of_type in instruction.types])
        handler, first_operand = _handler(instruction.handler), len(operands)
        settings = instruction.mode, instruction.flags, instruction.count, instruction.rounding
        packed = _INSTRUCTION.pack(handler, instruction.offset, instruction.guard, first_operand, *settings, types)
        code.frombytes(packed)
        faster = _lanewise_handler(instruction.lanewise)
        lanewise.frombytes(
            _LANEWISE.pack(faster, *(*instruction.operands, 0, 0, 0, 0)[:4], faster and not instruction.guard)
        )
        operands.extend(instruction.operands)
    operands.extend([0] * 8)  # a handler may look up operands that it does not use
    return code, lanewise, operands
