"""A decode step: the sum of some kernel cases' times, each by its calls in a step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from quantbench.checkpoints.architectures.shapes import HEAD
from quantbench.results.levelling import doubt
from quantbench.results.record import Record, grouped

LINEAR, EXPERTS, ATTENTION = "linear", "moe", "attention"  # the operations that a whole step adds up
_ESTIMATED_SITES = "moe_"  # the linear sites that stand for a layer's experts


@dataclass(frozen=True)
class Step:
    records: Sequence[Record]  # of one model and operation, at one M

    @property
    def seconds(self) -> float:
        return self.sum_of(record.seconds for record in self.records)

    @property
    def noise(self) -> float:
        """The standard error of `seconds`, over it."""
        errors = (doubt(record) * record.seconds * record.result.calls_per_step for record in self.records)
        return math.hypot(*errors) / self.seconds

    @property
    def lacking(self) -> list[str]:
        """The model's kinds of layer that are not in the sum."""
        measured = {record.result.site for record in self.records}
        return [site for site in self.records[0].result.model_sites if site not in measured]

    def sum_of(self, seconds_a_call: Iterable[float]) -> float:
        calls = (record.result.calls_per_step for record in self.records)
        return sum(seconds * count for seconds, count in zip(seconds_a_call, calls, strict=True))


def of_layers(records: Iterable[Record]) -> list[Record]:
    """Those that belong in the sum over a model's layers: neither the head nor a layer given by its sizes."""
    return [record for record in records if record.result.model_sites and record.result.site != HEAD]


def without_estimates(records: Sequence[Record]) -> list[Record]:
    """Where a model's experts were timed as such, its linear layers are only the others."""
    timed, kept = {record.step_key for record in records if record.conditions.op == EXPERTS}, []
    for record in records:
        if record.conditions.op != LINEAR or record.step_key not in timed:
            kept.append(record)
        elif not record.result.routing_estimated:
            layers = record.result.model_sites
            sites = {site: count for site, count in layers.items() if not site.startswith(_ESTIMATED_SITES)}
            kept.append(replace(record, kernel=replace(record.result, model_sites=sites)))
    return kept


def fastest(records: Iterable[Record]) -> list[Record]:
    """Of each site and M."""
    rivals = grouped(records, lambda record: (record.result.site, record.result.M)).values()
    return [min(own, key=lambda record: record.seconds) for own in rivals]


def by_site(records: Iterable[Record]) -> dict[str, list[Record]]:
    return grouped(records, lambda record: record.result.site)


def by_batch(records: Iterable[Record]) -> dict[int, list[Record]]:
    return grouped(records, lambda record: record.result.M)


def by_kernel(records: Iterable[Record]) -> dict[tuple[str, str], list[Record]]:
    """By format and kernel."""
    return grouped(records, lambda record: (record.result.variant, record.result.kernel))


def is_mixed(records: Iterable[Record]) -> bool:
    """Whether no one format was timed on every site, as in a mixed-precision checkpoint."""
    return not set.intersection(*({record.result.variant for record in own} for own in by_site(records).values()))


@dataclass(frozen=True)
class WholeStep:
    weights: str  # their format
    cache: str  # its format and context, or ""
    M: int
    parts: dict[str, Step]  # linear, experts, attention and lm_head. One that was not timed has no records

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts.values())

    @property
    def is_estimate(self) -> bool:
        return any(record.result.routing_estimated for record in self.parts["experts"].records)

    @property
    def lacking(self) -> list[str]:
        linear, experts, attention, head = self.parts.values()
        layers = [*linear.records, *experts.records] if self.is_estimate else linear.records
        found = Step(layers).lacking if layers else ["linear layers"]
        if experts.records and not self.is_estimate:
            found = [site for site in found if not site.startswith(_ESTIMATED_SITES)] + experts.lacking
        found += attention.lacking if attention.records else ["attention"]
        return found if head.records else [*found, HEAD]


def whole_steps(records: Sequence[Record]) -> list[WholeStep]:
    """Of one model, TP and timing: one for each format of the weights, cache and M. None if only one part was timed."""
    by_op = grouped(of_layers(records), lambda record: record.conditions.op)
    linear, experts, attention = (by_op.get(name, []) for name in (LINEAR, EXPERTS, ATTENTION))
    heads = [record for record in records if record.result.site == HEAD]
    if sum(map(bool, (linear, experts, attention, heads))) < 2:
        return []
    caches = grouped(attention, lambda record: f"{record.result.variant}, {record.conditions.options_label}")
    batches = sorted({record.result.M for record in (*linear, *experts, *attention, *heads)})
    steps = []
    for (weights, layers, routed), cache, batch in product(_weights(linear, experts), caches or [""], batches):
        candidates = layers, routed, caches.get(cache, []), heads
        own, timed, attending, head = ([record for record in part if batch == record.result.M] for part in candidates)
        parts = {
            "linear": [record for record in own if not record.result.routing_estimated],
            "experts": timed or [record for record in own if record.result.routing_estimated],
            "attention": attending,
            HEAD: [record for record in head if record.result.format == "dense"] or head,  # as engines leave it
        }
        if any(parts.values()):
            steps.append(WholeStep(weights, cache, batch, {name: Step(fastest(part)) for name, part in parts.items()}))
    return steps


def _weights(linear: list[Record], experts: list[Record]) -> Iterator[tuple[str, list[Record], list[Record]]]:
    """A name, and its linear and moe records, for each format and each way of splitting the experts."""
    if not linear and not experts:
        yield "-", [], []
        return
    splits = grouped(experts, lambda record: record.conditions.options_label) or {"": []}
    for split, routed in splits.items():
        suffix, both = f", {split}" if split else "", [*linear, *routed]
        if is_mixed(record for record in both if not (routed and record.result.routing_estimated)):
            yield f"mixed{suffix}", linear, routed
            continue
        for variant in grouped(both, lambda record: record.result.variant):
            layers, own = ([record for record in part if record.result.variant == variant] for part in (linear, routed))
            yield variant + (suffix if own else ""), layers, own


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
    phase: str

    @property
    def change(self) -> float:
        return self.head_seconds / self.base_seconds - 1


def step_changes(records: Iterable[Record]) -> list[StepChange]:
    def step_of(record: Record) -> tuple[object, ...]:
        return record.step_key, record.conditions.op_label, record.result.variant, record.kernel_label, record.result.M

    compared = (record for record in records if record.kernel and record.verdict and record.verdict.ratio)
    compared = (record for record in compared if record.result.site != HEAD)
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
    variant = ", ".join(filter(None, [first.variant, records[0].conditions.options_label]))
    names = first.model, first.tp, variant, kernel, first.M
    return StepChange(*names, step.sum_of(bases), step.sum_of(heads), math.hypot(*margins), step.lacking, first.phase)
