"""Bulk copies, and the tensor maps that a kernel makes for them."""

import re

from quantbench.simulator.ptx.instructions.memory import SHARED_SPACES, locate, pointer, without_hints
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import DISCARDED, POLLS, Space, start_of
from quantbench.simulator.ptx.tensor_maps import AXES, CODES, DIMS, NOT_A_POINTER, STRIDES
from quantbench.simulator.ptx.types import PRED, S32, TYPES, U16, U32, U64, integer

# The modes of bulk.h.
_COPY, _MULTICAST, _FIRST_REDUCTION = range(3)
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
_WORDS = ("b32", "u32", "s32", "b64", "u64", "s64", "f32", "f64")
_RANKS = ("1d", "2d", "3d", "4d", "5d")
_TO_MBARRIER = "mbarrier::complete_tx::bytes"
_BOX = re.compile(r"\[([^,]+),\s*(\{.*\})\s*\]", re.S)
_MAP_BYTES = 128
# Where a field of axis 0 lies, the type that it is stored as, and how many axes have one.
_FIELDS_BY_AXIS = {
    "global_dim": (DIMS, U64, 5),
    "global_stride": (STRIDES, U64, 4),
    "box_dim": (AXES, U32, 5),
    "element_stride": (AXES + 4, U16, 5),
}
_KNOWN_CODES = {"interleave_layout": 1, "swizzle_mode": 4}  # how many


