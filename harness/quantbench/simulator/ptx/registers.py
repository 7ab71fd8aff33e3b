"""Sharing registers. PTX names thousands, each of 256 bytes for a warp, which would miss every cache."""

from bisect import bisect_right

from quantbench.simulator.ptx.program import SPECIAL_REGISTERS, UNWRITTEN, Instruction, Program

_NO_RESULT = ("store", "atomic", "copy_async", "await_copies", "barrier", "syncwarp", "sleep")


def share_registers(program: Program) -> None:
    """A register lends its place to later ones, if no jump from outside lands between its setting and its last use."""
    sources: dict[int, list[int]] = {}  # by label, in order
    for pc, branch in enumerate(program.instructions):
        if branch.handler == "branch":
            sources.setdefault(branch.mode, []).append(pc)
    labels = sorted(sources)

    def has_one_way_in(start: int, end: int) -> bool:
        within = range(bisect_right(labels, start), bisect_right(labels, end))
        return all(start < sources[labels[index]][0] and sources[labels[index]][-1] <= end for index in within)

    last_use = {
        register: pc for pc, user in enumerate(program.instructions) for register in (user.guard, *user.operands)
    }
    places = {register: register for register in SPECIAL_REGISTERS.values()}
    values = program.initial_values[: len(places)]
    free: list[int] = []
    freed_after: dict[int, list[int]] = {}
    for pc, instruction in enumerate(program.instructions):
        for register in (instruction.guard, *instruction.operands):
            if register in places:
                continue
            end = last_use[register]
            is_brief = _sets(instruction, register) and has_one_way_in(pc, end)
            if is_brief and free:
                places[register] = free.pop()
            else:
                places[register] = len(values)
                values.append(UNWRITTEN if is_brief else program.initial_values[register])
            if is_brief:
                freed_after.setdefault(end, []).append(places[register])
        instruction.guard = places[instruction.guard]
        instruction.operands = tuple([places[register] for register in instruction.operands])
        free += freed_after.pop(pc, ())
    program.initial_values = values


def _sets(instruction: Instruction, register: int) -> bool:
    """In every lane, and without reading it."""
    operands = instruction.operands
    if instruction.guard or operands.count(register) != 1 or instruction.handler.startswith(_NO_RESULT):
        return False
    if instruction.handler.startswith("load"):
        return register != operands[0]
    results = instruction.offset // 4 * instruction.types[0].bits // 32 if instruction.handler == "mma" else 1
    return register in operands[:results]
