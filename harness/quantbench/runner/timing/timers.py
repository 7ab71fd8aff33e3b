"""One interface over the CPU clock and CUDA events, and the copies of a layer that keep its weights cold."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from quantbench.errors import CoresBusy, DeviceLost, KernelFault, first_line
from quantbench.kernels.registry import Call
from quantbench.operations.operation import Operands
from quantbench.operations.trial import Inputs
from quantbench.results.conditions import Conditions
from quantbench.runner.devices import Device
from quantbench.runner.timing.stopwatch import time_lap

CACHE_PASSES = 4  # caches do not evict strictly in order, so one pass leaves some of the weights behind
MOST_COPIES = 32
MOST_GPU_COPIES = 128  # a graph of one call would carry the whole cost of its events
_HOT_CALLS = 16  # between two CUDA events, whose resolution is about half a microsecond
_MOST_OUTPUT_BYTES = 2**30  # that a graph keeps. Writing so much empties any cache, so fewer copies are as cold
_HOLD_CYCLES = 2_000_000  # about a millisecond
_REHEARSALS = 2  # after one, a small layer still read 5 to 10% slower
_LEAST_TRIES, _PATIENCE_SECONDS = 3, 2.0  # for one undisturbed sample

Stamp = Callable[[Inputs, int], None]  # changes the inputs a little, given the number of the sample


@dataclass(frozen=True)
class Timing:
    """How to time."""

    hot: bool = False
    eager: bool = False
    threads: int = 1
    noise_target: float = 0.01
    max_seconds: float = 0.2
    min_samples: int = 5

    def conditions(self, device: Device) -> Conditions:
        cache = "hot" if self.hot else "cold"
        if device.is_gpu:
            return Conditions(device.key, "cuda-eager" if self.eager else "cuda-graph", cache)
        return Conditions(device.key, "cpu", cache, self.threads)


class Copies:
    """Prepared copies of one layer, taken in turn so that each has left the cache before it is used again."""

    def __init__(
        self, prepare: Callable[[int], Call], weight_bytes: int, device: Device, hot: bool, share_nothing: bool = False
    ) -> None:
        needed = math.ceil(CACHE_PASSES * device.cache_bytes / weight_bytes)
        is_small = needed > (MOST_GPU_COPIES if device.is_gpu else MOST_COPIES)
        self.calls = [prepare(number) for number in range(1 if hot or is_small else needed)]
        self.spare = prepare(1) if len(self.calls) == 1 else None  # checked and never timed, so that sharing shows
        self.evict = _evictor(device) if is_small and not hot else None
        self.hot = hot
        self._rehearsed = self.spare if share_nothing and not device.is_gpu else None
        self._turn = 0

    @property
    def number(self) -> int:
        return self._turn % len(self.calls)

    @property
    def current(self) -> Call:
        return self.calls[self.number]

    def variation(self, count: int) -> int:
        """Which of so many inputs is next. Each copy takes them all in order, and no two calls in a row share one."""
        passes, number = divmod(self._turn, len(self.calls))
        return (passes + number if len(self.calls) % count == 0 else passes - number) % count

    @property
    def all_used(self) -> bool:
        return self._turn >= len(self.calls) - 1

    def advance(self) -> None:
        self._turn += 1

    def flush(self, inputs: Inputs) -> None:
        """Only the weights are to be cold. Cold code would be most of a CPU's time, and doubles on a busy machine."""
        if self.evict:
            self.evict()
            if self._rehearsed:
                for _ in range(_REHEARSALS):
                    time_lap(self._rehearsed, *inputs)  # the stopwatch has code too


def prepare_copies(prepare: Callable[[object, str], Call], operands: Operands, device: Device, hot: bool) -> Copies:
    def prepare_one(number: int) -> Call:
        # A copy each, so that no two share memory and none can alter the reference's.
        call = prepare(operands.copy(device.torch_device, number), str(device.target))
        if not callable(call):
            raise KernelFault(f"the kernel returned {type(call).__name__}: return the function of x to be timed")
        return call

    return Copies(prepare_one, operands.bytes_between_reads, device, hot, share_nothing=True)


