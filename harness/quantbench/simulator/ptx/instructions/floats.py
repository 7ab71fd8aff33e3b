"""Float arithmetic, and comparisons of either kind. Approximate instructions give the nearest value."""

from dataclasses import replace

from quantbench.simulator.ptx.instructions.integers import EQUAL, GREATER, LESS, ORDERINGS, UNORDERED
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import DISCARDED, FLUSHES, KEEPS_NAN, RELU, ROUNDINGS, SATURATES
from quantbench.simulator.ptx.types import BITS, F32, FLOATS, HALVES, INTEGERS, PRED, SCALARS, TYPES, U32, Type

_DIRECTED = ROUNDINGS[:4]
_UNSIGNED_ORDERINGS = {"lo": LESS, "ls": LESS | EQUAL, "hi": GREATER, "hs": GREATER | EQUAL}
_FLOAT_ORDERINGS = {
    **{f"{name}u": outcomes | UNORDERED for name, outcomes in ORDERINGS.items()},
    "num": LESS | EQUAL | GREATER,
    "nan": UNORDERED,
}


@translates("add", "sub", "mul", "fma", "mad", floats=True)
def _multiply_and_add(op: Lowering) -> None:
    """All are a fused multiply-add, with a 1 or a zero where they have no operand."""
    of_type = op.type(*FLOATS, "f32x2")
    rounding = ROUNDINGS.index(op.take(*_DIRECTED) or "rn")
    flags = op.flags(ftz=FLUSHES, sat=SATURATES, relu=RELU)
    result, a, b, *c = op.registers(*[of_type] * (3 if op.opcode in ("fma", "mad") else 2))
    if of_type == F32 and op.opcode != "mul" and (narrow := op.take("f16", "bf16")):  # Blackwell's mixed precision
        a = op.value("float_to_float", (F32, TYPES[narrow]), a)
        b = op.value("float_to_float", (F32, TYPES[narrow]), b) if c else b
    if op.opcode == "mul":  # the zero that leaves either zero as it is
        c = [op.constant(0 if ROUNDINGS[rounding] == "rm" else of_type.signs)]
    elif not c:
        a, b, c = b, op.constant(of_type.ones | (of_type.signs if op.opcode == "sub" else 0)), [a]
    op.emit("fma", of_type, result, a, b, *c, flags=flags, rounding=rounding, count=of_type.count)


@translates("div", "rcp", "sqrt", floats=True)
def _rounded(op: Lowering) -> None:
    of_type, how = op.type("f32", "f64"), op.need(*_DIRECTED, "approx", *(["full"] if op.opcode == "div" else []))
    handler, sources = ("float_div", 2) if op.opcode == "div" else (op.opcode, 1)
    rounding = ROUNDINGS.index(how) if how in ROUNDINGS else 0
    op.emit(handler, of_type, *op.registers(*[of_type] * sources), flags=op.flags(ftz=FLUSHES), rounding=rounding)


@translates("rsqrt", "sin", "cos", "lg2", "ex2", "tanh", floats=True)
def _approximate(op: Lowering) -> None:
    op.need("approx")
    of_type = op.type("f32", *{"rsqrt": ("f64",), "ex2": HALVES, "tanh": HALVES}.get(op.opcode, ()))
    op.emit(op.opcode, of_type, *op.registers(of_type), flags=op.flags(ftz=FLUSHES), count=of_type.count)


@translates("abs", "neg", floats=True)
def _sign(op: Lowering) -> None:
    of_type = op.type(*FLOATS)
    if op.take("ftz"):
        op.emit(f"float_{op.opcode}", of_type, *op.registers(of_type), flags=FLUSHES, count=of_type.count)
    else:
        handler, mask = ("and", ~of_type.signs) if op.opcode == "abs" else ("xor", of_type.signs)
        op.emit(handler, of_type.whole, *op.registers(of_type), op.constant(mask))


def _with_sign(op: Lowering, of_type: Type, result: int, sign: int, magnitude: int) -> None:
    op.emit("lop3", of_type.whole, result, op.constant(of_type.signs), sign, magnitude, mode=0xCA)


@translates("copysign", floats=True)
def _copy_sign(op: Lowering) -> None:
    of_type = op.type("f32", "f64")
    _with_sign(op, of_type, *op.registers(of_type, of_type))


