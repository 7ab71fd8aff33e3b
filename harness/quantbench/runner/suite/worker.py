"""In the worker's process: it takes one case at a time through the steps of requests.py."""

import ctypes
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import torch

from quantbench.errors import CoresBusy, Unsupported
from quantbench.kernels.registry import Call, Declaration
from quantbench.operations.probe import Subject, copy_of
from quantbench.runner.case_loader import CaseLoader
from quantbench.runner.checks.evidence import feed_from, saving_evidence
from quantbench.runner.checks.feeding import Context, Feeder, as_kernel_faults
from quantbench.runner.devices import Device, torch_threads
from quantbench.runner.recording import CaseMetrics
from quantbench.runner.suite.requests import SetUpCase
from quantbench.runner.timing.bandwidth import BandwidthCeiling
from quantbench.runner.timing.bare_read import bare_read_seconds
from quantbench.runner.timing.compute import ComputeCeilings
from quantbench.runner.timing.sampling import Measurement, take_samples
from quantbench.runner.worker.child import Worker, serve
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from quantbench.runner.worker.messages import Reply, Request

_IDLE_PAUSES = (0.02, 0.3, 0.05)  # the idle threads of a library spin for a moment


class SuiteWorker(Worker):
    _loader: CaseLoader  # from the first case on
    _last_blocks_only: Context | None = None

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._opened = ExitStack()
        self._evidence: str | None = None
        self._ceilings: dict[Device, tuple[BandwidthCeiling, ComputeCeilings]] = {}

    def handle(self, request: Request[Self, Reply]) -> Reply:
        with saving_evidence(self._evidence), ExitStack() as on_failure:
            on_failure.push(lambda *error: self._opened.__exit__(*error))
            reply = request.run(self)
            on_failure.pop_all()
        return reply

    def list_kernels(self) -> list[Declaration]:
        return self._library.declarations()

    def load_kernel(self, key: str, is_built_in: bool) -> None:
        self._library.named(key, is_built_in)

    def set_up(self, request: SetUpCase) -> None:
        if not hasattr(self, "_loader"):
            self._loader = CaseLoader(request.timing, request.batches, request.cores)
        self._kernel = self._library.named(request.case.kernel, request.case.is_built_in)
        self._case, self._device = request.case.resolve(self._kernel), request.device
        self._library.load_backend(self._kernel)
        self._loader.operands(self._case).require_room(self._device.torch_device)
        self._loader.trials(self._case)

    def prepare(self, evidence: str | None) -> None:
        self._evidence = evidence
        self._opened.enter_context(self._library.running(self._kernel))
        prepared = self._loader.prepared(self._case, self._preparing, self._device)
        self._checked = self._opened.enter_context(prepared)

    def check_before_timing(self) -> None:
        self._checked.check_before_timing()

    def take_samples(self) -> Measurement:
        try:
            return take_samples(self._checked.sample, self._checked.timer, self._device, self._loader.timing)
        except CoresBusy:
            self.check_after_timing()  # a wrong kernel must still fail
            raise

    def check_after_timing(self) -> None:
        self._checked.check_after_timing()
        self._loader.check_ragged(self._case, self._checked)

    def run_probe(self, name: str) -> list[str]:
        case, device = self._case, self._device
        probe = next(probe for probe in case.operation.probes(case.problem) if probe.name == name)
        subject = Subject(
            self._loader.operands(case),
            case.kernel.arithmetic_on(case.target),
            self._loader.selected_rows(case),
            case.kernel.refuses,
            "simulated" if device.is_simulated else "gpu" if device.is_gpu else "cpu",
            self._loader.few_rows(case),
        )
        feeder = self._feeder()
        return [gap for feed in probe.feeds(subject) for gap in feeder.check(feed, probe.kind)]

    def replay(self, path: str) -> None:
        feeder, dtype = self._feeder(), self._case.kernel.dtype_on(self._case.target)
        if gaps := feeder.check(feed_from(Path(path), dtype), "check"):
            raise Unsupported(f"it {gaps[0]}")

    def timed_call(self) -> Callable[[], object]:
        """No request asks for it, since it cannot be sent."""
        return self._checked.timed_call

    def close_case(self) -> None:
        self._opened.close()
        if checked := vars(self).pop("_checked", None):  # it would keep the copies alive beside the next kernel's
            self._rel_error, self._copy_count = checked.rel_error, len(checked.copies.calls)
            self._was_flushed = checked.copies.evict is not None
        del checked
        if not self._kernel.is_built_in:
            _walk_the_heap()

    def metrics(self, seconds: float) -> CaseMetrics:
        """Of the case that was closed last. Raises KernelFault if that time is faster than memory."""
        case, device, timing, seconds = self._case, self._device, self._loader.timing, max(seconds, 1e-12)
        operands, arithmetic = self._loader.operands(case), case.kernel.arithmetic_on(case.target)
        moved_bytes, flop = operands.bytes_and_flop(case.rows, arithmetic.dtype)
        with torch_threads(timing.threads), self._loader.explaining_gpu_faults(device):
            if device not in self._ceilings:
                self._ceilings[device] = BandwidthCeiling(device), ComputeCeilings(device)
            bandwidth, compute = self._ceilings[device]
            if not timing.hot:
                bandwidth.admit(operands.bytes_read(case.rows) / seconds / 1e9)
            is_cold_graph = device.is_gpu and not timing.hot and not timing.eager
            bare_read = bare_read_seconds(device, moved_bytes) if is_cold_graph else None
            compute_type, ceiling_tflops = compute.best_for(arithmetic, flop / seconds / 1e12)
        return CaseMetrics(
            self._rel_error,
            operands.format_error,
            operands.bits_per_weight,
            moved_bytes,
            flop,
            self._copy_count,
            bandwidth.gbps,
            bandwidth.probe,
            bare_read,
            compute_type,
            ceiling_tflops,
            self._was_flushed,
        )

    def release_kernel(self) -> bool:
        if hasattr(self, "_loader"):
            self._loader.release()
        _walk_the_heap()
        return all(map(_is_busy_while_asleep, _IDLE_PAUSES))

    def _feeder(self) -> Feeder:
        """Feeds are drawn under our own global settings, and the kernel's hold only while it runs."""
        self._opened.close()
        threads = self._loader.timing.threads

        def prepare(operands: object) -> Call:
            with torch_threads(threads):  # which undoes any change that it makes to them
                return self._preparing(operands, self._case.target)

        @contextmanager
        def running() -> Iterator[None]:
            with self._library.running(self._kernel), torch.no_grad(), torch_threads(threads), self._explaining():
                yield

        return Feeder(
            prepare,
            self._checked.copies.calls[0],
            copy_of(self._loader.operands(self._case)),
            self._device,
            self._loader.timing,
            running,
            self._last_blocks_only,
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        with as_kernel_faults(), self._loader.explaining_gpu_faults(self._device):
            yield

    def _preparing(self, operands: object, target: str) -> Call:
        return self._kernel.prepare(operands, target)


def _is_busy_while_asleep(seconds: float) -> bool:
    start = time.process_time()
    time.sleep(seconds)
    return time.process_time() - start > seconds / 10


def _walk_the_heap() -> None:
    """glibc then aborts over much of what a stray write has damaged: now, and not in a later kernel's case."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    serve(lambda files: SuiteWorker(KernelLibrary(files)), KernelFiles)
