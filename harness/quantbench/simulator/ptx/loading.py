"""A kernel that is ready to be launched, and what can be asked about it."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import prod

import numpy as np

from quantbench.errors import Unsupported
from quantbench.simulator.counting import Counts, SourceLine
from quantbench.simulator.ptx.faults import is_of_the_kernel, readable
from quantbench.simulator.ptx.library import assemble
from quantbench.simulator.ptx.program import initial_bytes
from quantbench.simulator.ptx.syntax import Line, parse, variable
from quantbench.simulator.ptx.translating import translate
from quantbench.simulator.ptx.types import Unknown

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Reach:
    """By file and line, in the kernel's own files. A line counts too if what it calls was inlined."""

    lines: frozenset[tuple[str, int]]  # that have instructions in this entry
    reached: frozenset[tuple[str, int]]  # of which a lane executed one, with its guard true


@dataclass(frozen=True)
class EntryDescription:
    name: str  # readable
    parameter_sizes: list[int]
    static_shared_bytes: int
    most_threads: int  # of a block


class LoadedKernel:
    def __init__(self, ptx: str, entry: str) -> None:
        module = parse(ptx)
        self.name, self.files, self.program = readable(entry), module.files, translate(module, entry)
        self.directives = module.functions[entry].directives
        self.most_threads = prod(self.declared("reqntid") or self.declared("maxntid") or [_MOST_THREADS])
        self.code, self.lanewise, self.operands = assemble(self.program.instructions)
        self.variables = [_memory(ptx, variable.name, initial) for variable, initial in self.program.global_variables]
        self.constants_by_offset = {
            offset: _memory(ptx, variable.name, initial_bytes(variable))
            for variable, offset in self.program.constant_variables
        }
        handlers = (instruction.handler for instruction in self.program.instructions)
        self.wait_pcs = [pc for pc, handler in enumerate(handlers) if handler == "await_earlier_launch"]

    def declared(self, directive: str) -> tuple[int, ...] | None:
        found = re.search(rf"\.{directive}\s+([\d, \t]+)", self.directives)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None

    def reach(self, executed: bytes) -> Reach:
        """`executed` is by pc."""
        reached = (line for line, pcs in self._pcs_by_line.items() if any(map(executed.__getitem__, pcs)))
        return Reach(frozenset(self._pcs_by_line), frozenset(reached))

    def work(self, tallies: bytes, scale: float = 1) -> dict[SourceLine, Counts]:
        """`tallies` are the core's, by pc."""
        lines, line_of_pc, weights = self._counted_lines
        by_pc = np.frombuffer(tallies, np.int64).reshape(-1, len(Counts._fields))[:-1].copy()
        by_pc[:, 0] = by_pc[:, 0].cumsum()
        sums = np.zeros((len(lines), len(Counts._fields)), np.int64)
        np.add.at(sums, line_of_pc, by_pc * weights)
        scaled = (sums * scale).round().astype(np.int64).tolist()
        return {line: Counts(*counts) for line, counts in zip(lines, scaled, strict=True) if any(counts)}

    @cached_property
    def _counted_lines(self) -> tuple[list[SourceLine], np.ndarray, np.ndarray]:
        """The lines, the index of each pc's, and [pc, count]: whether it counts."""
        own = {number: file for number, file in self.files.items() if is_of_the_kernel(file)}
        indices: dict[SourceLine, int] = {}
        line_of_pc, weights = [], []
        for instruction in self.program.instructions:
            stack = (SourceLine(own[file], number) for file, number in instruction.statement.lines if file in own)
            line_of_pc.append(indices.setdefault(next(stack, SourceLine(self.name, 0)), len(indices)))
            works = not instruction.is_waiting
            weights.append((works and instruction.is_first, works, works, works))
        return list(indices), np.array(line_of_pc), np.array(weights)

    @cached_property
    def _pcs_by_line(self) -> dict[tuple[str, int], list[int]]:
        own = {number: file for number, file in self.files.items() if is_of_the_kernel(file)}
        by_stack: dict[tuple[Line, ...], list[int]] = defaultdict(list)
        for pc, instruction in enumerate(self.program.instructions):
            by_stack[instruction.statement.lines].append(pc)
        by_line: dict[tuple[str, int], list[int]] = defaultdict(list)
        for stack, pcs in by_stack.items():
            for file, number in stack:
                if file in own:
                    by_line[own[file], number] += pcs
        return by_line


load = lru_cache(maxsize=64)(LoadedKernel)


@cache
def describe(ptx: str, entry: str) -> EntryDescription:
    kernel = load(ptx, entry)
    sizes = [parameter.size for parameter, _ in kernel.program.parameters]
    static_bytes = sum(variable.size for variable, _ in kernel.program.shared_variables)
    return EntryDescription(kernel.name, sizes, static_bytes, kernel.most_threads)


def variable_memory(ptx: str, name: str) -> array:
    """The bytes of a __device__ or __constant__ variable, for host code to read and write."""
    try:
        return _memory(ptx, name, initial_bytes(variable(parse(ptx).variables[name])))
    except (KeyError, Unknown):
        raise Unsupported(f"the PTX executor does not know the variable {readable(name)}") from None


@cache
def _memory(ptx: str, name: str, initial: bytes) -> array:
    """All entries of a module share a variable, and it keeps its value from one launch to the next."""
    return array("B", initial)
