"""A kernel as the core runs it: instructions, registers and the places of its variables."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from quantbench.formats.schemes import rounded_up
from quantbench.simulator.ptx.syntax import Statement, Variable
from quantbench.simulator.ptx.types import Type, Unknown, literal

# As in core/interface.h.
Space = IntEnum("Space", ["GENERIC", "SHARED", "LOCAL", "CONSTANT", "GLOBAL"], start=0)
FIRST_REGION = 256
GUARD_NEGATED, FLUSHES, SATURATES, RELU, STAYS_FINITE, KEEPS_NAN, TO_INTEGER, ORDERS, POLLS, TRANSPOSED = (
    1 << bit for bit in range(10)
)
NARROW, ACQUIRES, RELEASES, BLOCK_SCOPED, HEEDED, SIGNALS, READS_A_FLAG = (1 << bit for bit in range(10, 17))
ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")

DISCARDED = 0  # a register
UNWRITTEN = 2**64 - 1  # a NaN in every float type


def _by_axis(*names: str) -> list[str]:
    return [f"{name}.{axis}" for name in names for axis in "xyz"]


# The first registers. The core fills in those of a thread, as scheduler.h numbers them.
OF_A_THREAD = (
    "_",
    *_by_axis("%tid", "%ctaid", "%clusterid", "%cluster_ctaid"),
    "%cluster_ctarank",
    "%laneid",
    "%warpid",
)
OF_A_LAUNCH = (
    *_by_axis("%nctaid", "%ntid", "%cluster_nctaid", "%nclusterid"),
    "%cluster_nctarank",
    "%is_explicit_cluster",
    "%dynamic_smem_size",
    *("%envreg1", "%envreg2"),  # the halves of the address of a cooperative launch's barrier
    "start of dynamic shared memory",
)
SPECIAL_REGISTERS = {name: index for index, name in enumerate((*OF_A_THREAD, *OF_A_LAUNCH, "carry flag"))}

_SHARED_GAP = 256  # between variables, so that leaving one is a fault


def start_of(space: int) -> int:
    """Its generic address."""
    return space << 40 | 1 << 39


@dataclass(slots=True)
class Instruction:
    handler: str
    operands: tuple[int, ...]  # registers
    statement: Statement
    types: tuple[Type, ...] = ()
    guard: int = 0
    flags: int = 0
    mode: int = 0
    offset: int = 0
    count: int = 1
    rounding: int = 0
    lanewise: str | None = None  # a faster handler
    is_first: bool = False  # of its statement
    is_waiting: bool = False  # in a loop that does nothing else. How often that turns is no work of the kernel


class Symbol(NamedTuple):
    space: Space
    register: int  # holds its address in that space


class Placed(NamedTuple):
    variable: Variable
    offset: int


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    initial_values: list[int] = field(default_factory=lambda: [0] * len(SPECIAL_REGISTERS))
    predicates: set[int] = field(default_factory=set)  # registers
    narrow: set[int] = field(default_factory=set)  # registers that are declared with 32 bits or fewer
    temporaries: set[int] = field(default_factory=set)  # registers within the translation of one statement
    parameters: list[Placed] = field(default_factory=list)
    shared_variables: list[Placed] = field(default_factory=list)
    global_variables: list[tuple[Variable, bytes]] = field(default_factory=list)
    constant_variables: list[Placed] = field(default_factory=list)
    constants: bytearray = field(default_factory=bytearray)
    local_bytes: int = 0
    shared_end: int = 1024  # so that a null pointer is a fault
    stops: dict[int, str] = field(default_factory=dict)  # by pc: "trap", "assert" or "unknown"
    _constant_registers: dict[int, int] = field(default_factory=dict)

    def register(self, value: int = UNWRITTEN) -> int:
        self.initial_values.append(value)
        return len(self.initial_values) - 1

    def constant(self, value: int) -> int:
        if value not in self._constant_registers:
            self._constant_registers[value] = self.register(value % 2**64)
        return self._constant_registers[value]

    def place_parameter(self, parameter: Variable) -> Symbol:
        self.parameters.append(Placed(parameter, self._add_constant(parameter)))
        return Symbol(Space.CONSTANT, self.constant(self.parameters[-1].offset))

    def place(self, variable: Variable) -> Symbol:
        if variable.space == "const":
            self.constant_variables.append(Placed(variable, self._add_constant(variable)))
            return Symbol(Space.CONSTANT, self.constant(self.constant_variables[-1].offset))
        if variable.space == "global":
            self.global_variables.append((variable, initial_bytes(variable)))
            return Symbol(Space.GLOBAL, self.constant(start_of(FIRST_REGION + len(self.global_variables) - 1)))
        if variable.space != "shared":  # what one function passes to another is local too
            offset = rounded_up(self.local_bytes, variable.alignment)
            self.local_bytes = offset + variable.size
            return Symbol(Space.LOCAL, self.constant(offset))
        if not variable.size:
            return Symbol(Space.SHARED, SPECIAL_REGISTERS[OF_A_LAUNCH[-1]])
        offset = rounded_up(self.shared_end, max(variable.alignment, 128))
        self.shared_variables.append(Placed(variable, offset))
        self.shared_end = offset + variable.size + _SHARED_GAP
        return Symbol(Space.SHARED, self.constant(offset))

    def _add_constant(self, variable: Variable) -> int:
        offset = rounded_up(len(self.constants), variable.alignment)
        self.constants += bytes(offset - len(self.constants)) + initial_bytes(variable)
        return offset


def initial_bytes(variable: Variable) -> bytes:
    bits = max(variable.type.whole.bits, 8)
    if "{" in variable.initial.strip()[1:]:
        raise Unknown(variable.initial)
    values = (literal(text, variable.type) % 2**bits for text in re.findall(r"[^\s{},]+", variable.initial))
    return b"".join(value.to_bytes(bits // 8, "little") for value in values).ljust(variable.size, b"\0")
