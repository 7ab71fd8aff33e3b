"""The fixtures that cases in bench/ are written with."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pytest

from quantbench.errors import CoresBusy, HazardWarning, InputError
from quantbench.formats.linear import Linear
from quantbench.plugin.failures import evidence_path
from quantbench.plugin.gating import gate_of
from quantbench.plugin.samples import store_record
from quantbench.plugin.simulated import checks_of
from quantbench.plugin.simulated_callables import simulated_gpu_of
from quantbench.plugin.suite import case_of, suite_of, target_of
from quantbench.plugin.work_gate import COUNTED
from quantbench.results.gate.retries import middle_attempt
from quantbench.results.record import MachineState, Record
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.probing import Ask
from quantbench.runner.recording import bare_record, conditions_of, counted_case, kernel_result
from quantbench.runner.simulated.client import SimulatedClient
from quantbench.runner.simulated.requests import GetSimulation, RunAsIfTimed
from quantbench.runner.suite.requests import (
    CheckAfterTiming,
    CheckBeforeTiming,
    GetMetrics,
    ReplayFailure,
    RunProbe,
    TakeSamples,
)
from quantbench.runner.timing.sampling import Measurement
from quantbench.runner.timing.yardsticks import Yardsticks
from quantbench.runner.worker.messages import Request

Measured = TypeVar("Measured", Measurement, Record)


def _as_middle_of(measured: Measured, attempts: int) -> Measured:
    return replace(measured, state=replace(measured.state, attempts=attempts))


class Timed:
    """A prepared kernel, which is in the worker."""

    def __init__(self, ask: Callable[[Request[Any, None]], None], measure: Callable[[], Measurement | None]) -> None:
        self._ask = ask
        self._measure = measure
        self.measurement: Measurement | None = None

    def check_before_timing(self) -> None:
        self._ask(CheckBeforeTiming())

    def time(self) -> None:
        self.measurement = self._measure()

    def check_after_timing(self) -> None:
        self._ask(CheckAfterTiming())


@pytest.fixture(scope="session")
def selected_batches(request: pytest.FixtureRequest) -> list[int]:
    return sorted({case.batch for item in request.session.items if (case := case_of(item))})


@pytest.fixture
def timed(
    request: pytest.FixtureRequest, selected_batches: list[int], benchmark: Any
) -> Callable[[Case], AbstractContextManager[Timed]]:
    """`with timed(case) as kernel:` prepares the case's kernel. Its samples are recorded only if the block passes."""
    suite, gate = suite_of(request.config), gate_of(request.config)

    evidence, replayed = evidence_path(request.node), request.config.option.replay

    def probe(case: Case, device: Device, ask: Ask) -> None:
        caveats = suite.probing.run(case, device, ask)
        suite.findings.hazards += caveats.hazards
        suite.findings.gaps += caveats.gaps
        for hazard in caveats.hazards:
            warnings.warn_explicit(hazard, HazardWarning, case.kernel.file or str(request.path), 0)

    @contextmanager
    def replay(case: Case) -> Iterator[Timed]:
        client = suite.simulator.client(case.target) if suite.simulates(case) else suite.worker
        device = client.device if isinstance(client, SimulatedClient) else suite.machine.device_for(case.target)
        assert device
        client.ask_prepared(case, device, selected_batches, None, ReplayFailure(str(replayed.absolute())))
        yield Timed(lambda _: None, lambda: None)

    @contextmanager
    def simulate(case: Case) -> Iterator[Timed]:
        client = suite.simulator.client(case.target)
        with checks_of(request.config).noting(request.node, case) as passed:

            def ask(probe: RunProbe) -> list[str]:
                gaps = client.ask_prepared(case, client.device, selected_batches, evidence, probe)
                passed.append(client.ask(GetSimulation()))  # for the lines that it reached
                return gaps

            def count() -> None:
                request.node.stash[COUNTED] = counted_case(request.node.name, case, client.ask(RunAsIfTimed()))

            with client.opened(case, client.device, selected_batches, evidence):
                yield Timed(client.ask, count)
            passed.append(client.ask(GetSimulation()))
            probe(case, client.device, ask)

    @contextmanager
    def measure(case: Case) -> Iterator[Timed]:
        device = suite.machine.device_for(case.target)
        assert device, "a case without its device is simulated, or skipped at collection"
        record_of = partial(bare_record, request.node.name, conditions_of(case, device, suite.timing))

        def samples() -> Measurement | None:
            take = partial(suite.worker.ask, TakeSamples())
            if not benchmark.enabled:
                return None
            return middle_attempt(take, lambda taken: gate.judge.judge(record_of(taken)), as_middle_of=_as_middle_of)

        ask = partial(suite.worker.ask_prepared, case, device, selected_batches, evidence)
        try:
            with suite.worker.opened(case, device, selected_batches, evidence):
                kernel = Timed(suite.worker.ask, samples)
                yield kernel
                profile = suite.worker.timed_call() if benchmark.cprofile else None
        except CoresBusy:
            probe(case, device, ask)  # a wrong kernel must still fail
            raise
        measurement = kernel.measurement
        metrics = suite.worker.ask(GetMetrics(measurement.seconds)) if measurement else None
        probe(case, device, ask)
        if measurement and metrics:
            gate.note_metrics(case, device, metrics)
            benchmark.group = f"{case.problem.model.name} tp{case.problem.world} {case.problem.site.name} M{case.batch}"
            record = replace(record_of(measurement), kernel=kernel_result(case, measurement, metrics))
            store_record(benchmark, record, profile)

    return replay if replayed else lambda case: simulate(case) if suite.simulates(case) else measure(case)


@pytest.fixture
def gated(request: pytest.FixtureRequest, benchmark: Any) -> Callable[[Callable[[], Record]], Record]:
    """`gated(measure)` sends a model's or a server's record through the gate. A suspect is measured again."""
    suite, gate, target = suite_of(request.config), gate_of(request.config), target_of(request.node)
    device = suite.machine.device_for(target)
    if not (device or simulated_gpu_of(request.node)):
        pytest.skip(suite.machine.why_not(target))

    def measure_here(measure: Callable[[], Record]) -> Record:
        if not device:
            pytest.skip(suite.machine.why_not(target))
        # A server may be on another machine, of which this one's state says nothing. A callable has its own.
        if device.is_gpu or request.node.get_closest_marker("serving") or "checked_benchmark" in request.fixturenames:
            record = measure()
        else:
            record, yardsticks = Yardsticks(device.cache_bytes, hot=False).read_around(measure)
            record.state = MachineState(yardsticks)
        return replace(record, name=request.node.name, conditions=replace(record.conditions, device=device.key))

    def send(measure: Callable[[], Record]) -> Record:
        record = middle_attempt(partial(measure_here, measure), gate.judge.judge, as_middle_of=_as_middle_of)
        if benchmark.enabled:
            store_record(benchmark, record)
        return record

    return send


@pytest.fixture
def tp_shard(request: pytest.FixtureRequest) -> Callable[..., Linear]:
    """`tp_shard(shape, format, rank, world)`: that rank's layer of the first --model, as vLLM cuts it."""
    model = suite_of(request.config).models[0]

    def shard(shape: str, format: str, rank: int, world: int) -> Linear:
        sites = [site for site in model.sites if not site.is_absent]
        for site in sites:
            if site.name == shape and (site.stored is None or format in (site.stored.format, site.stored.label)):
                return model.load(site, format, rank, world)[0]
        choices = ", ".join(site.name + (f" as {site.stored.format}" if site.stored else "") for site in sites)
        raise InputError(f"{model.name} has no {shape} as {format}: choose from {choices}")

    return shard
