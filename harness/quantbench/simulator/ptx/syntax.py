"""PTX text, as functions of nested scopes of statements."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from quantbench.simulator.ptx.types import TYPES, Type, Unknown

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_PIECE = re.compile(
    r"""\s*(?:
        (?P<line>\.(?:loc|file|version|target|address_size)\s[^\n]*)
      | (?P<brace>[{}])
      | (?P<label>[$\w%]+)\s*:(?!:)
      | (?P<function>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*[{;])
      | \.section\s[^{]*\{[^}]*\}
      | (?P<statement>[^;]*);
    )""",
    re.X,
)
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([$\w]+)\s*(?:\(([^)]*)\))?(.*)", re.S)
_VARIABLE = re.compile(r"((?:\.[\w:]+\s*(?:\(\.\w+\))?\s*\d*\s*)+?)\s([$%\w]+)\s*((?:\[\d*\]\s*)*)(?:=(.*))?", re.S)
_SPACES = ("param", "shared", "local", "const", "global", "reg")


class Line(NamedTuple):
    file: int
    number: int


class Statement(NamedTuple):
    text: str
    lines: tuple[Line, ...]  # its own, then those at which it was inlined


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: Type
    size: int  # bytes; 0 for dynamic shared memory
    alignment: int
    initial: str


@dataclass
class PtxScope:
    items: "list[Statement | PtxScope | str]" = field(default_factory=list)  # a str is a label
    registers: dict[str, str] = field(default_factory=dict)  # the type of each; %r<12> is under "%r<"
    variables: dict[str, str] = field(default_factory=dict)  # declarations, by name
    jump_tables: dict[str, list[str]] = field(default_factory=dict)


class Function(NamedTuple):
    results: list[str]  # declarations
    parameters: list[str]
    directives: str
    body: PtxScope


class PtxModule(NamedTuple):
    functions: dict[str, Function]
    variables: dict[str, str]
    files: dict[int, str]


@lru_cache(maxsize=8)
def parse(ptx: str) -> PtxModule:
    scopes = [PtxScope()]
    module = PtxModule({}, scopes[0].variables, {})
    lines: tuple[Line, ...] = ()
    inlined: dict[tuple[str, ...], tuple[Line, ...]] = {}
    for piece in _PIECE.finditer(_COMMENT.sub(r"\1", ptx).rstrip("\0 \t\r\n")):
        kind = piece.lastgroup
        text = piece[kind] if kind else ""
        if kind == "statement":
            _add_statement(scopes[-1], text.strip(), lines)
        elif kind == "label":
            scopes[-1].items.append(text)
        elif text == "{":
            scopes[-1].items.append(inner := PtxScope())
            scopes.append(inner)
        elif text == "}" and len(scopes) > 1:
            scopes.pop()
        elif kind == "function" and text.endswith("{") and (header := _HEADER.search(text)):
            scopes.append(PtxScope())
            module.functions[header[2]] = Function(_listed(header[1]), _listed(header[3]), header[4], scopes[-1])
            lines = ()
        elif text.startswith(".loc"):
            here, *caller = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)", text)
            callers = inlined.get(caller[0], (Line(*map(int, caller[0][:2])),)) if caller else ()
            inlined[here] = (Line(*map(int, here[:2])), *callers)
            lines = tuple(line for line in inlined[here] if line.number) or lines
        elif file := re.match(r'\.file\s+(\d+)\s+"(.*?)"', text):
            module.files[int(file[1])] = file[2]
    return module


def _listed(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _add_statement(scope: PtxScope, text: str, lines: tuple[Line, ...]) -> None:
    if text.startswith(".reg"):
        words = re.match(r"(?:\s*\.(\w+))+", text)
        assert words
        for name in _listed(text[words.end() :]):
            scope.registers[re.sub(r"\s*<.*", "<", name)] = words[1]
    elif text.startswith(".branchtargets"):
        scope.jump_tables[str(scope.items.pop())] = _listed(text.removeprefix(".branchtargets"))
    elif text.startswith((".pragma", ".callprototype")) or not text:
        pass
    elif text.startswith(".") and (declared := re.search(r"\s([$%a-zA-Z_][$\w]*)\s*(\[|=|$)", text)):
        scope.variables[declared[1]] = text
    else:
        scope.items.append(Statement(text, lines))


def variable(declaration: str) -> Variable:
    """Read only when it is used, so that one of a kind that we lack stops nothing else."""
    parts = _VARIABLE.fullmatch(declaration)
    words = re.findall(r"\w+", parts[1]) if parts else []
    space = next((word for word in words if word in _SPACES), None)
    of_type = next((TYPES[word] for word in words if word in TYPES), None)
    if not (parts and space and of_type) or space == "reg" or ("extern" in words and space != "shared"):
        raise Unknown(declaration)
    element = max(of_type.whole.bits // 8, 1) * (4 if "v4" in words else 2 if "v2" in words else 1)
    is_aligned = "align" in words and "ptr" not in words  # after .ptr, it is of what is pointed at
    initial = parts[4] or ""
    unstated = initial.count(",") + 1 if initial else 0
    size = element * prod(int(length or unstated) for length in re.findall(r"\[(\d*)\]", parts[3]))
    alignment = int(words[words.index("align") + 1]) if is_aligned else element
    return Variable(parts[2], space, of_type, size, alignment, initial)
