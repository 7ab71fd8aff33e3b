"""Where the kernels' times come from: this device, or saved runs of another."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from quantbench.checkpoints.model import Model
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.registry import Declaration
from quantbench.kernels.targets import TARGETS
from quantbench.models.capacity.starting import target_named
from quantbench.models.choose.activations import may_take_x_as
from quantbench.models.choose.result import TimesOrigin
from quantbench.operations.operation import Problem
from quantbench.phrases import counted
from quantbench.progress import tracked
from quantbench.results.conditions import Conditions
from quantbench.results.failures import failed_in, failed_kernels, left_out_notes, trusted
from quantbench.results.gate.timeline import Timeline
from quantbench.results.levelling import levelled
from quantbench.results.record import Record, grouped, kernel_records
from quantbench.results.run import Run
from quantbench.runner.cases.case import Case
from quantbench.runner.cases.matrix import able_kernels
from quantbench.runner.devices import Device
from quantbench.runner.recording import bare_record, conditions_of, kernel_result
from quantbench.runner.suite.client import SuiteClient
from quantbench.runner.suite.requests import CheckAfterTiming, CheckBeforeTiming, GetMetrics, TakeSamples
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.parent import CASE_TIMEOUT

_LAST_RESORT = "torch_decode_matmul"  # it decodes the weights on every call, so any other is faster


class Times(ABC):
    """The plain times of the kernels that failed nowhere, on one device."""

    origin: TimesOrigin | None = None

    def __init__(self, device: str, target: str | None) -> None:
        self.device, self.target = device, target
        self.notes: list[str] = []
        self.models: list[str] = []  # those that the times were taken of, if they are from saved runs
        self._records: list[Record] = []

    @abstractmethod
    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        """Call it once, before `of`."""

    def require_a_step(self, rows: Sequence[Sequence[Problem]], batch: int) -> None:  # noqa: B027
        """After `obtain`. `rows` holds the problems of each."""

    def untimed(self, problems: Sequence[Problem], batch: int) -> list[str]:
        """Their sites that have no time."""
        return [problem.site.key for problem in problems if problem.refusal() or not self.of(problem, batch)]

    def of(self, problem: Problem, batch: int) -> list[Record]:
        """Matched by the work, not by the model's name: a time holds for any weights of that shape and scheme."""
        work = _work(problem, batch)
        own = {"site": problem.site.key, "calls_per_step": problem.operation.calls_per_step(problem, batch)}
        return [
            replace(record, kernel=replace(record.result, **own))
            for record in self._records
            if (record.result.shape, *_sizes(record.conditions)) == work
            if may_take_x_as(problem.model, problem.site, record.conditions.activations)
        ]


def _sizes(conditions: Conditions) -> tuple[object, ...]:
    return conditions.op, sorted(conditions.dimensions.items()), conditions.scheme, conditions.rows


def _work(problem: Problem, batch: int) -> tuple[object, ...]:
    operation = problem.operation
    dimensions = sorted(operation.dimensions(problem).items())
    return problem.site.name, operation.name, dimensions, operation.scheme(problem), operation.rows(problem, batch)


class NoTimes(Times):
    def __init__(self, target: str) -> None:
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
        names = (device.name for run in runs if (device := run.machine_info.devices.get(devices[0])))
        super().__init__(next(names, devices[0]), target_named(records[0].result.target))
        failed = failed_in(timeline.runs)
        self.notes += left_out_notes(records, failed)
        self.notes += _on_overlap(record.result.kernel for record in records if record.conditions.overlaps)
        self._records = levelled([record for record in trusted(records, failed) if not record.conditions.overlaps])
        held = grouped(self._records, lambda record: f"{record.result.model} at --tp {record.result.tp}")
        sizes = ", ".join(map(str, sorted({record.result.M for record in self._records})))
        self._contents = f"it has {', '.join(held)}, with --batch {sizes}" if held else "it has no right, plain kernel"

    def least_world(self, model: Model) -> int:
        """Of the runs of a model with these kinds of layer."""
        sites = {site.shape_class for site in model.sites}
        own = (record.result for record in self._records if record.result.shape in sites)
        return min((result.tp for result in own), default=1)

    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        found = [record for problem in problems for record in self.of(problem, batch)]
        if not found:
            return
        # Times that were taken in different ways are never compared. A decode step finds its weights cold.
        ways = grouped(found, lambda record: record.conditions.timing).values()
        conditions = max(ways, key=lambda own: (own[0].conditions.cache == "cold", len(own)))[0].conditions
        self._records = [record for record in self._records if record.conditions.timing == conditions.timing]
        used = [record.result for record in found if record.conditions.timing == conditions.timing]
        self.models = list(dict.fromkeys(result.model for result in used))
        self.notes.append(f"The times are from saved runs of {' and '.join(self.models)}: {_how(conditions)}.")

    def require_a_step(self, rows: Sequence[Sequence[Problem]], batch: int) -> None:
        nearest = min((self.untimed(problems, batch) for problems in rows if problems), key=len)
        if nearest:
            first = next(problem for problems in rows for problem in problems)
            raise InputError(
                f"--runs has no times for this model's {', '.join(nearest)} at --tp {first.world} and --batch {batch}, "
                f"so no row has a step: {self._contents}. Save a run of {first.model.name}, or use --target"
            )


