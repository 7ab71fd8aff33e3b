"""The process of one side. It opens a case, takes turns when it is told to, and closes it."""

import gc
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property

from quantbench.cases.matrix import Case, Problem
from quantbench.cases.model import open_model
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.measure.devices import Machine, cpu_device, gpu_device, usable_cores
from quantbench.measure.subject import Measurement, is_over_threads, too_many_threads
from quantbench.measure.timers import Timing
from quantbench.measure.workbench import Workbench
from quantbench.paired.code import Code
from quantbench.paired.sides import Side
from quantbench.processes import Message, serve

_TURN_SECONDS = 0.003  # short enough that the other side meets the same machine


class Player:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._open_model = cache(open_model)
        self._workbench: Workbench | None = None
        self._opened = ExitStack()

    @cached_property
    def _code(self) -> Code:
        try:
            return Code(self._side)
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"the kernels of {self._side.label} do not load ({cause}): fix them") from None

    def handle(self, request: Message) -> Message:
        step = request.pop("do")
        try:
            with ExitStack() as on_failure:
                on_failure.push(lambda *error: self._opened.__exit__(*error))
                reply = getattr(self, step)(**request)
                on_failure.pop_all()
            return reply
        except InputError as error:
            if step in ("open", "turn"):  # as in the suite, it costs one case
                raise KernelFault(str(error)) from None
            raise
        except (Unsupported, KernelFault):
            raise
        except Exception as error:
            traceback.print_exception(error, limit=-2)
            raise KernelFault(f"{type(error).__name__}: {first_line(error)}") from None

    def kernels(self) -> Message:
        return {"kernels": {name: [k.formats, k.targets, k.is_slow] for name, k in self._code.kernels.items()}}

    def open(self, case: Message, timing: Message, batches: list[int]) -> Message:
        # Both sides set up at the same time, so each takes half of the cores.
        self._workbench = self._workbench or Workbench(Timing(**timing), batches, max(1, usable_cores() // 2))
        model = self._open_model(case["model"])
        problem = Problem(model, case["world"], model.sites[case["site"]], case["request"])
        self._case = Case(case["target"], problem, self._code.kernels[case["kernel"]], case["batch"])
        device = Machine(cpu_device(timing["threads"]), gpu_device()).device_for(case["target"])
        assert device
        self._device = device
        self._subject = self._opened.enter_context(self._workbench.subject(self._case, device))
        self._opened.enter_context(self._code.active())
        self._subject.check_before_timing()
        self._samples: list[float] = []
        self._usage: list[tuple[float, float]] = []  # of each turn: CPU seconds, and seconds
        gc.disable()
        self._opened.callback(gc.enable)
        return {}

    def turn(self, core: int | None) -> Message:
        with _on_core(core):
            busy, start = time.process_time(), time.perf_counter()
            samples = [self._subject.sample()]
            while time.perf_counter() - start < _TURN_SECONDS:
                samples.append(self._subject.sample())
            self._usage.append((time.process_time() - busy, time.perf_counter() - start))
        self._samples += samples
        return {"seconds": statistics.median(samples)}

    def close(self, describe: bool) -> Message:
        assert self._workbench
        self._subject.check_after_timing()
        self._opened.close()
        self._code.require_own_modules()
        # The later turns only, since the idle threads of the set-up spin for a moment.
        busy, wall = map(sum, zip((0, 0), *self._usage[len(self._usage) // 2 :], strict=True))
        if not self._device.is_gpu and is_over_threads(busy, wall, self._workbench.timing.threads):
            raise too_many_threads(busy, wall, self._workbench.timing.threads)
        if not (describe and self._samples):
            return {}
        measurement = Measurement(self._samples, {"seconds": statistics.median(self._samples)})
        info = self._workbench.describe(self._case, self._device, measurement, self._subject.rel_error)
        return {"info": info | self._workbench.ceilings[self._device].share_of(info["gbps"])}


@contextmanager
def _on_core(core: int | None) -> Iterator[None]:
    """Two cores of a shared machine differ more than two versions of a kernel do."""
    if core is None:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into the working tree
    serve(Player(Side(**json.loads(sys.argv[1]))).handle)