@translates("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk(op: Lowering) -> None:
    if op.take("commit_group"):
        op.operands(0)
        op.emit("commit_bulk", ())
    elif op.take("wait_group"):
        op.take("read")
        op.emit("await_bulk", (), mode=integer(*op.operands(1)))
    elif op.take("prefetch"):
        op.need("L2")
        op.modifiers.clear()  # caches change no value
    else:
        _copy(op)


def _copy(op: Lowering) -> None:
    to, source = op.need("global", *SHARED_SPACES), op.need("global", *SHARED_SPACES)
    rank = _RANKS.index(op.need(*_RANKS)) + 1 if op.take("tensor") else 0
    mode, types = _COPY, []
    if rank:
        op.require((to == "global") != (source == "global"))
        op.take("tile")
        op.take("cta_group::1")
    if "reduce" in op.opcode:
        op.require(source != "global")
        op.take("noftz")
        mode = _FIRST_REDUCTION + _REDUCTIONS.index(op.need(*_REDUCTIONS))
        types = [] if rank else [op.type(*_WORDS, "f16", "bf16")]
    elif source == "global" and op.take("multicast::cluster"):
        mode = _MULTICAST
    op.need("bulk_group" if to == "global" else _TO_MBARRIER)
    texts = without_hints(op, 2 + (not rank) + (to != "global") + (mode == _MULTICAST))
    shared, other = (texts[1], texts[0]) if to == "global" else texts[:2]
    extent = _box(op, other, rank) if rank else [pointer(op, other), op.source(texts[2], U32)]
    signals = []
    if to != "global":
        barrier, mask = texts[-2:] if mode == _MULTICAST else (texts[-1], "0")
        signals = [pointer(op, barrier), op.source(mask, U16)]
    direction = "store" if to == "global" else "load" if source == "global" else "send"
    handler = f"{'tensor' if rank else 'bulk'}_{direction}"
    op.emit(handler, types, DISCARDED, pointer(op, shared), *signals, *extent, mode=mode, count=rank, flags=POLLS)


def _box(op: Lowering, text: str, rank: int) -> list[int]:
    """The generic address of the map, and the coordinates."""
    op.require(parts := _BOX.fullmatch(text))
    assert parts
    symbol, register, offset = op.address(f"[{parts[1]}]")
    if symbol and symbol.space != Space.GLOBAL:
        offset += start_of(symbol.space)
    address = op.value("add", U64, register, op.constant(offset)) if offset else register
    return [address, *(op.source(coordinate, S32) for coordinate in op.vector(parts[2], rank))]


@translates("st.async")
def _send_values(op: Lowering) -> None:
    op.need(_TO_MBARRIER)
    op.take("weak", "cluster")
    op.take("shared::cluster")
    of_type, count = op.type(*_WORDS), int((op.take("v2", "v4") or "v1")[1:])
    op.require(of_type.bits * count <= 128)
    to, values, barrier = op.operands(3)
    registers = [op.source(text, of_type) for text in op.vector(values, count)]
    op.emit(
        "send_values", of_type, DISCARDED, pointer(op, to), pointer(op, barrier), DISCARDED, *registers, count=count
    )


@translates("clusterlaunchcontrol")
def _control_launches(op: Lowering) -> None:
    op.need("b128")
    if op.take("query_cancel"):
        return _read_answer(op)
    for modifier in ("try_cancel", "async", _TO_MBARRIER):
        op.need(modifier)
    to, barrier = (pointer(op, text) for text in op.operands(2))
    op.need("shared::cta")
    mode = _MULTICAST if op.take("multicast::cluster::all") else _COPY
    every_block = op.value("shl", U32, op.constant(1), op.source("%cluster_nctarank", U32))
    op.emit("cancel_cluster", (), DISCARDED, to, barrier, op.value("sub", U32, every_block, op.constant(1)), mode=mode)


def _read_answer(op: Lowering) -> None:
    """A b128 register keeps only its low half. Nothing else reads one, and the answer lies there."""
    results, given = op.operands(2)
    answer = op.source(given, U64)
    if op.take("is_canceled"):
        op.need("pred")
        op.emit("move", PRED, op.target(results), op.value("min", U64, answer, op.constant(1)))
        return
    op.need("b32")
    x = op.value("sub", U32, answer, op.constant(1))
    y, z = (op.value("move", U16, part) for part in op.elements(answer, 16, 4)[2:])
    by_modifier = {"get_first_ctaid::x": [x], "get_first_ctaid::y": [y], "get_first_ctaid::z": [z]}
    by_modifier["get_first_ctaid"] = [x, y, z, op.constant(0)]
    coordinates = by_modifier[op.need(*by_modifier)]
    op.take("v4")
    for text, coordinate in zip(op.vector(results, len(coordinates)), coordinates, strict=True):
        op.emit("move", U32, op.target(text), coordinate)


@translates("tensormap.replace")
def _replace_field(op: Lowering) -> None:
    op.need("tile")
    op.need("b1024")
    field, given_type = op.need("global_address", *_FIELDS_BY_AXIS, *CODES), op.type("b32", "b64")
    address, *axis, given = op.operands(3 if field in _FIELDS_BY_AXIS else 2)
    register, fields = locate(op, address)
    value, stored_type = op.value("move", given_type, op.source(given, given_type)), U64
    if field in _FIELDS_BY_AXIS:
        first, stored_type, axes = _FIELDS_BY_AXIS[field]
        op.require(0 <= integer(axis[0]) < 5)
        if integer(axis[0]) >= axes:
            return
        fields["offset"] += first + 8 * integer(axis[0])
        value = op.value("or", U64, value, op.constant(NOT_A_POINTER))
    elif field in CODES:
        op.require(field not in _KNOWN_CODES or integer(given) < _KNOWN_CODES[field])
        fields["offset"] += CODES[field]
        stored_type = TYPES["u8"]
    op.emit("store", stored_type, register, value, **fields)


@translates("tensormap.cp_fenceproxy")
def _publish_map(op: Lowering) -> None:
    """Each half of the warp copies it, a word to a lane."""
    for modifier in ("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"):
        op.need(modifier)
    op.need("cta", "cluster", "gpu", "sys")
    to, source, size = op.operands(3)
    op.require(integer(size) == _MAP_BYTES)
    index = op.value("and", U32, op.target("%laneid"), op.constant(15))
    to_word, source_word = (op.value("mad", U64, index, op.constant(8), pointer(op, text)) for text in (to, source))
    word, whole_warp = op.program.register(), op.constant(2**32 - 1)
    op.emit("syncwarp", (), whole_warp)
    op.emit("load", U64, source_word, word, mode=Space.SHARED)
    op.emit("store", U64, to_word, word, mode=Space.GLOBAL)
    op.emit("syncwarp", (), whole_warp)
