"""What `ab` found: a verdict for each case, and a record for each that was timed."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from quantbench.kernels.registry import Declaration
from quantbench.phrases import counted
from quantbench.results.conditions import Conditions
from quantbench.results.failures import failed_kernels, trusted
from quantbench.results.record import Record
from quantbench.results.run import Commit, CompilerChange, Run, as_reason
from quantbench.results.saved_run import save_run
from quantbench.results.steps import StepChange, step_changes
from quantbench.results.verdict import Verdict
from quantbench.runner.ab.intervals import DecisionRule
from quantbench.runner.ab.sides import Side
from quantbench.runner.cases.case import Case
from quantbench.runner.recording import CaseMetrics, backend_versions, bare_record, kernel_result
from quantbench.runner.timing.sampling import Measurement

_FAILURES: Final = ("wrong", "lost")


@dataclass
class PairedCase:
    """One case, and what is known of it so far."""

    case: Case
    conditions: Conditions  # HEAD's
    base_kernel: Declaration | None  # None: only HEAD has it, so it is checked and not timed
    rounds: list[list[float]] = field(default_factory=list)  # log(head / base) of each pair of turns
    base_seconds: list[float] = field(default_factory=list)  # of each turn
    head_seconds: list[float] = field(default_factory=list)
    metrics: CaseMetrics | None = None  # HEAD's, in the first round
    verdict: Verdict = field(default_factory=lambda: Verdict("inconclusive"))

    def judge(self, rule: DecisionRule) -> None:
        base_seconds, pairs = statistics.median(self.base_seconds), len(self.base_seconds)
        assert self.base_kernel
        base = replace(self.conditions, **self.base_kernel.arithmetic_names(self.case.target))
        changes = base.differences(self.conditions, ("in the base", "in the head")) or None
        self.verdict = replace(rule.verdict(self.rounds), base_seconds=base_seconds, pairs=pairs, changes=changes)

    def record(self) -> Record:
        """HEAD's turns."""
        assert self.metrics
        measurement = Measurement(self.head_seconds)
        record = bare_record(self.case.name, self.conditions, measurement)
        result = kernel_result(self.case, measurement, self.metrics)
        return replace(record, kind="paired", kernel=result, verdict=self.verdict)


@dataclass(frozen=True)
class PairedResult:
    base: Side
    head: Side
    rule: DecisionRule
    cases: Sequence[PairedCase]
    gone: Sequence[str]
    complaints: Sequence[str]
    is_complete: bool
    compiler_changes: Sequence[CompilerChange] = ()
    gone_cases: Sequence[Case] = ()  # the base's, which were selected

    @cached_property
    def records(self) -> list[Record]:
        return [paired.record() for paired in self.cases if paired.verdict.ratio and paired.metrics]

    @property
    def steps(self) -> list[StepChange]:
        """Without the kernels that were wrong or lost in some case."""
        failed = failed_kernels(paired.case.name for paired in self.cases if paired.verdict.outcome in _FAILURES)
        return step_changes(trusted(self.records, failed))

    @property
    def has_failed(self) -> bool:
        return bool(self.complaints) or not self.records or any(paired.verdict.has_failed for paired in self.cases)

    @property
    def unchecked(self) -> list[str]:
        """The kernels from files that skipped every case."""
        ran = {paired.case.kernel.name for paired in self.cases if paired.verdict.outcome != "skipped"}
        return sorted({paired.case.kernel.name for paired in self.cases if not paired.case.kernel.is_built_in} - ran)

    def failing_on(self, gone_cases: Sequence[Case]) -> "PairedResult":
        complaint = (
            f"the base has {counted(len(gone_cases), 'selected case')} that HEAD cannot run: "
            "restore the kernel or its format, or add --allow-unchecked if that is meant"
        )
        return replace(self, gone_cases=gone_cases, complaints=[*self.complaints, complaint])

    def save(self, path: Path) -> None:
        """A case that is wrong has no time, so it is kept by its name and its reason."""
        notes = [*self.complaints, *(f"only the base has {kernel}" for kernel in self.gone)]
        run = Run.of(self.records, notes=notes, complete=self.is_complete)
        for paired in self.cases:
            if paired.verdict.outcome in _FAILURES:
                run.failures[paired.case.name] = paired.verdict.outcome
                run.reasons[paired.case.name] = as_reason(paired.verdict.complaint or "")
        for case in self.gone_cases:
            run.failures[case.name], run.reasons[case.name] = "lost", "HEAD has no such kernel or format"
            run.gone.append(case.name)
        run.commit_info, run.compiler_changes = _commit(self.head), list(self.compiler_changes)
        run.bases = [f"{Path(self.base.label).name} at {_commit(self.base)}"]
        run.machine_info.backends = backend_versions(paired.case.kernel for paired in self.cases)
        save_run(path, run)

    def as_json(self) -> dict[str, Any]:
        return {
            "base": self.base.label,
            "head": self.head.label,
            "least_effect": self.rule.least_effect,
            "cases": [
                *({"name": case.id, **Verdict("lost").as_stored()} for case in self.gone_cases),
                *({"name": paired.case.id, **paired.verdict.as_stored()} for paired in self.cases),
            ],
            "steps": list(map(asdict, self.steps)),
            "compiler_changes": list(map(asdict, self.compiler_changes)),
            "gone": self.gone,
            "complaints": self.complaints,
        }


def _commit(side: Side) -> Commit:
    return Commit(side.commit, dirty=side.is_dirty) if side.commit else Commit()
