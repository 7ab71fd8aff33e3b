"""What `ab` found: a verdict for each case, a record for each that was timed, and the work of each simulated one."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from quantbench.kernels.registry import Declaration
from quantbench.phrases import counted
from quantbench.results.conditions import Conditions
from quantbench.results.failure_details import fault_line_in, shared_command
from quantbench.results.failures import failed_kernels, trusted
from quantbench.results.record import Record, grouped
from quantbench.results.run import Commit, CompilerChange, Failure, Run, as_reason
from quantbench.results.saved_run import save_run
from quantbench.results.steps import StepChange, step_changes
from quantbench.results.verdict import Verdict
from quantbench.results.work import CountedCase
from quantbench.runner.ab.intervals import DecisionRule
from quantbench.runner.ab.sides import Side
from quantbench.runner.ab.simulating import SimulatedPair
from quantbench.runner.cases.case import Case
from quantbench.runner.probing import Caveats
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
    simulated: Sequence[SimulatedPair] = ()
    caveats: Caveats = field(default_factory=Caveats)  # of HEAD's kernels that ran on a device

    @property
    def all_caveats(self) -> Caveats:
        found = Caveats()
        for caveats in (self.caveats, *(pair.head.caveats for pair in self.simulated)):
            found.add(caveats)
        return found

    @cached_property
    def records(self) -> list[Record]:
        return [paired.record() for paired in self.cases if paired.verdict.ratio and paired.metrics]

    @property
    def counted(self) -> list[CountedCase]:
        return [pair.counted for pair in self.simulated if pair.counted]

    @property
    def with_more_work(self) -> list[str]:
        return [case.name for case in self.counted if case.verdict and case.verdict.has_failed]

    @property
    def steps(self) -> list[StepChange]:
        """Without the kernels that were wrong or lost in some case."""
        failed = failed_kernels(paired.case.name for paired in self.cases if paired.verdict.outcome in _FAILURES)
        return step_changes(trusted(self.records, failed))

    @property
    def has_failed_case(self) -> bool:
        is_wrong = any(pair.failure for pair in self.simulated)
        return is_wrong or bool(self.with_more_work) or any(paired.verdict.has_failed for paired in self.cases)

    @property
    def is_empty(self) -> bool:
        """No time and no work was compared, and no wrong kernel of the base was mended."""
        bases = (pair.base.outcome for pair in self.simulated if pair.base and pair.head.outcome == "passed")
        return not (self.records or {"passed", "failed"}.intersection(bases))

    @property
    def has_failed(self) -> bool:
        return bool(self.complaints) or self.is_empty or self.has_failed_case

    @property
    def unchecked(self) -> str | None:
        """A sentence, if a launch of HEAD could not be run, or a kernel from a file skipped every case."""
        if not_run := [pair for pair in self.simulated if pair.head.outcome == "not run"]:
            names = ", ".join(dict.fromkeys(pair.case.kernel.name for pair in not_run))
            return f"not wholly checked: {names}. In {not_run[0].case.id}, {not_run[0].head.reason}"
        cases = [(paired.case.kernel, paired.verdict.outcome == "skipped") for paired in self.cases]
        cases += [(pair.case.kernel, pair.is_skipped) for pair in self.simulated]
        ran = {kernel.name for kernel, is_skipped in cases if not is_skipped}
        idle = sorted({kernel.name for kernel, _ in cases if not kernel.is_built_in} - ran)
        return f"never checked for accuracy: {', '.join(idle)}" if idle else None

    @property
    def base_notes(self) -> list[str]:
        """Of the simulated cases that the base got wrong, or that could not be run there. They fail nothing."""
        notes = []
        for outcome, what in (("failed", "is wrong"), ("not run", "could not be run")):
            own = [(pair.case, pair.base) for pair in self.simulated if pair.base and pair.base.outcome == outcome]
            for (case, base), *others in grouped(own, lambda one: one[0].kernel.key).values():
                where = case.id + (f" and {counted(len(others), 'more case')}" if others else "")
                notes.append(f"the base {what} in {where}: {base.reason.splitlines()[0]}")
        return notes

    def complaining(self, *complaints: str) -> "PairedResult":
        return replace(self, complaints=[*self.complaints, *complaints])

    def failing_on(self, gone_cases: Sequence[Case]) -> "PairedResult":
        complaint = (
            f"the base has {counted(len(gone_cases), 'selected case')} that HEAD cannot run: "
            "restore the kernel or its format, or add --allow-unchecked if that is meant"
        )
        return replace(self, gone_cases=gone_cases).complaining(complaint)

    def save(self, path: Path, command: Sequence[str]) -> None:
        """A case that is wrong has no time, so it is kept by its name and its reason. `command` lacks only -k."""
        notes = [f"ERROR: {complaint}" for complaint in self.complaints] + self.base_notes
        notes += [f"only the base has {kernel}" for kernel in self.gone]
        run, here = Run.of(self.records, notes=list(map(as_reason, notes)), complete=self.is_complete), Path.cwd()
        roots = [side.own_copy(here) for side in (self.head, self.base) if side.foreign_root]
        for case, failure, reason in self._failures():
            run.failures[case.name], run.reasons[case.name] = failure, as_reason(reason)
            if line := fault_line_in(reason, next((root for root in roots if str(root) in reason), here)):
                run.fault_lines[case.name] = line
        slower = (paired.case.name for paired in self.cases if paired.verdict.has_failed)
        failed = *run.failures, *slower, *self.with_more_work
        run.replays = {name: shared_command([*command, "-k", name], here) for name in failed}
        run.counted = self.counted
        by_target = grouped(self.simulated, lambda pair: pair.case.target)
        run.simulated = {target: {one.case.name: one.head.outcome for one in own} for target, own in by_target.items()}
        run.hazards, run.gaps = (list(map(as_reason, own)) for own in astuple(self.all_caveats))
        run.gone = [case.name for case in self.gone_cases]
        run.commit_info, run.compiler_changes = _commit(self.head), list(self.compiler_changes)
        run.bases = [f"{Path(self.base.label).name} at {_commit(self.base)}"]
        run.machine_info.backends = backend_versions(paired.case.kernel for paired in self.cases)
        save_run(path, run)

    def _failures(self) -> list[tuple[Case, Failure, str]]:
        """Of the cases that left no time, each with its reason."""
        found: list[tuple[Case, Failure, str]] = []
        for paired in self.cases:
            verdict = paired.verdict
            found += [(paired.case, kind, verdict.complaint or "") for kind in _FAILURES if verdict.outcome == kind]
        found += [(pair.case, pair.failure, pair.head.reason) for pair in self.simulated if pair.failure]
        return found + [(case, "lost", "HEAD has no such kernel or format") for case in self.gone_cases]

    def as_json(self) -> dict[str, Any]:
        return {
            "base": self.base.label,
            "head": self.head.label,
            "least_effect": self.rule.least_effect,
            "cases": [
                *({"name": case.id, **Verdict("lost").as_stored()} for case in self.gone_cases),
                *({"name": paired.case.id, **paired.verdict.as_stored()} for paired in self.cases),
            ],
            "simulated": [
                {"name": pair.case.id, "base": pair.base and pair.base.as_json(), "head": pair.head.as_json()}
                | ({"verdict": asdict(pair.counted.verdict)} if pair.counted and pair.counted.verdict else {})
                for pair in self.simulated
            ],
            "steps": list(map(asdict, self.steps)),
            "compiler_changes": list(map(asdict, self.compiler_changes)),
            **asdict(self.all_caveats),
            "gone": self.gone,
            "complaints": self.complaints,
        }


def _commit(side: Side) -> Commit:
    return Commit(side.commit, dirty=side.is_dirty) if side.commit else Commit()
