"""The suite's own checks in this process, made cheap: references are kept, and compilers do the least."""

import hashlib
import linecache
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from mutations_subjects import Setup
from torch import Tensor
from triton.backends.nvidia.compiler import CUDABackend

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels import cpp, registry
from quantbench.kernels.nvrtc.compiler import Nvrtc
from quantbench.operations import OPERATIONS
from quantbench.operations.inputs import Draw
from quantbench.runner import case_loader
from quantbench.runner.cases.case import Case
from quantbench.runner.cases.matrix import DEFAULT_BATCHES
from quantbench.runner.devices import Device, torch_threads
from quantbench.runner.probing import Probing
from quantbench.runner.simulated.client import SimulatedClient, Simulator
from quantbench.runner.simulated.requests import RunAsIfTimed, SimulatedSettings
from quantbench.runner.simulated.small_cases import SmallChecks, list_small_cases
from quantbench.runner.simulated.worker import SimulatedWorker
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.suite.requests import CheckAfterTiming, CheckBeforeTiming
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelFiles, KernelLibrary
from quantbench.simulator import cuda_launches, triton_launches
from quantbench.simulator.compiler_figures import faults

Step = tuple[str, Callable[[], object]]
FIRST_BATCH = 16
_THREADS = 2  # so that work is divided. OMP_THREAD_LIMIT gives all of it to one, since threads do not survive a fork
_CPP_FLAGS = ("-std=c++17", "-O0", "-march=native", "-fPIC", "-fopenmp", "-w")
_KEPT: dict[object, object] = {}


def _kept(key: object, build: Callable[[], object]):
    if key not in _KEPT:
        _KEPT[key] = build()
    return _KEPT[key]


class _KeepingAll(case_loader.SingleEntryCache):
    """But for prepared kernels, which are the mutant's own."""

    def get(self, key, build):
        if isinstance(key, tuple) and any(isinstance(part, registry.Declaration) for part in key):
            return super().get(key, build)
        return _kept(key, build)


def _keeping_feeds(probes_of):
    def probes(problem):
        def feeds(probe, subject):
            return _kept((problem, subject.arithmetic, probe.name), lambda: list(probe.feeds(subject)))

        return [replace(probe, feeds=partial(feeds, probe)) for probe in probes_of(problem)]

    return probes


def preprocessed_lines(sources: Path) -> dict[str, set[int]]:
    """Those that this CPU's build keeps, by file."""
    output = subprocess.check_output([*cpp.compiler(), *_CPP_FLAGS, "-E", sources / "core.cpp"], text=True)
    lines, file, number = defaultdict(set), "", 0
    for line in output.splitlines():
        if mark := re.match(r'# (\d+) "(.*)"', line):
            number, file = int(mark[1]), mark[2]
            continue
        if line.strip():
            lines[file].add(number)
        number += 1
    return lines


def build_cpp(scratch: Path, sources: Path, flags: object = ()) -> Path:
    """In a tenth of the usual time."""
    header, command = scratch / "system.h", [*cpp.compiler(), *_CPP_FLAGS]
    if not header.with_suffix(".h.gch").exists():
        header.write_text("".join(f"#include <{name}>\n" for name in ("immintrin.h", "algorithm", "cmath", "vector")))
        subprocess.run([*command, header], check=True)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources.iterdir()))).hexdigest()[:16]
    if not (library := scratch / f"{digest}.so").exists():
        command += ["-shared", "-s", "-include", header, sources / "core.cpp", "-o", library]
        if subprocess.run(command, capture_output=True).returncode:
            raise InputError(f"{sources} does not compile")
    return library


def _spare_the_gpu_compilers() -> None:
    """The executor reads only PTX. So machine code is not optimized, and spills are not checked."""
    compile_cuda = Nvrtc.compile
    Nvrtc.compile = lambda nvrtc, source, name, options, headers: compile_cuda(
        nvrtc, source, name, [*options, "--ptxas-options=-O0"], headers
    )
    CUDABackend.make_cubin = lambda *_: b"none"
    cuda_launches.read_usage = triton_launches.read_usage = lambda *_: (0, 0, 0)


