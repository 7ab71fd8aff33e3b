"""Triton loads a value that it broadcasts once for each of its copies, and leaves it to ptxas to merge the loads."""

from quantbench.simulator.ptx.program import GUARD_NEGATED, Instruction, Program, Space
from quantbench.simulator.ptx.types import U64


def merge_repeated_loads(program: Program) -> None:
    """A load becomes a move if an equal one came just before, with only moves in between. That one has any fault."""
    labels = {branch.mode for branch in program.instructions if branch.handler == "branch"}
    first: Instruction | None = None
    for pc, instruction in enumerate(program.instructions):
        if pc in labels:
            first = None
        if first and _is_a_plain_load(instruction) and _source(instruction, program) == _source(first, program):
            instruction.handler, instruction.types = "move", (U64,)
            instruction.operands = instruction.operands[1], first.operands[1]
        if _is_a_plain_load(instruction):
            first = instruction if instruction.operands[0] != instruction.operands[1] else None
        elif first and (instruction.handler != "move" or instruction.operands[0] in (first.guard, *first.operands)):
            first = None


def _is_a_plain_load(load: Instruction) -> bool:
    return load.handler == "load" and load.mode == Space.GLOBAL and load.count == 1 and not load.flags & ~GUARD_NEGATED


def _source(load: Instruction, program: Program) -> tuple:
    return load.operands[0], load.offset, load.types, load.guard, load.flags, load.operands[1] in program.narrow
