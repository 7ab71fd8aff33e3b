"""One PTX instruction as it is being translated: its modifiers, its operands, and what it becomes."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantbench.simulator.ptx.program import (
    DISCARDED,
    GUARD_NEGATED,
    SPECIAL_REGISTERS,
    Instruction,
    Program,
    Symbol,
)
from quantbench.simulator.ptx.syntax import PtxScope, Statement, variable
from quantbench.simulator.ptx.types import PRED, TYPES, U32, U64, Type, Unknown, integer, literal

_OPCODE = r"cp(?:\.reduce)?\.async\.(?:bulk|mbarrier)|st\.async|tensormap\.\w+|[a-z\d]+"
_PARTS = re.compile(rf"(?:@\s*(!?)\s*([%$\w]+)\s+)?({_OPCODE})((?:\s*\.[\w:]+)*)(.*)", re.S)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,])+")
_ADDRESS = re.compile(r"([%$a-zA-Z_][$\w]*)?\s*\+?(.*)", re.S)


@dataclass
class Label:
    pc: int = -1
    branches: list[Instruction] = field(default_factory=list)


class SymbolTable:
    """Of one scope, in one call of its function."""

    def __init__(self, program: Program, scope: PtxScope, outer: "SymbolTable | None") -> None:
        self._program, self._scope, self._outer = program, scope, outer
        self.known: dict[str, int | Symbol | Label] = {item: Label() for item in scope.items if isinstance(item, str)}

    def find(self, name: str) -> int | Symbol | Label | None:
        """An int is a register."""
        if name in self.known:
            return self.known[name]
        scope = self._scope
        if declared := scope.registers.get(name, scope.registers.get(name.rstrip("0123456789") + "<")):
            self.known[name] = register = self._program.register()
            if declared == "pred":
                self._program.predicates.add(register)
            if TYPES.get(declared, U64).whole.bits <= 32:
                self._program.narrow.add(register)
        elif name in scope.variables:
            self.known[name] = self._program.place(variable(scope.variables[name]))
        else:
            return self._outer.find(name) if self._outer else SPECIAL_REGISTERS.get(name)
        return self.known[name]

    def label(self, name: str) -> Label:
        if not isinstance(found := self.find(name), Label):
            raise Unknown(name)
        return found

    def jump_table(self, name: str) -> list[str]:
        if name in self._scope.jump_tables:
            return self._scope.jump_tables[name]
        if not self._outer:
            raise Unknown(name)
        return self._outer.jump_table(name)


class Lowering:
    """A translation takes the modifiers that it knows. If any is left over, the instruction is unknown."""

    def __init__(self, program: Program, statement: Statement, names: SymbolTable, is_in_kernel: bool) -> None:
        self.program, self.statement, self.names, self.is_in_kernel = program, statement, names, is_in_kernel
        self.constant = program.constant
        if not (parts := _PARTS.fullmatch(statement.text)):
            raise Unknown(statement.text)
        self.guard = self.target(parts[2]) if parts[2] else 0
        self.guard_flags = GUARD_NEGATED if parts[1] else 0
        self.opcode, self.modifiers = parts[3], parts[4].replace(".", " ").split()
        self.texts = [text.strip() for text in _OPERAND.findall(parts[5].strip())]

    def take(self, *choices: str) -> str | None:
        for index, modifier in enumerate(self.modifiers):
            if modifier in choices:
                return self.modifiers.pop(index)
        return None

    def need(self, *choices: str) -> str:
        if not (found := self.take(*choices)):
            raise Unknown(self.opcode)
        return found

    def flags(self, **by_modifier: int) -> int:
        return sum(flag for modifier, flag in by_modifier.items() if self.take(modifier)) if self.modifiers else 0

    def type(self, *choices: str) -> Type:
        return TYPES[self.need(*choices)]

    def has(self, choices: Collection[str]) -> bool:
        return any(modifier in choices for modifier in self.modifiers)

    def require(self, condition: object) -> None:
        if not condition:
            raise Unknown(self.opcode)

    def operands(self, *counts: int) -> list[str]:
        self.require(len(self.texts) in counts)
        return self.texts

    def registers(self, *types: Type) -> list[int]:
        """The result, then a source of each type."""
        result, *sources = self.operands(1 + len(types))
        return [self.target(result), *map(self.source, sources, types)]

    def vector(self, text: str, count: int | None = None) -> list[str]:
        elements = [element.strip() for element in text.strip("{}()").split(",") if element.strip()]
        self.require(count in (None, len(elements)))
        return elements

    def target(self, text: str) -> int:
        if not isinstance(found := self.names.find(text), int):
            raise Unknown(text)
        return found

    def targets(self, text: str) -> tuple[int, int]:
        """Of d|p."""
        first, _, second = text.partition("|")
        return self.target(first.strip()), self.target(second.strip()) if second else DISCARDED

    def source(self, text: str, as_type: Type) -> int:
        if text[0] == "!":
            return self.value("xor", PRED, self.source(text[1:].strip(), PRED), self.constant(1))
        found = self.names.find(text)
        if isinstance(found, int):
            return found
        if text[0] in "-~(0123456789" or text == "WARP_SZ":
            return self.constant(literal(text, as_type))
        _, register, offset = self._located(text)
        return self.value("add", U64, register, self.constant(offset)) if offset else register

    def address(self, text: str) -> tuple[Symbol | None, int, int]:
        """The variable that it names, if any, then its register and offset."""
        self.require(text[0] == "[" and text[-1] == "]")
        return self._located(text[1:-1].strip())

    def _located(self, text: str) -> tuple[Symbol | None, int, int]:
        name, offset = _ADDRESS.findall(text)[0]
        base = self.names.find(name) if name else self.constant(0)
        if base is None or isinstance(base, Label):
            raise Unknown(text)
        symbol, register = (base, base.register) if isinstance(base, Symbol) else (None, base)
        return symbol, register, integer(offset or "0")

    def emit(self, handler: str, types: Type | Sequence[Type], *operands: int, **fields: Any) -> Instruction:
        types = (types,) if isinstance(types, Type) else tuple(types)
        instruction = Instruction(handler, operands, self.statement, types, self.guard, **fields)
        instruction.flags |= self.guard_flags
        self.program.instructions.append(instruction)
        return instruction

    def value(self, handler: str, types: Type | Sequence[Type], *sources: int, **fields: Any) -> int:
        """A step on the way, in a register of its own."""
        self.program.temporaries.add(result := self.program.register())
        self.emit(handler, types, result, *sources, **fields)
        return result

    def elements(self, register: int, bits: int, count: int) -> list[int]:
        whole = U32 if bits * count <= 32 else U64
        return [self.value("shr", whole, register, self.constant(bits * index)) for index in range(count)]

    def pack(self, result: int, bits: int, elements: list[int]) -> None:
        """The first is the lowest."""
        packed = elements[-1]
        for element in reversed(elements[1:-1]):
            packed = self.value("concatenate", Type(bits), element, packed)
        if len(elements) == 1:
            self.emit("move", Type(bits), result, packed)
        else:
            self.emit("concatenate", Type(bits), result, elements[0], packed)

    def branch(self, to: Label) -> Instruction:
        to.branches.append(self.emit("branch", ()))
        return to.branches[-1]

    def stop(self, why: str) -> None:
        self.program.stops[len(self.program.instructions)] = why
        self.emit("stop", ())


Translation = Callable[[Lowering], None]
TRANSLATIONS: dict[str, Translation] = {}
FLOAT_TRANSLATIONS: dict[str, Translation] = {}  # of opcodes that have both, when the type is a float


def translates(*opcodes: str, floats: bool = False) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        (FLOAT_TRANSLATIONS if floats else TRANSLATIONS).update(dict.fromkeys(opcodes, translation))
        return translation

    return register
