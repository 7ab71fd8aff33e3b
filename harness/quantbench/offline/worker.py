"""The process that compiles or interprets.

Triton does one or the other in a process, never both. A crash in either then costs one case, not the run.
"""

import re
import sys
import traceback
from dataclasses import astuple
from functools import cache
from pathlib import Path

import torch
import triton

from quantbench.cases.model import open_model
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.formats.encoding import draw_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.kernels.registry import Call, Kernel, load_kernels
from quantbench.measure.devices import cpu_device
from quantbench.measure.subject import Subject, as_given_to, draw_trials
from quantbench.measure.timers import Copies, Timing
from quantbench.measure.workbench import Latest
from quantbench.offline.compiling import AbsentDevice, Recorder
from quantbench.offline.cpu_as_gpu import CpuAsGpu, answer_device_queries
from quantbench.processes import Message, serve


class Compiler:
    def __init__(self) -> None:
        self._recorder = Recorder()
        self._open = cache(open_model)
        self._layer: Latest[Linear] = Latest()
        self._prepared: Latest[Call] = Latest()

    @property
    def has_launched(self) -> bool:
        return bool(self._recorder.launches)

    def run(self, kernel: Kernel, target: str, request: Message) -> Message:
        self._recorder.launches.clear()
        model, dtype = self._open(request["model"]), kernel.dtype_on(target)
        problem = request["model"], request["site"], request["format"], request["world"]
        layer = self._layer.get(problem, lambda: model.load(model.sites[problem[1]], problem[2], 0, problem[3])[0])
        with CpuAsGpu():
            call = self._prepared.get(
                (problem, kernel, target), lambda: kernel.prepare(as_given_to(layer, dtype).copy(), target)
            )
            self._recorder.launches.clear()  # those that prepare the weights are not the kernel's cost
            call(torch.ones(request["rows"], layer.in_features, dtype=dtype))
        return {"launches": list(map(astuple, dict.fromkeys(self._recorder.launches)))}


class Checker:
    def __init__(self) -> None:
        from quantbench.offline.interpreting import Interpreter

        self._interpreter = Interpreter()

    @property
    def has_launched(self) -> bool:
        return self._interpreter.launches > 0

    def run(self, kernel: Kernel, target: str, request: Message) -> Message:
        m, k, dtype = request["m"], request["k"], kernel.dtype_on(target)
        self._interpreter.launches = 0
        self._interpreter.random.seed(m)
        try:
            scheme = choose_scheme(request["format"], k)
        except InputError as error:
            raise Unsupported(str(error)) from None
        layer = as_given_to(
            Linear(tuple(draw_part(n, k, scheme, i) for i, n in enumerate(request["part_rows"]))), dtype
        )

        def call(x: torch.Tensor) -> torch.Tensor:
            with CpuAsGpu():
                return prepared(x)

        with CpuAsGpu():
            prepared = kernel.prepare(layer.copy(), target)
        copies, trials = (
            Copies(lambda: call, 1, cpu_device(), hot=True),
            draw_trials(layer, dtype, kernel.activations, {m: m}),
        )
        subject = Subject(copies, trials[m], cpu_device(), Timing())
        subject.check_before_timing()
        subject.check_after_timing()
        return {"rel_error": subject.rel_error}


def _reply(job: Compiler | Checker, kernel: Kernel, request: Message) -> Message:
    try:
        with torch.no_grad():
            reply = job.run(kernel, request["target"], request)
    except Unsupported as error:
        return {"skip": str(error) or "unsupported"}
    except (KernelFault, InputError) as error:
        return {"fail": str(error)}
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(job, Checker) and isinstance(cause, NotImplementedError):
            return {"skip": f"Triton's interpreter cannot run it ({first_line(cause)})"}
        if _wants_a_gpu(error):
            return {"skip": f"its host code needs a real GPU ({first_line(error)})"}
        trace = "".join(traceback.format_exception(error, limit=-3))
        return {
            "fail": f"{kernel.name} for {request['target']}: {type(cause).__name__}: {first_line(cause)}\n\n{trace}"
        }
    return reply if job.has_launched else {"skip": "it launches no Triton kernel"}


def _wants_a_gpu(error: Exception) -> bool:
    """Raised outside Triton, by a line or with a message that speaks of the device."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(Path(frame.filename).is_relative_to(Path(triton.__file__).parent) for frame in frames):
        return False
    is_refusal = isinstance(error, AssertionError | RuntimeError | ImportError | OSError | ValueError)
    return is_refusal and bool(re.search(r"(?i)cuda|gpu|nvidia|cpu", f"{frames[-1].line} {error}"))


def main() -> None:
    job = Checker() if triton.knobs.runtime.interpret else Compiler()
    kernels: dict[str, Kernel] = {}

    def handle(request: Message) -> Message:
        triton.runtime.driver.set_active(AbsentDevice(request["target"]))
        answer_device_queries(request["target"])
        if not kernels:  # only now, since a file may ask about the device as it is imported
            with CpuAsGpu():
                kernels.update({kernel.name: kernel for kernel in load_kernels(list(map(Path, sys.argv[1:])))})
        return _reply(job, kernels[request["kernel"]], request)

    serve(handle)


if __name__ == "__main__":
    main()
