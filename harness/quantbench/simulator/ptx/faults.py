"""What the core found, in words and with the source line."""

import linecache
import re
from dataclasses import dataclass

import numpy as np
import torch

from quantbench.errors import KernelFault, Unsupported
from quantbench.phrases import counted
from quantbench.simulator.counting import open_counts
from quantbench.simulator.ptx.areas import Allocation, Area
from quantbench.simulator.ptx.library import Finding
from quantbench.simulator.ptx.overlap import Overlapped
from quantbench.simulator.ptx.program import FIRST_REGION, Program, Space, start_of

_NOT_THE_KERNEL = re.compile(r"/triton/language/|/nvidia/.*/include/|/cuda[^/]*/.*include/")
_NEAR_BYTES = 2**16  # an address on the host that misses an area by less is taken to be meant for it
_MOST_SPOILED = 2**24  # bytes that stand for all of a tensor's, since they are copied
_VERBS = {"st": "writes", "stmatrix": "writes", "atom": "updates", "red": "updates", "cp": "copies"}
_PROBLEMS = {
    "trap": "reaches a trap",
    "assert": "fails an assertion",
    "endless": "is still in this loop, and has long written no new byte of output: the loop seems to have no end",
    "spins": "deadlocks: it waits in a loop for a value that no thread will write",
    "not a member": "leaves a lane that runs this instruction out of its mask",
    "partial warp": "runs an instruction that needs all 32 lanes, in a warp that has fewer",
    "operand": "gives this instruction an operand that is out of its range",
    "exited": "reaches into the shared memory of a block that has exited: synchronize the cluster before any exits",
    "partial warpgroup": "runs a wgmma, which needs four warps, in a warpgroup that has fewer",
    "no mbarrier": "uses an mbarrier that has not been initialized",
    "early mbarrier": "uses an mbarrier that {other} initializes, with no barrier in between",
    "no proxy fence": "stores shared memory that {other} wrote, with no fence.proxy.async in between",
    "too many arrivals": "arrives at an mbarrier more often than its phase expects",
    "tensor map": "is given a tensor map that is not valid, or not for this copy",
    "box corner": "copies a box whose rows do not start on a multiple of 16 bytes",
}
_LIMITS = {
    "narrow box": "does not know where the rows lie of a box that is narrower than its swizzle",
    "too many mbarriers": "cannot follow so many mbarriers in one cluster",
}
_ASYNCHRONOUS = re.compile(r"\.async\.bulk|st\.async|wgmma")
_DOUBTS = {
    "unwritten": "that nothing has written",
    "in flight": "before the cp.async of {other} has been waited for",
    "race": "that {other} writes, with no {barrier} in between",
    "contested": "that {other} and another both write, with no {barrier} in between",
}
WAIT_FIRST = "call cudaGridDependencySynchronize() first (griddepcontrol.wait; in Triton, gdc_wait())"
# In global memory: what is wrong, and the fix.
_RACES = {
    "global race": ("with nothing to order the two", "use an atomic, a lock or a second launch"),
    "race in a block": ("with no barrier in between", "put __syncthreads() there (in Triton, tl.debug_barrier())"),
    "narrow scope": ("and one of them is atomic only within its block or cluster", "give it the scope of the GPU"),
    "unreleased": (
        "with no fence between that and its flag",
        'put __threadfence() before the flag is set (in Triton, sem="release" or "acq_rel")',
    ),
    "unacquired": (
        "with no fence between the flag and this read, so L1 may hold an old value",
        'put __threadfence() after the flag is read (in Triton, sem="acquire" or "acq_rel"), or read with __ldcg',
    ),
    "early read": ("before it has waited for that launch", WAIT_FIRST),
    "early write": ("before it has waited for that launch", WAIT_FIRST),
}


class UndefinedResult(KernelFault):
    """The launch ran to its end, but the `spoiled` ranges of host memory depend on unwritten shared memory,
    or on which of two writes comes last.

    They are left with NaN, or with the other write. It is harmless if nothing ever reads those elements:
    Marlin copies its padding rows to a scratch buffer.
    """

    def __init__(self, message: str, spoiled: tuple[Allocation, ...] = ()) -> None:
        super().__init__(message)
        self.spoiled = spoiled


def readable(name: str) -> str:
    """The innermost name in a mangled one."""
    if not name.startswith("_Z"):
        return name
    if name.startswith("_ZZ"):  # a function's own variable, which comes last
        lengths = re.finditer(r"E(\d+)(?=(.*?)(?:_\d+)?$)", name)
        return next((match[2] for match in lengths if len(match[2]) == int(match[1])), name)
    found, rest = name, name.lstrip("_ZNL")
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        found, rest = rest[length.end() : end], rest[end:] if name.startswith("_ZN") else ""
    return found


def is_of_the_kernel(file: str) -> bool:
    return not _NOT_THE_KERNEL.search(file)


