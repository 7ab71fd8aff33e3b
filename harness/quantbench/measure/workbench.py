"""Takes cases in order, holding one layer and one prepared kernel at a time."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch

from quantbench.cases.matrix import Case
from quantbench.errors import DeviceLost, InputError, KernelFault, Unsupported, first_line
from quantbench.formats.encoding import format_error
from quantbench.formats.linear import Linear
from quantbench.measure.accuracy import Trial
from quantbench.measure.bandwidth import Ceiling
from quantbench.measure.devices import Device, kernel_threads, torch_threads
from quantbench.measure.subject import Measurement, Subject, as_given_to, draw_trials, prepare_copies, weight_bytes
from quantbench.measure.timers import Copies, Timing, noise

_ROWS_CHECKED_TOGETHER = 128
_MOST_SETUP_THREADS = 16

Value = TypeVar("Value")


class Latest(Generic[Value]):
    """A cache of one, which lets go of the old value before it builds the new. It remembers a refusal too."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._key: Hashable = None
        self._outcome: list[Value] | tuple[type[Exception], str] = []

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


class Workbench:
    def __init__(self, timing: Timing, batches: Iterable[int], setup_cores: int) -> None:
        self.timing = timing
        self._setup_threads = min(setup_cores, _MOST_SETUP_THREADS)  # for our own work, never for a kernel
        self.ceilings: dict[Device, Ceiling] = {}
        self._batches = sorted(set(batches))
        self._loaded: Latest[tuple[Linear, Linear | None]] = Latest()
        self._given: Latest[tuple[Linear, float | None]] = Latest()
        self._trials: Latest[dict[int, list[Trial]]] = Latest()
        self._copies: Latest[Copies] = Latest()
        self._prepared_for: Hashable = None

    @contextmanager
    def subject(self, case: Case, device: Device) -> Iterator[Subject]:
        """The case's kernel, ready to be checked and timed on the threads that were asked for."""
        if (key := (case.target, case.problem, case.kernel)) != self._prepared_for:
            self._copies.clear()  # before the next layer is loaded, so that the two never share memory
            self._prepared_for = key
        layer, _ = self._layer(case)
        with torch_threads(self.timing.threads), torch.no_grad(), self._surviving_the_gpu(device):
            copies = self._copies.get(key, lambda: prepare_copies(case.kernel, layer, device, self.timing.hot))
            trials = self.trials(case)
            with kernel_threads(self.timing.threads):  # after preparing, which may have set them or loaded a library
                yield Subject(copies, trials, device, self.timing)

    @contextmanager
    def _surviving_the_gpu(self, device: Device) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            self._copies.clear()
            torch.cuda.empty_cache()
            raise KernelFault(f"out of GPU memory ({first_line(error)}): free the card, or try a larger --tp") from None
        except Exception:
            # A fault is reported by whichever call comes next, and by every call after it.
            try:
                if device.is_gpu:
                    torch.cuda.synchronize()
            except RuntimeError as fault:
                raise DeviceLost(
                    f"the kernel faulted on the GPU ({first_line(fault)}): run it under compute-sanitizer"
                ) from None
            raise

    def trials(self, case: Case) -> list[Trial]:
        # Decoding the layer costs as much as a hundred rows of the reference, so small batches share one pass.
        together = [batch for batch in self._batches if batch <= _ROWS_CHECKED_TOGETHER // 2]
        if case.batch not in together or sum(together) > _ROWS_CHECKED_TOGETHER:
            together = [case.batch]
        rows = {batch: replace(case, batch=batch).rows for batch in together}
        dtype, activations = case.kernel.dtype_on(case.target), case.kernel.activations
        layer, _ = self._layer(case)
        with torch_threads(self._setup_threads):
            key = (case.problem, dtype, activations, tuple(together))
            return self._trials.get(key, lambda: draw_trials(layer, dtype, activations, rows))[case.batch]

    def describe(self, case: Case, device: Device, measurement: Measurement, rel_error: float) -> dict[str, Any]:
        """The case's extra_info. Raises KernelFault if the samples are faster than memory."""
        problem, site, dtype = case.problem, case.problem.site, case.kernel.dtype_on(case.target)
        layer, error_of_format = self._layer(case)
        k, n = layer.in_features, layer.out_features
        moved_bytes = weight_bytes(layer) + case.rows * (k + n) * dtype.itemsize
        seconds = statistics.median(measurement.samples)
        with torch_threads(self.timing.threads), self._surviving_the_gpu(device):
            if device not in self.ceilings:
                self.ceilings[device] = Ceiling(device)
            if not self.timing.hot:
                self.ceilings[device].admit(weight_bytes(layer) / max(seconds, 1e-12) / 1e9)
        return {
            **self.timing.conditions(device),
            "target": case.target,
            "model": problem.model.name,
            "weights": "checkpoint" if problem.model.checkpoint else "synthetic",
            "tp": problem.world,
            "shape": site.name,
            "site": site.key,
            "model_sites": {each.key: len(each.layers) for each in problem.model.sites},
            "format": problem.format,
            "variant": problem.request,
            "scheme": site.scheme(problem.request).label,
            "bits_per_weight": layer.bits_per_weight,
            "kernel": case.kernel.name,
            "dtype": str(dtype).removeprefix("torch."),
            "activations": case.kernel.activations,
            "M": case.batch,
            "rows": case.rows,
            "K": k,
            "N": n,
            "calls_per_step": case.calls_per_step,
            "routing_estimated": site.shape.routing is not None,
            "rel_error": rel_error,
            "format_error": error_of_format,
            "gbps": moved_bytes / seconds / 1e9,
            "noise": noise(measurement.samples),
            **measurement.machine_state,
        }

    def _layer(self, case: Case) -> tuple[Linear, float | None]:
        """Rank 0's shard as the kernel gets it, and its format error where the float weight is known."""
        problem = case.problem
        dtype = case.kernel.dtype_on(case.target) if problem.format == "dense" else None

        def give() -> tuple[Linear, float | None]:
            layer, source = self._loaded.get(
                problem, lambda: problem.model.load(problem.site, problem.request, 0, problem.world)
            )
            layer = as_given_to(layer, dtype) if dtype else layer
            return layer, format_error(layer, source) if source else None

        with torch_threads(self._setup_threads):
            return self._given.get((problem, dtype), give)