class Checks:
    """Of one target. There can be only one in a process."""

    def __init__(self, target: str, scratch: Path) -> None:
        case_loader.SingleEntryCache, case_loader.kernel_threads = _KeepingAll, torch_threads
        for operation in OPERATIONS.values():
            operation.probes = _keeping_feeds(operation.probes)
        self.target, self.is_gpu = target, target != "cpu"
        self.launched: set[int] = set()  # a hash of each PTX
        if self.is_gpu:
            _spare_the_gpu_compilers()
            self._simulator = Simulator(KernelFiles(), 0)
            self._client: SuiteClient = self._simulator.client(target)
            assert isinstance(self._client, SimulatedClient)
            self._device = self._client.device = replace(self._client.device, place="cpu")
            self._client._worker_here = SimulatedWorker(SimulatedSettings(KernelFiles(), self._device))
            self._gpu = self._client._worker_here._gpu
            self._gpu.launch = partial(self._noting, self._gpu.launch)
        else:
            cpp.build = partial(build_cpp, scratch)
            self._device = Device("cpu", "any", "any", 2**14, "cpu")  # so small a cache needs only two copies
            self._client = SuiteClient((), Timing(hot=True, threads=_THREADS), 0, in_process=True)
        self._worker = self._client._worker_here

    def _noting(self, launch: Callable[..., None], work, *others) -> None:
        self.launched.add(_hash_of_code(work.ptx))
        launch(work, *others)

    def import_again(self, package: str) -> None:
        prefix = f"quantbench.kernels.{package}"
        for name in [name for name in sys.modules if name.startswith(prefix)]:
            del sys.modules[name]
        registry._registered[:] = [
            one for one in registry._registered if not one.function.__module__.startswith(prefix)
        ]
        linecache.clearcache()
        cpp._build_once.cache_clear()
        self._worker._library = KernelLibrary(KernelFiles())

    def case(self, setup: Setup, batch: int = FIRST_BATCH) -> Case:
        return setup.case(self._worker._library.named(setup.kernel), self.target, batch)

    def first_steps(self, setup: Setup) -> list[Step]:
        return [("a case", partial(self._run_case, self.case(setup), CheckBeforeTiming()))]

    def other_steps(self, setup: Setup) -> Iterator[Step]:
        """What `pytest --benchmark-disable` runs at the default M, but for the hazards."""
        cases = [self.case(setup, batch) for batch in DEFAULT_BATCHES]
        requests = CheckBeforeTiming(), *[RunAsIfTimed()] * self.is_gpu, CheckAfterTiming()
        yield from (("a case", partial(self._run_case, case, *requests)) for case in cases)
        yield from self._probes(cases[0], are_hazards=False)
        if self.is_gpu:
            small = SmallChecks(self._simulator)
            yield from (("a small case", partial(small.check, case, None)) for case in list_small_cases(cases))
            yield from (("the compiled code", partial(self._compile, case)) for case in cases)

    def hazard_steps(self, setup: Setup) -> Iterator[Step]:
        return self._probes(self.case(setup, DEFAULT_BATCHES[0]), are_hazards=True)

    def _run_case(self, case: Case, *requests) -> None:
        with self._client.opened(case, self._device, DEFAULT_BATCHES):
            for request in requests:
                self._client.ask(request)

    def _probes(self, case: Case, are_hazards: bool) -> Iterator[Step]:
        ask = partial(self._client.ask_prepared, case, self._device, DEFAULT_BATCHES, None)

        def run(name: str) -> None:
            caveats = Probing().run(case, self._device, lambda probe: ask(probe) if probe.name == name else [])
            if caveats.hazards:
                raise KernelFault(caveats.hazards[0])

        for probe in case.operation.probes(case.problem):
            if (probe.kind == "hazard") == are_hazards:
                yield f"{'a hazard' if are_hazards else 'a probe'}: {probe.name}", partial(run, probe.name)

    def _compile(self, case: Case) -> None:
        if found := faults(self._simulator.compile(case).figures, self.target, case.kernel.mma.get(self.target)):
            raise KernelFault(found[0])

    def wider_outputs(self, setup: Setup, lines: dict[str, set[int]] | None = None) -> Iterator[Tensor | None]:
        """With no reference and no limit. None is a refusal. `lines` gains those that were run or compiled."""
        for wider, batch in setup.wider(self.case(setup).operation.name):
            if (case := self.case(wider, batch)).problem.refusal():
                continue
            operands, inputs = _kept((wider, batch), partial(_operands_and_inputs, case))
            output = None
            if self.is_gpu:
                self._gpu.begin_case()
                self._gpu.is_executing = True
            with suppress(Unsupported), torch_threads(_THREADS), nullcontext() if lines is None else _tracing(lines):
                call = self._prepared(case, operands)
                output = call(*(tensor.clone() for tensor in inputs)).as_subclass(Tensor).clone()
            for file, numbers in self._gpu.lines.compiled.items() if self.is_gpu and lines is not None else ():
                lines[file].update(numbers)
            yield output

    def _prepared(self, case: Case, operands) -> Callable[..., Tensor]:
        self._worker._kernel = case.kernel
        return self._worker._preparing(operands.copy(torch.device("cpu"), 0), self.target)


def _operands_and_inputs(case: Case):
    arithmetic = case.kernel.arithmetic_on(case.target)
    operands = case.operation.load(case.problem).cast(arithmetic.dtype)
    inputs = operands.draw(Draw(case.rows, "outliers", number=1), arithmetic)
    if case.operation.name != "attention":  # tokens of many sizes, which lie on rounding boundaries as they fall
        sizes = torch.logspace(1, -3, case.rows)[:, None]
        inputs = ((inputs[0] * sizes).to(arithmetic.dtype), *inputs[1:])
    return operands, inputs


@cache
def _hash_of_code(ptx: str) -> int:
    code = ptx.partition(".section")[0]
    return hash(re.sub(r"(?m)^\s*(\.loc|\.file|\$L__tmp).*\n|//.*", "", code))


@contextmanager
def _tracing(lines: dict[str, set[int]]) -> Iterator[None]:
    def note(frame, event, _):
        lines[frame.f_code.co_filename].add(frame.f_lineno)
        return note

    sys.settrace(lambda frame, *_: note if "/kernels/" in frame.f_code.co_filename else None)
    try:
        yield
    finally:
        sys.settrace(None)