def place_of(program: Program, files: dict[int, str], pc: int) -> str:
    if not (lines := _lines_of(program, files, pc)):
        return "an unknown line"
    (file, number), *callers = lines
    calls = [f"line {line}" if other == file else f"{other}:{line}" for other, line in callers]
    return f"{file}:{number} (called from {', '.join(calls)})" if calls else f"{file}:{number}"


def _lines_of(program: Program, files: dict[int, str], pc: int) -> list[tuple[str, int]]:
    lines = [(files.get(file, "?"), number) for file, number in program.instructions[pc].statement.lines]
    return [line for line in lines if is_of_the_kernel(line[0])] or lines


def _distance(address: int, start: int, size: int) -> int:
    return max(start - address, address - start - size)


@dataclass(frozen=True)
class Explainer:
    kernel: str
    program: Program
    files: dict[int, str]
    grid: tuple[int, ...]
    areas: list[Area]
    shared: list[Area]
    follows_pointers: bool
    overlapped: Overlapped

    def fault(self, fault: Finding, doubt: Finding) -> Exception:
        kind = self.program.stops[fault.pc] if fault.kind == b"stop" else fault.kind.decode()
        if reason := self._cannot_tell(kind, fault):
            return Unsupported(f"the PTX executor {reason}, at {self._place(fault.pc)}")
        if kind in ("stray", "misaligned"):
            problem = f"{self._verb(fault.pc)} {self._bad_access(kind, fault)}"
        elif kind in _RACES:
            problem = ": ".join(self._global_race(fault))
        elif kind.endswith("deadlock"):
            lacks = f"at an mbarrier that lacks {counted(fault.address, 'arrival')} and {counted(fault.size, 'byte')}"
            problem = f"deadlocks: it waits here {'for threads that never come' if kind == 'deadlock' else lacks}"
            if fault.other_pc >= 0:
                problem += f", while thread {fault.other_thread} waits at {self._place(fault.other_pc)}"
        else:
            problem = _PROBLEMS[kind].format(other=self._other(fault))
        message = self._message(fault, problem)
        if doubt.kind:
            message += f"\nThis may be the cause:\n{self._doubt_message(doubt)}"
        return KernelFault(message)

    def undefined_result(self, doubt: Finding, changed: dict[int, tuple[int, int]]) -> KernelFault:
        """`changed` has the first byte and the end, by area."""
        chance = (
            "what it finds" if doubt.kind.decode() in _DOUBTS or self._access(doubt.pc) == "reads" else "their order"
        )
        if not changed:
            return KernelFault(self._doubt_message(doubt, f", and can fault on {chance}"))
        message = self._doubt_message(doubt, f", and {self.areas[min(changed)].name} depends on {chance}")
        if not doubt.may_be_harmless:
            return KernelFault(message)
        spoiled = (
            Allocation(self.areas[index].data + first, min(end - first, _MOST_SPOILED))
            for index, (first, end) in changed.items()
        )
        return UndefinedResult(message, tuple(spoiled))

    def _cannot_tell(self, kind: str, fault: Finding) -> str | None:
        if kind == "unknown":
            return f"does not know `{self._text(fault.pc)}`"
        if kind in _LIMITS:
            return _LIMITS[kind]
        if kind == "endless" and open_counts and open_counts[-1].from_the_end:  # a block may have gigabytes to read
            return "cannot wait for the end of a loop at this size"
        if kind == "split":
            return f"cannot join the lanes of a warp that are in two copies of `{self._text(fault.pc)}`"
        is_on_the_host = kind == "stray" and Space.GLOBAL < fault.address >> 40 < FIRST_REGION
        tables = (area.tensor for area in self.areas if area.tensor is not None)
        if (
            is_on_the_host
            and not self.follows_pointers
            and any(table.dtype in (torch.int64, torch.uint64) for table in tables)
        ):
            return "cannot follow a table of pointers to tensors that are not arguments"
        return None

    def _bad_access(self, kind: str, fault: Finding) -> str:
        into, size = fault.address >> 40, fault.size
        if into == Space.SHARED:
            area, offset = self._in_shared(fault)
        elif found := self._in_global(fault.address):
            area, offset = found
        elif into in (Space.LOCAL, Space.CONSTANT):
            offset, space = fault.address - start_of(into), Space(into).name.lower()
            why = "which is misaligned" if kind == "misaligned" else "which is outside what it may touch"
            return f"{counted(size, 'byte')} at byte {offset} of {space} memory, {why}"
        else:
            pointer = "a null pointer" if into in (0, -1) else "a pointer into none of its arguments"
            return f"{counted(size, 'byte')} through {pointer} ({fault.address:#x})"
        if kind == "misaligned":
            return f"{size} bytes at byte {offset} of {area.name}, an address that is not a multiple of {size}"
        element, unit = (1, "byte") if area.tensor is None else (area.tensor.element_size(), "element")
        if offset < 0:
            return f"{counted(-(offset // element), unit)} before the start of {area.name}"
        name = f"{area.name} ({counted(area.size, 'byte')})" if area.tensor is None else area.name
        return f"{counted(-((area.size - offset - size) // element), unit)} past the end of {name}"

    def _in_global(self, address: int) -> tuple[Area, int] | None:
        for area in self.areas:
            if area.address >> 40 == address >> 40 >= FIRST_REGION:
                return area, address - area.address
        nearest = min(self.areas, key=lambda area: _distance(address, area.data, area.size), default=None)
        is_near = nearest and _distance(address, nearest.data, nearest.size) < _NEAR_BYTES
        return (nearest, address - nearest.data) if nearest and is_near else None

    def _in_shared(self, finding: Finding) -> tuple[Area, int]:
        address = finding.address - start_of(Space.SHARED)
        areas = [area for area in self.shared if area.size] or self.shared
        area = min(areas, key=lambda area: _distance(address, area.address, area.size))
        return area, address - area.address

    def _doubt_message(self, doubt: Finding, consequence: str = "") -> str:
        if doubt.kind.decode() in _DOUBTS:
            return self._message(doubt, self._doubtful_read(doubt) + consequence)
        problem, fix = self._global_race(doubt)
        return self._message(doubt, f"{problem}{consequence}: {fix}")

    def _global_race(self, race: Finding) -> tuple[str, str]:
        """And its fix."""
        kind, is_in_a_block = race.kind.decode(), race.other_block == race.block
        area = min((one for one in self.areas if 0 <= race.address - one.data < one.size), key=lambda one: one.size)
        element, unit = (1, "byte") if area.tensor is None else (area.tensor.element_size(), "element")
        if race.other_pc < 0:
            rival = self.overlapped.access_to(Allocation(race.address, race.size))
        else:
            thread = f"thread {race.other_thread}" if is_in_a_block else f"block {self._block(race.other_block)}"
            rival = f"{thread} at {self._place(race.other_pc)} {self._access(race.other_pc)}"
        why, fix = _RACES["race in a block" if kind == "global race" and is_in_a_block else kind]
        if race.other_pc >= 0 and self._is_a_bulk_store(race.other_pc) and kind == "global race" and is_in_a_block:
            why, fix = "with no wait or barrier in between", "put cp.async.bulk.wait_group there, and then a barrier"
        place = f"{unit} {(race.address - area.data) // element} of {area.name}"
        return f"{self._access(race.pc)} {place}, which {rival}, {why}", fix

    def _is_a_bulk_store(self, pc: int) -> bool:
        return self.program.instructions[pc].handler in ("bulk_store", "tensor_store")

    def _access(self, pc: int) -> str:
        """To global memory."""
        handler = self.program.instructions[pc].handler
        if handler.startswith("atomic_") or ".reduce." in self._text(pc):
            return "updates"
        return "writes" if handler.endswith("store") else "reads"

    def _doubtful_read(self, doubt: Finding) -> str:
        area, offset = self._in_shared(doubt)
        barrier = "barrier or __syncwarp" if doubt.thread // 32 == doubt.other_thread // 32 else "barrier"
        if any(_ASYNCHRONOUS.search(self._text(pc)) for pc in (doubt.pc, doubt.other_pc)):
            barrier = "wait or barrier"
        why = _DOUBTS[doubt.kind.decode()].format(other=self._other(doubt), barrier=barrier)
        return f"reads shared memory (byte {offset} of {area.name}) {why}"

    def _other(self, finding: Finding) -> str:
        return f"thread {finding.other_thread} at {self._place(finding.other_pc)}" if finding.other_pc >= 0 else ""

    def _text(self, pc: int) -> str:
        return " ".join(self.program.instructions[pc].statement.text.split())

    def _verb(self, pc: int) -> str:
        if ".bulk.tensor" in self._text(pc):
            return "copies by a tensor map that reaches"
        return _VERBS.get(re.sub(r"^@\S+ ", "", self._text(pc)).partition(".")[0], "reads")

    def _place(self, pc: int) -> str:
        return place_of(self.program, self.files, pc)

    def _block(self, index: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(index, self.grid, order="F")))

    def _message(self, finding: Finding, problem: str) -> str:
        block, lines = self._block(finding.block), _lines_of(self.program, self.files, finding.pc)
        rows = [f"{lines[0][0]}:{lines[0][1]}: {self.kernel} {problem}" if lines else f"{self.kernel} {problem}"]
        for depth, (file, number) in enumerate(lines):
            if depth:
                rows.append(f"  called from {file}:{number}")
            if source := linecache.getline(file, number).strip():
                rows.append(f"    {source}")
        return "\n".join([*rows, f"  in thread {finding.thread} of block {block}, at `{self._text(finding.pc)}`"])