@lru_cache(maxsize=2)
def _evictor(device: Device) -> Callable[[], object]:
    # It reads and does not write: dirty lines would be written back while the kernel is timed.
    return torch.ones(CACHE_PASSES * device.cache_bytes // 4, dtype=torch.float32, device=device.torch_device).sum


class Timer(ABC):
    """Runs a layer's copies on one set of input buffers. Cold samples take its variations in turn with it."""

    def __init__(self, copies: Copies, inputs: Inputs, stamp: Stamp, variations: Sequence[Inputs] = ()) -> None:
        self.copies = copies
        self.inputs = inputs
        self._variations = [inputs] if copies.hot else [inputs, *variations]
        self._stamp = stamp
        self._samples_taken = 0
        self.was_disturbed = False  # the last sample, which is then an upper bound

    @abstractmethod
    def outputs(self, values: Inputs) -> Sequence[object]:
        """Put `values` in the buffers, and run what `sample` times. The results are as they stood when it ended."""

    @abstractmethod
    def _time(self) -> tuple[float, object]: ...

    def copy_of_output(self, index: int) -> int:
        """The number of the copy that gave that one of `outputs`."""
        return self.copies.number

    @property
    def sampled_copy(self) -> int:
        return self.copy_of_output(self._samples_taken)

    @property
    def sampled_variation(self) -> int:
        """0 for the buffers themselves."""
        return self.copies.variation(len(self._variations))

    def sample(self) -> tuple[float, object]:
        """Seconds for one call, and the result of one of the calls that were timed."""
        self.copies.advance()
        self.copies.flush(self.inputs)
        self._samples_taken += 1
        self._stamp(self.inputs, self._samples_taken)
        return self._time()

    def _fill(self, values: Inputs) -> None:
        for buffer, value in zip(self.inputs, values, strict=True):
            buffer.copy_(value)


def snapshot(output: object) -> object:
    """A copy taken at once, which lacks whatever another thread or stream writes later."""
    return output.clone() if isinstance(output, Tensor) else output


class CpuTimer(Timer):
    def __init__(
        self, copies: Copies, inputs: Inputs, stamp: Stamp, variations: Sequence[Inputs], threads: int
    ) -> None:
        super().__init__(copies, inputs, stamp, variations)
        self._threads = threads

    def outputs(self, values: Inputs) -> Sequence[object]:
        self._fill(values)
        return [snapshot(self.copies.current(*self.inputs))]

    def _time(self) -> tuple[float, object]:
        lap = time_lap(self.copies.current, *self._variations[self.sampled_variation], threads=self._threads)
        self.was_disturbed = lap.is_disturbed
        return lap.seconds, lap.result


class CudaTimer(Timer):
    """Every copy on every variation between two events: replayed as one graph, or launched from Python if eager."""

    def __init__(self, copies: Copies, inputs: Inputs, stamp: Stamp, variations: Sequence[Inputs], eager: bool) -> None:
        super().__init__(copies, inputs, stamp, () if copies.evict else variations)  # it evicts once for each graph
        self._calls = copies.calls * (_HOT_CALLS if copies.hot else 1)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: Sequence[object] = ()
        self._warm_up()
        torch.cuda.synchronize()
        if not eager:
            self._capture()

    def outputs(self, values: Inputs) -> Sequence[object]:
        values = tuple(value.to(self.inputs[0].device) for value in values)
        # The input arrives late, so a kernel on a stream that does not wait for this one reads the old values.
        torch.cuda._sleep(_HOLD_CYCLES)
        self._fill(values)
        return [snapshot(result) for result in self._launch()[: len(self._calls)]]

    def _time(self) -> tuple[float, object]:
        if self._graph:
            # Keeps the device busy while the host queues the graph, so that no launch gap falls between the events.
            torch.cuda._sleep(_HOLD_CYCLES)
        else:
            torch.cuda.synchronize()
        self._start.record()
        results = self._launch()
        self._end.record()
        self._end.synchronize()
        checked = self.sampled_variation * len(self._calls) + self._samples_taken % len(self._calls)
        return self._start.elapsed_time(self._end) * 1e-3 / len(results), results[checked]

    def copy_of_output(self, index: int) -> int:
        return index % len(self._calls) % len(self.copies.calls)

    def _warm_up(self) -> None:
        """Compiling, tuning and lazy allocation cannot be captured, and must not be timed."""
        output_bytes = 0
        for count, call in enumerate(self._calls, 1):
            output_bytes += sum(getattr(call(*inputs), "nbytes", 0) for inputs in self._variations)
            if count > 1 and output_bytes >= _MOST_OUTPUT_BYTES:
                self._calls = self._calls[:count]
                return

    def _launch(self) -> Sequence[object]:
        if self._graph is None:
            return [call(*inputs) for inputs in self._variations for call in self._calls]
        self._graph.replay()
        return self._results

    def _capture(self) -> None:
        try:
            self._graph, self._results = _captured(self._launch)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            message = (
                f"the kernel cannot be captured in a CUDA graph ({first_line(error)}): "
                "keep it on the current stream and free of host syncs, or time it with --eager"
            )
            try:
                _captured(lambda: [self.inputs[0].clone()])
            except RuntimeError:  # some versions of torch never leave a capture that failed
                raise DeviceLost(message) from None
            raise KernelFault(message) from None


def _captured(launch: Callable[[], Sequence[object]]) -> tuple[torch.cuda.CUDAGraph, Sequence[object]]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            return graph, launch()
    finally:
        torch.cuda.set_stream(stream)  # after a failure, torch stays on its capture stream


def make_timer(
    device: Device,
    copies: Copies,
    inputs: Inputs,
    timing: Timing,
    stamp: Stamp = lambda *_: None,
    variations: Sequence[Inputs] = (),
) -> Timer:
    """`inputs` and their variations are on the device, and become the timer's buffers."""
    if device.has_streams:
        return CudaTimer(copies, inputs, stamp, variations, timing.eager)
    return CpuTimer(copies, inputs, stamp, variations, timing.threads)


def probe_timer(prepare: Callable[[], Callable[[], object]], size: int, device: Device, hot: bool) -> Timer:
    """For our own work, which takes no input. `prepare` makes one copy of it, which reads `size` bytes."""

    def call(work: Callable[[], object], x: Tensor) -> Tensor:
        work()  # a graph would keep its result
        return x

    copies = Copies(lambda _: partial(call, prepare()), size, device, hot)
    unused = torch.zeros(1, device=device.torch_device)
    return make_timer(device, copies, (unused,), Timing(threads=torch.get_num_threads()))


def undisturbed(sample: Callable[[], float], timer: Timer) -> float:
    """Calls `sample`, which uses `timer`, until all of a kernel's threads have kept their cores throughout."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for tries in itertools.count(1):
        seconds = sample()
        if not timer.was_disturbed:
            break
        if tries >= _LEAST_TRIES and time.monotonic() > deadline:
            raise CoresBusy(
                "not timed, since other processes kept taking the cores of its threads: "
                "use --threads=1, which is timed truly on a busy machine"
            )
    return seconds
