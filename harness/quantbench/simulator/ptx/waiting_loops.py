"""Loops that only wait for another thread. How often they turn is up to the scheduler, so it is no work of a kernel."""

from collections.abc import Sequence

from quantbench.simulator.ptx.program import DISCARDED, ORDERS, POLLS, Instruction, Program, Space

_WORK = ("mma", "volta_mma", "wgmma", "copy_async", "bulk_", "tensor_", "load_", "store_", "mbarrier_arrive")
_LONGEST = 200  # instructions
_ON_CHIP = (Space.SHARED, Space.LOCAL, Space.CONSTANT)
_MEMORY, _VOTES = -1, -2  # as if they were registers: one thread may poll, and tell its block through either


def leave_waiting_uncounted(program: Program) -> None:
    """Before registers are shared."""
    for last, branch in enumerate(program.instructions):
        if branch.handler == "branch" and 0 <= last - branch.mode < _LONGEST:
            loop = program.instructions[branch.mode : last + 1]
            if _only_waits(loop, range(branch.mode, last + 1)):
                for instruction in loop:
                    instruction.is_waiting = True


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


def _works(instruction: Instruction) -> bool:
    if instruction.handler in ("load", "store"):
        return instruction.mode not in _ON_CHIP and not _polls(instruction)
    return instruction.handler.startswith(_WORK)


def _flow(instruction: Instruction) -> tuple[Sequence[int], Sequence[int]]:
    """Its results, and what they come from."""
    handler, operands, end = instruction.handler, instruction.operands, 1 + instruction.count
    if handler == "load" or handler.startswith("atomic_"):
        return operands[1:end], (operands[0], *operands[end:], *[_MEMORY] * (instruction.mode != Space.CONSTANT))
    if handler in ("store", "barrier"):
        return [_MEMORY if handler == "store" else _VOTES], operands
    return operands[:1], [_VOTES] if handler == "barrier_votes" else operands[1:]
