"""A decode step: the sum of some kernel cases' times, each by its calls in a step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantbench.records.record import Record, grouped


@dataclass(frozen=True)
class Step:
    records: Sequence[Record]  # of one model and operation, at one M

    @property
    def seconds(self) -> float:
        return self.sum_of(record.seconds for record in self.records)

    @property
    def lacking(self) -> list[str]:
        """The model's kinds of layer that are not in the sum."""
        measured = {record.result.site for record in self.records}
        return [site for site in self.records[0].result.model_sites if site not in measured]

    def sum_of(self, seconds_a_call: Iterable[float]) -> float:
        return sum(
            each * record.result.calls_per_step for each, record in zip(seconds_a_call, self.records, strict=True)
        )


@dataclass(frozen=True)
class StepChange:
    """A step whose cases were all compared with a base."""

    model: str
    tp: int
    format: str
    kernel: str
    M: int
    base_seconds: float
    head_seconds: float
    margin_seconds: float  # of the difference, at 95%; 0 if the verdicts have no intervals
    lacking: list[str]

    @property
    def change(self) -> float:
        return self.head_seconds / self.base_seconds - 1


def step_changes(records: Iterable[Record]) -> list[StepChange]:
    def step_of(record: Record) -> tuple[object, ...]:
        result, conditions = record.result, record.conditions
        return (
            conditions.timing,
            conditions.op_label,
            result.model,
            result.tp,
            result.variant,
            record.kernel_label,
            result.M,
        )

    compared = (each for each in records if each.kernel and each.verdict and each.verdict.ratio)
    return [_change(own) for own in grouped(compared, step_of).values()]


def _change(records: Sequence[Record]) -> StepChange:
    bases, heads, margins = [], [], []
    for record in records:
        verdict = record.verdict
        assert verdict
        assert verdict.ratio
        # `ab` timed its base alongside. The gate's base is brought to this run's state of the machine.
        bases.append(verdict.base_seconds if verdict.pairs and verdict.base_seconds else record.seconds / verdict.ratio)
        heads.append(bases[-1] * verdict.ratio)
        margins.append(bases[-1] * ((verdict.high or 0) - (verdict.low or 0)) / 2 * record.result.calls_per_step)
    step, first = Step(records), records[0].result
    is_other = any(record.verdict and record.verdict.changes for record in records)
    kernel = records[0].kernel_label + (", with other arithmetic" if is_other else "")
    names = first.model, first.tp, first.variant, kernel, first.M
    return StepChange(*names, step.sum_of(bases), step.sum_of(heads), math.hypot(*margins), step.lacking)