class MeasuredTimes(Times):
    """The suite's own cases, through its worker: checked, timed and checked again."""

    origin = "measured"

    def __init__(self, device: Device, timing: Timing, kernel_files: Sequence[Path]) -> None:
        super().__init__(device.name, device.target)
        self._device, self._timing, self._files = device, timing, kernel_files

    def obtain(self, problems: Sequence[Problem], batch: int) -> None:
        faults: dict[str, str] = {}
        with closing(SuiteClient(self._files, self._timing, CASE_TIMEOUT)) as worker:
            offered = [kernel for kernel in worker.declarations() if not kernel.backend.is_opt_in]
            self.notes += _on_overlap(kernel.name for kernel in offered if kernel.overlaps and not kernel.is_built_in)
            kernels = [kernel for kernel in offered if not kernel.overlaps]
            cases = (case for problem in problems for case in self._cases(problem, kernels, batch))
            distinct = {(repr(_work(case.problem, batch)), case.kernel.key): case for case in cases}
            for case in tracked(list(distinct.values()), "timing kernels"):
                try:
                    with suppress(Unsupported):
                        if case.kernel.name not in faults:
                            self._records.append(self._measure(worker, case))
                except KernelFault as fault:
                    faults[case.kernel.name] = f"{case.id}: {first_line(fault)}"
            self.notes += worker.complaints
        faults = failed_kernels([], worker.complaints) | faults
        self._records = levelled(trusted(self._records, faults))
        self.notes += [f"{kernel} is left out, since it failed in {fault}" for kernel, fault in faults.items()]
        self.notes.append(f"The times were measured here: {_how(self._timing.conditions(self._device))}.")

    def _cases(self, problem: Problem, kernels: Sequence[Declaration], batch: int) -> list[Case]:
        """A slow kernel is left out of a large layer, as in the suite, but never from the float row."""
        target = str(self.target)
        fitting = [
            kernel for kernel in kernels if may_take_x_as(problem.model, problem.site, kernel.activations_on(target))
        ]
        able = able_kernels(target, problem, fitting)
        able = [kernel for kernel in able if kernel.name != _LAST_RESORT] or able
        if problem.format != "dense" and not problem.operation.is_small(problem):
            able = [kernel for kernel in able if not kernel.is_slow] or able
        return [Case(target, problem, kernel, batch) for kernel in able]

    def _measure(self, worker: SuiteClient, case: Case) -> Record:
        with worker.opened(case, self._device, [case.batch]):
            worker.ask(CheckBeforeTiming())
            measurement = worker.ask(TakeSamples())
            worker.ask(CheckAfterTiming())
        metrics = worker.ask(GetMetrics(measurement.seconds))
        record = bare_record(case.name, conditions_of(case, self._device, self._timing), measurement)
        return replace(record, kernel=kernel_result(case, measurement, metrics))


def _on_overlap(kernels: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(kernels))
    others = f" and {counted(len(names) - 1, 'other')}" if len(names) > 1 else ""
    return [f"Overlapped times are a best case, and are left out: those of {names[0]}{others}."] if names else []


def _how(conditions: Conditions) -> str:
    threads = f", {counted(conditions.threads, 'thread')}" if conditions.threads else ""
    return f"{conditions.timer} timer, {conditions.cache} cache{threads}"
