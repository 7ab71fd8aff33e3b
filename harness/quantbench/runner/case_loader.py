"""A case's operands, trials and prepared kernel. Only the last of each is kept, for the next case to share."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from quantbench.errors import DeviceLost, InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.registry import Call
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Trial
from quantbench.runner.cases.case import Case
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import RAGGED_SIZES, draw_trials
from quantbench.runner.devices import Device, kernel_threads, torch_threads
from quantbench.runner.timing.timers import Copies, Timing, prepare_copies

_ROWS_CHECKED_TOGETHER = 128
_ROUND_ROWS = 8
_MOST_SETUP_THREADS = 16

Value = TypeVar("Value")


class SingleEntryCache(Generic[Value]):
    """It lets go of the old value before it builds the new. It remembers a refusal too."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._key: Hashable = None
        self._outcome: list[Value] | tuple[type[Exception], str] = []

    def keep_only(self, key: Hashable) -> None:
        if key != self._key:
            self.clear()

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        if key != self._key:
            self.clear()
            try:
                self._outcome = [build()]
            except (Unsupported, InputError) as error:
                self._outcome = type(error), str(error)
            self._key = key
        if isinstance(self._outcome, tuple):
            raise self._outcome[0](self._outcome[1])
        return self._outcome[0]


class CaseLoader:
    def __init__(
        self, timing: Timing, batches: Iterable[int], setup_cores: int, ragged: Sequence[int] = RAGGED_SIZES
    ) -> None:
        self.timing = timing
        self._ragged = ragged
        self._passed_ragged: Hashable = None
        self._setup_threads = min(setup_cores, _MOST_SETUP_THREADS)  # for our own work, never for a kernel
        self._batches = sorted(set(batches))
        self._loaded: SingleEntryCache[Operands] = SingleEntryCache()
        self._cast: SingleEntryCache[Operands] = SingleEntryCache()
        self._trials: SingleEntryCache[dict[int, list[Trial]]] = SingleEntryCache()
        self._copies: SingleEntryCache[Copies] = SingleEntryCache()

    def release(self) -> None:
        """Let go of the prepared kernel."""
        self._copies.clear()

    def operands(self, case: Case) -> Operands:
        """Rank 0's, as the kernel gets them."""
        problem, dtype = case.problem, case.kernel.dtype_on(case.target)
        self._copies.keep_only(_preparation(case))  # before the next operands are loaded, so that memory holds one

        def cast() -> Operands:
            return self._loaded.get(problem, lambda: problem.operation.load(problem)).cast(dtype)

        with torch_threads(self._setup_threads):
            return self._cast.get((problem, dtype), cast)

    def trials(self, case: Case) -> list[Trial]:
        return self._trials_by_rows(case)[case.rows]

    def check_ragged(self, case: Case, prepared: CheckedKernel) -> None:
        """Once for all M of a kernel, if it passes."""
        if self._passed_ragged != _preparation(case):
            prepared.check_ragged([self._trials_by_rows(case)[rows][0] for rows in self._ragged_sizes(case)])
            self._passed_ragged = _preparation(case)
        # Prefill often takes a path of its own, whose edge a round M never meets.
        if (plain := self.trials(case)[0]).expected_rows is not None and case.rows % _ROUND_ROWS == 0:
            prepared.check_ragged([plain.repeated(case.rows - 3)])

    def few_rows(self, case: Case) -> Trial | None:
        """A plain trial of several rows, if one was drawn."""
        drawn = self._trials_by_rows(case)
        sizes = [rows for rows in drawn if min(RAGGED_SIZES) < rows <= max(RAGGED_SIZES)]
        return drawn[min(sizes)][0] if sizes else None

    def selected_rows(self, case: Case) -> list[int]:
        """Each has a case of its own."""
        return [case.operation.rows(case.problem, batch) for batch in (*self._batches, case.batch)]

    def _ragged_sizes(self, case: Case) -> list[int]:
        return [rows for rows in self._ragged if rows not in self.selected_rows(case)]

    def _trials_by_rows(self, case: Case) -> dict[int, list[Trial]]:
        # Decoding the operands costs as much as a hundred rows of the reference, so small batches share one pass.
        together = [batch for batch in self._batches if batch <= _ROWS_CHECKED_TOGETHER // 2]
        if case.batch not in together or sum(together) > _ROWS_CHECKED_TOGETHER or case.problem.batch:
            together = [case.batch]
        sizes = tuple(dict.fromkeys(case.operation.rows(case.problem, batch) for batch in together))
        operands, arithmetic = self.operands(case), case.kernel.arithmetic_on(case.target)
        with torch_threads(self._setup_threads):
            key = case.problem, arithmetic, sizes
            return self._trials.get(key, lambda: draw_trials(operands, arithmetic, sizes, self._ragged_sizes(case)))

    @contextmanager
    def prepared(self, case: Case, prepare: Callable[[object, str], Call], device: Device) -> Iterator[CheckedKernel]:
        """The case's kernel, ready to be checked and timed on the threads that were asked for."""
        operands, trials = self.operands(case), self.trials(case)
        with torch_threads(self.timing.threads), torch.no_grad(), self.explaining_gpu_faults(device):
            copies = self._copies.get(
                _preparation(case), lambda: prepare_copies(prepare, operands, device, self.timing.hot)
            )
            with kernel_threads(self.timing.threads):  # after preparing, which may have set them or loaded a library
                yield CheckedKernel(copies, operands, trials, device, self.timing)

    @contextmanager
    def explaining_gpu_faults(self, device: Device) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Only torch's caching allocator raises the first.
            if isinstance(error, torch.OutOfMemoryError) or str(error).startswith("CUDA error: out of memory"):
                self._copies.clear()
                torch.cuda.empty_cache()
                cause = first_line(error)
                raise KernelFault(f"out of GPU memory ({cause}): free the card, or try a larger --tp") from None
            # A fault is reported by whichever call comes next, and by every call after it.
            try:
                if device.has_streams:
                    torch.cuda.synchronize()
            except RuntimeError as fault:
                raise DeviceLost(
                    f"the kernel faulted on the GPU ({first_line(fault)}): run it under compute-sanitizer"
                ) from None
            raise


def _preparation(case: Case) -> Hashable:
    """What all M of a kernel share."""
    return case.target, case.problem, case.kernel
