"""The fixtures that cases in bench/ are written with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import pytest

from quantbench.cases.matrix import Case
from quantbench.errors import InputError
from quantbench.formats.linear import Linear
from quantbench.gate.records import make_record
from quantbench.gate.retries import middle_attempt
from quantbench.gate.runs import Record
from quantbench.gate.verdict import Verdict
from quantbench.measure.devices import usable_cores
from quantbench.measure.subject import Measurement, Subject
from quantbench.measure.workbench import Workbench
from quantbench.measure.yardsticks import Yardsticks
from quantbench.plugin.gating import gate_of
from quantbench.plugin.samples import store_samples
from quantbench.plugin.suite import case_of, suite_of, target_of


@pytest.fixture(scope="session")
def workbench(request: pytest.FixtureRequest) -> Workbench:
    batches = [case.batch for item in request.session.items if (case := case_of(item))]
    bench = Workbench(suite_of(request.config).timing, batches, usable_cores())
    gate_of(request.config).ceilings = bench.ceilings
    return bench


class Timed:
    """Times a subject, and records the result once the subject has passed its last check."""

    def __init__(self, subject: Subject, judge: Callable[[Measurement], Verdict], enabled: bool) -> None:
        self.check_before_timing = subject.check_before_timing
        self.check_after_timing = subject.check_after_timing
        self._subject = subject
        self._judge = judge
        self._enabled = enabled
        self.measurement: Measurement | None = None

    def time(self) -> None:
        if self._enabled:
            self.measurement = middle_attempt(self._subject.time, self._judge)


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

        def judge(measurement: Measurement) -> Verdict:
            info = suite.timing.conditions(device) | measurement.machine_state
            return gate.judge.judge(make_record(request.node.name, measurement.samples, info))

        with workbench.subject(case, device) as subject:
            kernel = Timed(subject, judge, benchmark.enabled)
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

    def judge(record: Record) -> Verdict:
        info = record["extra_info"] | {"device": device.key}
        return gate.judge.judge(record | {"name": request.node.name, "extra_info": info})

    def measure_with_state(measure: Callable[[], Record]) -> Record:
        # A server may be on another machine, of which this one's state says nothing.
        if device.is_gpu or request.node.get_closest_marker("serving"):
            return measure()
        record, state = Yardsticks(device.cache_bytes, hot=False).read_around(measure)
        record["extra_info"].setdefault("yardsticks", state)
        return record

    def send(measure: Callable[[], Record]) -> Record:
        record = middle_attempt(partial(measure_with_state, measure), judge)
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
