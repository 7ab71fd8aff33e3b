"""The fixtures that cases in bench/ are written with."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytest

from quantbench.cases.matrix import Case
from quantbench.errors import InputError
from quantbench.formats.linear import Linear
from quantbench.gate.runs import Record
from quantbench.measure.subject import Measurement, Subject
from quantbench.measure.workbench import Workbench
from quantbench.plugin.gating import gate_of
from quantbench.plugin.samples import store_samples
from quantbench.plugin.suite import case_of, suite_of, target_of

# A busy neighbour slows everything for a while, so a case that looks slower is timed again after each pause.
_RETRY_PAUSES = (0.5, 1.0, 2.0)


@pytest.fixture(scope="session")
def workbench(request: pytest.FixtureRequest) -> Workbench:
    cases = [case for item in request.session.items if (case := case_of(item))]
    bench = Workbench(suite_of(request.config).timing, cases)
    gate_of(request.config).ceilings = bench.ceilings
    return bench


class Timed:
    """Times a subject, and records the result once the subject has passed its last check."""

    def __init__(self, subject: Subject, looks_slower: Callable[[Measurement], bool], enabled: bool) -> None:
        self.check_before_timing = subject.check_before_timing
        self.check_after_timing = subject.check_after_timing
        self._subject = subject
        self._looks_slower = looks_slower
        self._enabled = enabled
        self.measurement: Measurement | None = None

    def time(self) -> None:
        if not self._enabled:
            return
        self.measurement = self._subject.time()
        for pause in _RETRY_PAUSES:
            if not self._looks_slower(self.measurement):
                break
            time.sleep(pause)
            self.measurement = self._subject.time()


@pytest.fixture
def timed(
    request: pytest.FixtureRequest, workbench: Workbench, benchmark: Any
) -> Callable[[Case], AbstractContextManager[Timed]]:
    """`with timed(case) as kernel:` prepares the case's kernel. Its samples are recorded only if the block passes."""
    suite, gate = suite_of(request.config), gate_of(request.config)

    @contextmanager
    def measure(case: Case) -> Iterator[Timed]:
        device = suite.machine.device_for(case.target)
        assert device, "a case without its device is skipped at collection"

        def looks_slower(measurement: Measurement) -> bool:
            conditions = suite.timing.conditions(device) | measurement.machine_state
            return gate.looks_slower(request.node.name, measurement.samples, conditions)

        with workbench.subject(case, device) as subject:
            kernel = Timed(subject, looks_slower, benchmark.enabled)
            yield kernel
        if kernel.measurement:
            benchmark.extra_info.update(workbench.describe(case, device, kernel.measurement, subject.rel_error))
            benchmark.group = f"{case.problem.model.name} tp{case.problem.world} {case.problem.site.name} M{case.batch}"
            store_samples(benchmark, kernel.measurement.samples)

    return measure


@pytest.fixture
def gated(request: pytest.FixtureRequest, benchmark: Any) -> Callable[[Callable[[], Record]], Record]:
    """`gated(measure)` sends a model's or a server's record through the gate. A suspect is measured again."""
    suite, gate, target = suite_of(request.config), gate_of(request.config), target_of(request.node)
    if not (device := suite.machine.device_for(target)):
        pytest.skip(suite.machine.why_not(target))

    def send(measure: Callable[[], Record]) -> Record:
        record = measure()
        for pause in _RETRY_PAUSES:
            if not gate.looks_slower(request.node.name, record["stats"]["data"], record["extra_info"]):
                break
            time.sleep(pause)
            record = measure()
        if benchmark.enabled:
            benchmark.extra_info.update(record["extra_info"], device=device.key)
            store_samples(benchmark, record["stats"]["data"])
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
