"""Which lines of a kernel's source were run."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantbench.simulator.ptx import Reach

_EFFECTS = ("load", "store", "dot", "atomic_")  # calls that leave an instruction wherever they are compiled


@dataclass
class SourceLines:
    """Line numbers, by file."""

    compiled: dict[str, list[int]] = field(default_factory=dict)
    reached: dict[str, list[int]] = field(default_factory=dict)

    def add(self, reach: "Reach") -> None:
        for own, lines in ((self.compiled, reach.lines), (self.reached, reach.reached)):
            for file in {file for file, _ in lines}:
                _extend(own, file, [number for other, number in lines if other == file])

    def merge(self, other: "SourceLines") -> None:
        for own, theirs in ((self.compiled, other.compiled), (self.reached, other.reached)):
            for file, numbers in theirs.items():
                _extend(own, file, numbers)

    def unreached(self) -> dict[str, list[int]]:
        found = {}
        for file, compiled in sorted(self.compiled.items()):
            folded = _folded_away(file, set(compiled)) if file.endswith(".py") else ()
            if numbers := sorted({*compiled, *folded} - {0, *self.reached.get(file, ())}):
                found[file] = numbers
        return found


def _extend(lines: dict[str, list[int]], file: str, numbers: list[int]) -> None:
    lines[file] = sorted({*lines.get(file, ()), *numbers})


def _folded_away(file: str, compiled: set[int]) -> Iterator[int]:
    """In Triton functions that ran, the loads, stores and products of each branch that no launch compiled."""
    for function in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if not (isinstance(function, ast.FunctionDef) and function.decorator_list and _has_any([function], compiled)):
            continue
        choices = (node for node in ast.walk(function) if isinstance(node, ast.If))
        for branch in (branch for choice in choices for branch in (choice.body, choice.orelse)):
            if branch and not _has_any(branch, compiled):
                calls = (node for statement in branch for node in ast.walk(statement) if isinstance(node, ast.Call))
                yield from (call.lineno for call in calls if getattr(call.func, "attr", "").startswith(_EFFECTS))


def _has_any(statements: list[ast.stmt], numbers: set[int]) -> bool:
    return not numbers.isdisjoint(range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1))