@translates("min", "max", floats=True)
def _extreme(op: Lowering) -> None:
    of_type, handler = op.type(*FLOATS), f"float_{op.opcode}"
    fields = {"flags": op.flags(ftz=FLUSHES, NaN=KEEPS_NAN), "count": of_type.count}
    result, *sources = op.registers(*[of_type] * (3 if of_type == F32 and len(op.texts) == 4 else 2))
    sign = op.value("xor", of_type.whole, *sources) if len(sources) == 2 and op.take("xorsign") else None
    if op.take("abs"):
        sources = [op.value("and", of_type.whole, source, op.constant(~of_type.signs)) for source in sources]
    if len(sources) == 3:  # from Blackwell on
        sources = [op.value(handler, of_type, *sources[:2], **fields), sources[2]]
    op.emit(handler, of_type, result, *sources, **fields)
    if sign:
        _with_sign(op, of_type, result, sign, result)


@translates("testp", floats=True)
def _classify(op: Lowering) -> None:
    of_type = op.type("f32", "f64")
    result, a = op.registers(of_type)
    least_normal, infinity = 1 << of_type.mantissa, (1 << of_type.exponent) - 1 << of_type.mantissa
    classes = {  # ranges of the magnitude's bits
        "finite": (0, infinity),
        "infinite": (infinity, infinity + 1),
        "number": (0, infinity + 1),
        "notanumber": (infinity + 1, of_type.signs),
        "subnormal": (1, least_normal),
    }
    first, end = classes[op.need(*classes)]
    above_first = op.value("sub", Type(of_type.bits - 1), a, op.constant(first))
    op.emit("compare", of_type.whole, result, above_first, op.constant(end - first), mode=LESS)


def _compare(op: Lowering, of_type: Type, results: tuple[int, ...] = ()) -> list[int]:
    """A predicate for each element. With two `results`, a scalar's second is the opposite of its first."""
    orderings = ORDERINGS | (_FLOAT_ORDERINGS if of_type.is_float else {} if of_type.is_signed else _UNSIGNED_ORDERINGS)
    handler, mode = "float_compare" if of_type.is_float else "compare", orderings[op.need(*orderings)]
    fields = {"mode": mode, "flags": op.flags(ftz=FLUSHES) if of_type.is_float else 0}
    combining = op.take("and", "or", "xor")
    _, *texts = op.operands(4 if combining else 3)
    a, b = (op.source(text, of_type) for text in texts[:2])
    if len(results) == 1 and of_type.count == 1 and not combining:
        op.emit(handler, of_type, results[0], a, b, **fields)
        return []
    pairs = zip(op.elements(a, of_type.bits, of_type.count), op.elements(b, of_type.bits, of_type.count), strict=True)
    found = [op.value(handler, of_type, *pair, **fields) for pair in pairs]
    if len(results) > len(found):
        found.append(op.value("xor", PRED, found[0], op.constant(1)))
    return [op.value(combining, PRED, outcome, op.source(texts[2], PRED)) for outcome in found] if combining else found


@translates("setp")
def _set_predicate(op: Lowering) -> None:
    first, second = op.targets(op.operands(3, 4)[0])
    results = (first,) if second == DISCARDED else (first, second)
    found = _compare(op, op.type(*BITS, *INTEGERS, *FLOATS), results)
    if found and op.guard in results:
        op.guard = op.value("move", PRED, op.guard)
    for result, outcome in zip(results, found, strict=False):
        op.emit("move", PRED, result, outcome)


@translates("set")
def _set(op: Lowering) -> None:
    to, of_type = op.type("u16", "s16", "u32", "s32", "f32", *HALVES), op.type(*BITS, *INTEGERS, *FLOATS)
    true, false = op.constant(replace(to, count=1).ones if to.is_float else -1), op.constant(0)
    values = [op.value("select", U32, true, false, holds) for holds in _compare(op, of_type)]
    op.pack(op.target(op.texts[0]), to.whole.bits // len(values), values)


@translates("selp")
def _select(op: Lowering) -> None:
    of_type = op.type(*SCALARS)
    op.emit("select", of_type, *op.registers(of_type, of_type, PRED))


@translates("slct")
def _select_by_sign(op: Lowering) -> None:
    of_type, deciding = op.type(*SCALARS), op.type("s32", "f32")
    result, a, b, c = op.registers(of_type, of_type, deciding)
    handler, flags = ("float_compare", op.flags(ftz=FLUSHES)) if deciding.is_float else ("compare", 0)
    takes_a = op.value(handler, deciding, c, op.constant(0), mode=GREATER | EQUAL, flags=flags)
    op.emit("select", of_type, result, a, b, takes_a)
