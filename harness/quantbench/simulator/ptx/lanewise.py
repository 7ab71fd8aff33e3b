"""Which instructions run on all lanes at once, and by which handler of core/lanewise.h."""

from quantbench.simulator.ptx.program import FLUSHES, GUARD_NEGATED, NARROW, STAYS_FINITE, Instruction, Program
from quantbench.simulator.ptx.types import U64, Type

_OF_ANY_WIDTH = ("move", "add", "sub", "mad", "and", "or", "xor", "shl", "shr", "select", "compare")
_OF_WORDS = ("lop3", "prmt", "bfe", "div", "rem", "mad_high")
_OF_SINGLES = ("fma", "float_div", "rcp", "float_min", "float_max", "float_compare")
_CONVERSIONS = ("float_to_float", "integer_to_float")
_ARITHMETIC = {*_OF_ANY_WIDTH, *_OF_WORDS, *_OF_SINGLES, *_CONVERSIONS, "min", "max", "concatenate", "dot"}


def choose_lanewise_handlers(program: Program) -> None:
    """Before registers are shared. The high half of a result is left alone if nothing can read it."""
    # Until its wait, a wgmma's sum lies in the high half, and `mov` must carry it along.
    has_wgmma = any(instruction.handler == "wgmma" for instruction in program.instructions)
    read_whole: set[int] = set()
    halves = {program.constant(0): "move", program.constant(32): "high_half"}

    def is_narrow(register: int) -> bool:
        return register in program.narrow or (register in program.temporaries and register not in read_whole)

    for instruction in reversed(program.instructions):  # a temporary is read by the instructions just after it
        handler, operands = instruction.handler, instruction.operands
        if handler == "load" and all(map(is_narrow, operands[1:])):
            instruction.flags |= NARROW
        if handler not in _ARITHMETIC:
            read_whole.update(operands)
            continue
        is_narrow_result = is_narrow(operands[0]) and not (has_wgmma and (handler, *instruction.types) == ("move", U64))
        instruction.lanewise = _handler_for(instruction, is_narrow_result)
        if instruction.lanewise == "wide_shr" and is_narrow_result:  # as in taking a pair apart
            instruction.lanewise = halves.get(operands[2], "wide_shr")
        if instruction.types[-1].whole.bits > 32 or (handler in ("mad", "concatenate") and not is_narrow_result):
            read_whole.update(operands[1:])


def _handler_for(instruction: Instruction, is_narrow: bool) -> str | None:
    handler, of_type = instruction.handler, instruction.types[0]
    modifiers = instruction.flags & ~GUARD_NEGATED
    if handler in _CONVERSIONS:
        may_stay_finite = STAYS_FINITE if of_type.exponent < 8 else 0
        is_plain = not (instruction.rounding or modifiers & ~may_stay_finite)
        return "convert" if is_plain and is_narrow and all(map(_fits_a_float, instruction.types)) else None
    if handler == "fma" and of_type.bits == 16 and not (modifiers or instruction.rounding):
        return "brain_fma" if of_type.exponent == 8 else "half_fma"
    if handler in _OF_SINGLES:
        if of_type.bits != 32 or instruction.rounding or modifiers & ~FLUSHES:
            return None
        return "pair_fma" if instruction.count == 2 else handler
    return _integer_handler(handler, of_type, is_narrow)


def _fits_a_float(of_type: Type) -> bool:
    return of_type.bits <= 32 and not of_type.padding and (of_type.mantissa > 0 or not of_type.is_float)


def _integer_handler(handler: str, of_type: Type, is_narrow: bool) -> str | None:
    if of_type.bits == 64:
        return "move" if is_narrow and handler == "move" else f"wide_{handler}" if handler in _OF_ANY_WIDTH else None
    if handler == "concatenate" and of_type.bits == 32:
        return "widening_concatenate"
    if not is_narrow:
        return f"widening_{handler}" if handler == "move" or (handler == "mad" and of_type.bits == 32) else None
    if handler in _OF_WORDS or handler == "dot":
        return handler if of_type.bits == 32 or handler == "dot" else None
    name = "signed_shr" if handler == "shr" and of_type.is_signed else handler
    return name if of_type.bits == 32 else f"short_{name}"
