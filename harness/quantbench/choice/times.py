"""Where the kernels' times come from: this device, or saved runs of another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from quantbench.cases.case import Case
from quantbench.cases.matrix import able_kernels
from quantbench.checkpoints.model import Model
from quantbench.choice.result import Origin
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.gate.timeline import Timeline
from quantbench.kernels.registry import Declaration
from quantbench.measure.devices import Device
from quantbench.measure.prepared import Measurement
from quantbench.measure.recording import Findings, bare_record, conditions_of, kernel_result
from quantbench.measure.timers import Timing
from quantbench.operations.operation import Problem
from quantbench.phrases import counted
from quantbench.progress import tracked
from quantbench.records.conditions import Conditions
from quantbench.records.levelling import levelled
from quantbench.records.record import Record, grouped, kernel_records
from quantbench.records.run import Run
from quantbench.records.steps import of_layers
from quantbench.schema import read_as
from quantbench.targets import TARGETS
from quantbench.workers.client import KernelWorker
from quantbench.workers.process import CASE_TIMEOUT

_LAST_RESORT = "torch_decode_matmul"  # it decodes the weights on every call, so any other is faster


class Times(ABC):
    """The records of the kernels that are right, on one device."""

    origin: Origin | None = None

    def __init__(self, device: str, target: str | None) -> None:
        self.device, self.target = device, target
        self.notes: list[str] = []
        self._records: list[Record] = []

    @abstractmethod
    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        """Call it once, before `of`."""

    def of(self, problem: Problem, batch: int) -> list[Record]:
        """Matched by the work, not by the model's name: a time holds for any weights of that shape and scheme."""
        work = _work(problem, batch)
        own = {"site": problem.site.key, "calls_per_step": problem.operation.calls_per_step(problem, batch)}
        return [
            replace(record, kernel=replace(record.result, **own))
            for record in self._records
            if (record.result.shape, *_sizes(record.conditions)) == work
            # A calibrated scale comes only with a checkpoint.
            if problem.site.stored or not str(record.conditions.activations).endswith("/static")
        ]


def _sizes(conditions: Conditions) -> tuple[object, ...]:
    return conditions.op, sorted(conditions.dimensions.items()), conditions.scheme, conditions.rows


def _work(problem: Problem, batch: int) -> tuple[object, ...]:
    operation = problem.operation
    dimensions = sorted(operation.dimensions(problem).items())
    return problem.site.name, operation.name, dimensions, operation.scheme(problem), operation.rows(problem, batch)


class NoTimes(Times):
    def __init__(self, target: str) -> None:
        if target not in TARGETS:
            raise InputError(f"there is no target {target!r}: choose from {', '.join(TARGETS)}")
        super().__init__(target, target)

    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        self.notes.append(f"There are no times for {TARGETS[self.device]}: run this on one, or give its --runs.")


class SavedTimes(Times):
    origin = "saved runs"

    def __init__(self, runs: Sequence[Run]) -> None:
        timeline = Timeline(runs)
        records = [record for record in kernel_records(timeline.newest) if record.conditions.op == "linear"]
        devices = list(grouped(records, lambda record: str(record.conditions.device)))
        if not devices:
            raise InputError("--runs has no times of linear kernels: give a run saved with --benchmark-save=NAME")
        if len(devices) > 1:
            raise InputError(f"--runs has times of {' and '.join(devices)}: give the runs of one device")
        names = (run.machine_info.devices.get(devices[0], {}).get("name") for run in runs)
        super().__init__(str(next(filter(None, names), devices[0])), records[0].result.target)
        wrong = [name for name, how in timeline.failures.items() if how != "failed"]
        faulty = {r.result.kernel for r in records if any(name.endswith(f"-{r.result.kernel}]") for name in wrong)}
        self.notes += [f"{kernel} is left out, since it failed a check in these runs." for kernel in sorted(faulty)]
        self._records = levelled([record for record in records if record.result.kernel not in faulty])

    def least_world(self, model: Model) -> int:
        """Of the runs of a model with these kinds of layer."""
        sites = {site.shape_class for site in model.sites}
        own = (record.result for record in self._records if record.result.shape in sites)
        return min((result.tp for result in own), default=1)

    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        found = [record for problem in problems for record in self.of(problem, batch)]
        if not of_layers(found):
            held = grouped(self._records, lambda record: f"{record.result.model} at --tp {record.result.tp}")
            sizes = ", ".join(map(str, sorted({record.result.M for record in self._records})))
            raise InputError(
                f"--runs has no times for this model's layers at --tp {problems[0].world} and --batch {batch}: "
                f"it has {', '.join(held) or 'no right kernel'}, with --batch {sizes}"
            )
        # Times that were taken in different ways are never compared. A decode step finds its weights cold.
        ways = grouped(found, lambda record: record.conditions.timing).values()
        conditions = max(ways, key=lambda own: (own[0].conditions.cache == "cold", len(own)))[0].conditions
        self._records = [record for record in self._records if record.conditions.timing == conditions.timing]
        self.notes.append(f"The times are from saved runs: {_how(conditions)}.")


class MeasuredTimes(Times):
    """The suite's own cases, through its worker: checked, timed and checked again."""

    origin = "measured"

    def __init__(self, device: Device, timing: Timing, kernel_files: Sequence[Path]) -> None:
        super().__init__(device.name, device.target)
        self._device, self._timing, self._files = device, timing, kernel_files

    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        faults: dict[str, str] = {}
        distinct = {repr(_work(problem, batch)): problem for problem in problems}.values()
        with closing(KernelWorker(self._files, self._timing, CASE_TIMEOUT)) as worker:
            kernels = worker.declarations()
            cases = [case for problem in distinct for case in self._cases(problem, kernels, batch)]
            for case in tracked(cases, "timing kernels"):
                try:
                    with suppress(Unsupported):
                        if case.kernel.name not in faults:
                            self._records.append(self._measure(worker, case))
                except KernelFault as fault:
                    faults[case.kernel.name] = f"{case.id}: {first_line(fault)}"
            self.notes += worker.complaints
        self._records = levelled([record for record in self._records if record.result.kernel not in faults])
        self.notes += [f"{kernel} is left out, since it failed in {fault}" for kernel, fault in faults.items()]
        self.notes.append(f"The times were measured here: {_how(self._timing.conditions(self._device))}.")

    def _cases(self, problem: Problem, kernels: Sequence[Declaration], batch: int) -> list[Case]:
        """A slow kernel is left out of a large layer, as in the suite, but never from the float row."""
        target = str(self.target)
        able = able_kernels(target, problem, kernels)
        able = [kernel for kernel in able if kernel.name != _LAST_RESORT] or able
        if problem.format != "dense" and not problem.operation.is_small(problem):
            able = [kernel for kernel in able if not kernel.is_slow] or able
        return [Case(target, problem, kernel, batch) for kernel in able]

    def _measure(self, worker: KernelWorker, case: Case) -> Record:
        with worker.opened(case, self._device, [case.batch]) as ask:
            ask("check_before_timing")
            measurement = read_as(Measurement, ask("time"))
            ask("check_after_timing")
        findings = Findings(**ask("findings", seconds=measurement.seconds))
        record = bare_record(case.name, conditions_of(case, self._device, self._timing), measurement)
        return replace(record, kernel=kernel_result(case, measurement, findings))


def _how(conditions: Conditions) -> str:
    threads = f", {counted(conditions.threads, 'thread')}" if conditions.threads else ""
    return f"{conditions.timer} timer, {conditions.cache} cache{threads}"
