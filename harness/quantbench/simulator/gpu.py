"""The simulated GPU: it takes every launch, notes it or runs it, and keeps the first fault."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantbench.errors import KernelFault, NotSimulated, Unsupported
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.simulator.compiler_figures import GridLaunch
from quantbench.simulator.coverage import SourceLines
from quantbench.simulator.ptx import Allocation, TouchedMemory, UndefinedResult, Unfinished, describe, execute
from quantbench.simulator.ptx.areas import Find, extent_of
from quantbench.simulator.ptx.faults import WAIT_FIRST

Work = Callable[[], object]


@dataclass(frozen=True)
class PtxLaunch:
    ptx: str
    entry: str
    grid: Sequence[int]
    block: Sequence[int]
    arguments: Sequence[Argument | bytes]
    shared_bytes: int = 0
    cluster: Sequence[int] = (1, 1, 1)
    names: Sequence[str] = ()  # of the arguments
    views: Sequence[Allocation] = ()  # that bound a raw pointer into them, before its allocation does
    overlaps: bool = False  # the launch before it
    is_cooperative: bool = False


class SimulatedGpu:
    """On its own, it runs each launch at once on CPU tensors. A subclass makes host code believe in it."""

    place = "cpu"  # of its tensors, as torch names it
    is_given_activations = True  # as the first input of a call. In a model, the kernel before it writes those

    def __init__(self, target: str) -> None:
        self.target = target
        self.is_executing = True  # or launches are only compiled
        self.begin_case()

    def begin_case(self) -> None:
        self.launch_count, self.lines = 0, SourceLines()
        self.seen: list[GridLaunch] = []  # the launches of C++
        self.first_doubt: UndefinedResult | None = None
        self._fault: BaseException | None = None
        # A kernel may spoil scratch that nothing reads, so spoiled bytes are judged by the call's output.
        self._spoiled: list[tuple[Allocation, bytes, UndefinedResult]] = []
        self._inputs: list[Allocation] = []
        self._unfinished = Unfinished()
        self._activations: list[Allocation] = []  # until the call's first launch is enqueued
        self._has_other_work = False  # in this call

    @property
    def is_capturing(self) -> bool:
        """The current stream."""
        return False

    def host_code(self) -> AbstractContextManager[object]:
        """Around a kernel's own Python."""
        return nullcontext()

    def allocation_at(self, address: int) -> Allocation | None:
        return None

    def enqueue(self, work: Work) -> None:
        """On the current stream."""
        work()

    def begin_other_work(self) -> None:
        """As host code enqueues anything but a launch of PTX."""
        self._has_other_work = True

    def end_other_work(self, written: Iterable[Tensor] = ()) -> None:
        """As that runs. It waits for all before it. A torch operator is a kernel, and the next may overlap it."""
        memory = [extent_of(tensor) for tensor in written]
        self._unfinished.touched = [TouchedMemory.of_writing(memory, "the torch operator before it")] if memory else []

    def launch(self, launch: PtxLaunch, enqueue: Callable[[Work], None] | None = None) -> None:
        for name, argument in zip(_names_of(launch), launch.arguments, strict=False):
            if self.place != "cpu" and isinstance(argument, Tensor) and argument.is_cpu and not argument.is_pinned():
                kernel = describe(launch.ptx, launch.entry).name
                raise KernelFault(f"{name} of {kernel} is on the CPU: move it to the GPU")
        if self.is_executing:
            find = partial(self._view_or_allocation, [*launch.views, *self._inputs])
            activations, self._activations = self._activations, []
            (enqueue or self.enqueue)(partial(self._execute, launch, find, activations, self._has_other_work))

    def call(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """One call of a prepared kernel."""
        self._spoiled = []
        self._inputs = [Allocation(tensor.data_ptr(), tensor.nbytes) for tensor in inputs if tensor.is_contiguous()]
        self._activations = [extent_of(tensor) for tensor in inputs[: self.is_given_activations]]
        self._has_other_work = False
        if not self.is_capturing:  # only in a graph is one call sure to follow another
            self.end_other_work()
        try:
            with self.host_code():
                output = function(*inputs)
        finally:
            self._inputs, self._activations = [], []
        self.require_no_fault()
        for spoiled, contents, error in self._spoiled:
            if _is_within(spoiled, output) and ctypes.string_at(*spoiled) == contents:
                self.first_doubt = None
                raise error
        return output

    def keep_fault(self, fault: BaseException) -> None:
        """Host code may ignore an error, or catch it."""
        self._fault = self._fault or fault

    def require_no_fault(self) -> None:
        """As on a GPU, nothing runs after one."""
        if self._fault:
            raise self._fault

    def raise_fault(self) -> None:
        """And forget it."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault from None

    @contextmanager
    def keeping_faults(self) -> Iterator[None]:
        """Around our own work for a launch, where a refusal means that we cannot run it."""
        try:
            yield
        except KernelFault as fault:
            self.keep_fault(fault)
            raise
        except Unsupported as refusal:
            self.keep_fault(gap := NotSimulated(str(refusal)))
            raise gap from None

    def _execute(self, launch: PtxLaunch, find: Find, activations: list[Allocation], is_shielded: bool) -> None:
        """`is_shielded` says that other work lies between it and whatever wrote the activations."""
        self.launch_count += 1
        if activations and launch.overlaps and not is_shielded:
            self._unfinished.touched.append(TouchedMemory.of_writing(activations, "the kernel before it in a model"))
        run = partial(
            execute, launch.ptx, launch.entry, launch.grid, launch.block, launch.arguments, launch.shared_bytes
        )
        follows = find if self.place != "cpu" or launch.views else None
        with self.keeping_faults(), torch._C.DisableTorchFunction():  # our own tensors need not pass for a GPU's
            try:
                self.lines.add(
                    run(launch.cluster, launch.names, follows, self._unfinished, launch.overlaps, launch.is_cooperative)
                )
            except UndefinedResult as error:
                self.first_doubt = self.first_doubt or error
                self._spoiled += [(spoiled, ctypes.string_at(*spoiled), error) for spoiled in error.spoiled]
                return
            # Safe only while that work stays where it is, and no author means that.
            if activations and launch.overlaps and (read := self._unfinished.read_with_no_wait(*activations)):
                raise KernelFault(f"{read} x in an overlapped launch that never waits for the one before: {WAIT_FIRST}")

    def _view_or_allocation(self, views: Sequence[Allocation], address: int) -> Allocation | None:
        """Of views that overlap, the one that starts last."""
        holding = (view for view in views if 0 <= address - view.start < view.size)
        return max(holding, default=None) or self.allocation_at(address)


def _names_of(launch: PtxLaunch) -> Sequence[str]:
    return launch.names or [f"argument {place + 1}" for place in range(len(launch.arguments))]


def _is_within(spoiled: Allocation, output: object) -> bool:
    if not (isinstance(output, Tensor) and output.is_contiguous()):
        return False
    return 0 <= spoiled.start - output.data_ptr() <= output.nbytes - spoiled.size
