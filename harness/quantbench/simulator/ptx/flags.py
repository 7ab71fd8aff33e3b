"""Which accesses are to flags, and which loops only wait for one. The use of a value tells, since PTX does not."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from quantbench.simulator.ptx.program import (
    ACQUIRES,
    DISCARDED,
    HEEDED,
    ORDERS,
    POLLS,
    READS_A_FLAG,
    RELEASES,
    SIGNALS,
    Instruction,
    Program,
    Space,
)

_WORK = ("mma", "volta_mma", "wgmma", "copy_async", "bulk_", "tensor_", "load_", "store_", "mbarrier_arrive")
_KEEP_A_FLAG = (
    *("move", "add", "sub", "and", "or", "xor", "shl", "shr", "bfe", "select", "compare", "float_compare"),
    *("concatenate", "shuffle", "ballot", "barrier", "barrier_votes"),
)
_LONGEST = 200  # instructions of a loop that waits
_ON_CHIP = (Space.SHARED, Space.LOCAL, Space.CONSTANT)
_MEMORY, _VOTES = -1, -2  # as if they were registers: one thread may poll, and tell its block through either


def mark_flags(program: Program) -> None:
    """Before registers are shared."""
    instructions = program.instructions
    for last, branch in enumerate(instructions):
        if branch.handler == "branch" and 0 <= last - branch.mode < _LONGEST:
            loop = instructions[branch.mode : last + 1]
            if _only_waits(loop, range(branch.mode, last + 1)):
                for instruction in loop:
                    instruction.is_waiting = True
    if any(map(_polls_global_memory, instructions)):
        _mark_reads(instructions)
    _mark_writes(instructions)


def _mark_reads(instructions: Sequence[Instruction]) -> None:
    used = set()
    for user in instructions:
        set_by_it = user.operands[:1] if user.handler == "move" else _results_of_a_read(user)
        used |= {user.guard, *user.operands} - {DISCARDED, *set_by_it}
    branches = (branch for branch in instructions if branch.handler == "branch")
    deciding = _sources_of((branch.guard for branch in branches), instructions, _KEEP_A_FLAG)
    swaps = (swap for swap in instructions if swap.handler == "atomic_cas")
    expected = _sources_of((swap.operands[2] for swap in swaps), instructions, ("move",))
    has_waits = any(poll.is_waiting for poll in filter(_polls_global_memory, instructions))
    for read in instructions:
        results = set(_results_of_a_read(read))
        if read.handler == "load" and results & expected:  # a wrong guess only makes the swap try again
            read.flags |= READS_A_FLAG
        if not (_polls_global_memory(read) and results & used):
            continue
        # A compiler may put a loop's first try before it.
        may_be_a_try = read.handler in ("load", "atomic_cas", "atomic_exch") and bool(has_waits or read.flags & ORDERS)
        if (
            read.is_waiting
            or (may_be_a_try and results & deciding)
            or (read.handler == "load" and read.flags & ACQUIRES)
        ):
            read.flags |= READS_A_FLAG | HEEDED
        elif read.handler != "load" or read.flags & ORDERS:
            read.flags |= HEEDED


def _mark_writes(instructions: Sequence[Instruction]) -> None:
    """What nothing can heed is not recorded, since split-K makes millions of atomics."""
    heeded = [read for read in instructions if read.flags & HEEDED]
    heeds_floats = any(read.types[-1].is_float for read in heeded)
    for write in instructions:
        is_strong = write.handler.startswith("atomic_") or (write.handler == "store" and write.flags & ORDERS)
        if not heeded:
            write.flags &= ~(ACQUIRES | RELEASES)
        elif is_strong and (heeds_floats or not write.handler.startswith("atomic_float")):
            write.flags |= SIGNALS


def _sources_of(registers: Iterable[int], instructions: Sequence[Instruction], through: Sequence[str]) -> set[int]:
    """With those that they are made from, by such handlers."""
    made_from: dict[int, list[int]] = defaultdict(list)
    for instruction in instructions:
        if instruction.handler in through:
            (result,), sources = _flow(instruction)
            made_from[result] += sources
    found, pending = {DISCARDED}, list(registers)
    while pending:
        if (register := pending.pop()) not in found:
            found.add(register)
            pending += made_from[register]
    return found - {DISCARDED}


def _only_waits(loop: Sequence[Instruction], pcs: range) -> bool:
    """Whether it asks the same question until the answer lets it leave, and does nothing else."""
    polls = list(filter(_polls, loop))
    if not polls or any(map(_works, loop)):
        return False
    answers = {result for poll in polls for result in _flow(poll)[0]} - {DISCARDED}
    flows, known = list(map(_flow, loop)), 0
    while known < len(answers):
        known = len(answers)
        answers.update(*(results for results, sources in flows if not answers.isdisjoint(sources)))
        answers.discard(DISCARDED)
    # An update by compare-and-swap, or a walk along a list, asks something new each time.
    if any(answers.intersection(_flow(poll)[1]) - {_MEMORY} for poll in polls):
        return False
    exits = (one for one in loop if one.handler == "branch" and (one.mode not in pcs or one is loop[-1]))
    return any(branch.guard in answers for branch in exits)


def _polls(instruction: Instruction) -> bool:
    is_a_fresh_load = instruction.handler == "load" and bool(instruction.flags & (ORDERS | POLLS))
    return is_a_fresh_load or instruction.handler.startswith(("atomic_", "mbarrier_wait"))


def _polls_global_memory(instruction: Instruction) -> bool:
    return _polls(instruction) and instruction.handler != "mbarrier_wait" and instruction.mode not in _ON_CHIP


def _works(instruction: Instruction) -> bool:
    if instruction.handler in ("load", "store"):
        return instruction.mode not in _ON_CHIP and not _polls(instruction)
    return instruction.handler.startswith(_WORK)


def _results_of_a_read(instruction: Instruction) -> Sequence[int]:
    reads = instruction.handler == "load" or instruction.handler.startswith("atomic_")
    return instruction.operands[1 : 1 + instruction.count] if reads else ()


def _flow(instruction: Instruction) -> tuple[Sequence[int], Sequence[int]]:
    """Its results, and what they come from."""
    handler, operands = instruction.handler, instruction.operands
    if results := _results_of_a_read(instruction):
        memory = [_MEMORY] * (instruction.mode != Space.CONSTANT)
        return results, (operands[0], *operands[1 + len(results) :], *memory)
    if handler in ("store", "barrier"):
        return [_MEMORY if handler == "store" else _VOTES], operands
    return operands[:1], [_VOTES] if handler == "barrier_votes" else operands[1:]
