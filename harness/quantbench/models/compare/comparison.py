"""Each arm against its base arm: speed, accuracy and capacity, all against the same one."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.errors import InputError
from quantbench.models.capacity.plan import Plan, PlanRow
from quantbench.models.compare.arm import MODEL, SAME_LENGTH, SERVING, Arm
from quantbench.models.compare.inputs import ReportFiles
from quantbench.models.compare.labels import find_label, is_float_label
from quantbench.models.compare.predictions import Prediction, tie_predictions
from quantbench.models.compare.scores import BARE, Score
from quantbench.models.compare.ties import tie_plan_rows, tie_scores
from quantbench.models.latency.engines import ENGINES
from quantbench.models.latency.search import highest_within
from quantbench.models.latency.workload import load_words
from quantbench.models.perplexity.result import ServedPerplexity
from quantbench.results.record import grouped


@dataclass
class Compared:
    arm: Arm
    base: str  # its label
    score: Score | None
    plan_row: PlanRow | None
    speedup: float | None = None
    difference: float | None = None  # in accuracy
    relative_difference: float | None = None  # as perplexities are compared
    is_within_error: bool | None = None


@dataclass
class Sustained:
    """The load that one arm bore within limits on its latency."""

    row: Compared  # at the highest load that was within them, or else at the lowest
    level: float  # clients, or requests a second
    is_lower_bound: bool  # no load was past them, but for one at which the client itself was too busy


@dataclass
class ArmComparison:
    rows: list[Compared]
    plan: Plan | None
    notes: list[str]
    commands: dict[str, str]  # a label without an accuracy -> how to measure it
    predictions: dict[str, Prediction]  # by label, as the next is
    perplexities: dict[str, ServedPerplexity]

    @property
    def sustained(self) -> dict[tuple[str, bool], Sustained]:
        """By `search_of`. Of an arm that was held to several limits, the first."""
        found = {}
        for search, rows in grouped([row for row in self.rows if row.arm.limits], search_of).items():
            levels = {max(row.arm.load): row for row in rows if row.arm.limits == rows[0].arm.limits}
            within, past = highest_within({level: row.arm.is_within_limits for level, row in levels.items()})
            is_lower_bound = past is None or (within > 0 and levels[past].arm.is_client_bound)
            found[search] = Sustained(levels.get(within, rows[0]), within, is_lower_bound)
        return found


def search_of(row: Compared) -> tuple[str, bool]:
    """Its label, and whether its load is a rate."""
    return row.arm.label, bool(row.arm.request_rate)


def compare_arms(
    inputs: ReportFiles,
    base: str | None = None,
    accuracies: Sequence[str] = (),
    plan_rows: Sequence[str] = (),
    task: str | None = None,
    choice_rows: Sequence[str] = (),
) -> ArmComparison:
    if not inputs.arms:
        raise InputError("there is no arm to report: give what `quantbench latency --save` wrote, or rows of your own")
    notes = list(inputs.notes)
    inputs = replace(inputs, arms=_told_apart(inputs.arms, notes))
    labels = dict.fromkeys(arm.label for arm in inputs.arms)
    if base is not None and not find_label(base, labels):
        raise InputError(f"--base {base!r} is no label: choose from {', '.join(labels)}")
    scores = tie_scores(inputs, accuracies, task, notes)
    predictions = tie_predictions(inputs, choice_rows, notes)
    scores = {label: one.score for label, one in predictions.items() if one.score} | scores
    capacities = tie_plan_rows(inputs.plan, inputs.arms, plan_rows, notes)

    groups: dict[tuple[str, ...], list[Arm]] = defaultdict(list)
    for arm in sorted(inputs.arms, key=lambda arm: (arm.kind == MODEL, arm.load)):
        groups[_group(arm)].append(arm)
    rows = []
    for key, arms in groups.items():
        chosen = _base_label([arm for arm in inputs.arms if _group(arm) == key], base)
        for arm in sorted(arms, key=lambda arm: (arm.load, arm.label != chosen)):
            is_served = arm.kind == SERVING
            score = scores.get(arm.label) if is_served or len(groups) == 1 else None
            rows.append(Compared(arm, chosen, score or arm.score, capacities.get(arm.label) if is_served else None))
        _compare(rows[-len(arms) :], notes)

    if scores and len(groups) > 1 and all(arm.kind == MODEL for arm in inputs.arms):
        notes.append("--accuracy is not used, since a label names a variant of several runs: report one at a time")
    for arm in inputs.arms:
        notes += [f"{_named(arm)}: {caveat}" for caveat in arm.caveats]
    commands = {row.arm.label: _gsm8k(row.arm) for row in rows if row.arm.kind == SERVING and not row.score}
    return ArmComparison(rows, inputs.plan, list(dict.fromkeys(notes)), commands, predictions, inputs.perplexities)


def _group(arm: Arm) -> tuple[str, ...]:
    """Arms of one group share a base. A whole model's is the float model that was measured with it."""
    return (MODEL, arm.model, arm.engine, arm.source) if arm.kind == MODEL else (SERVING,)


def _named(arm: Arm) -> str:
    return arm.label if arm.load == (0, 1) else f"{arm.label} at {load_words(arm.concurrency, arm.request_rate)}"


def _told_apart(arms: Sequence[Arm], notes: list[str]) -> list[Arm]:
    seen: Counter[tuple[object, ...]] = Counter()
    distinct = []
    for arm in arms:
        key = (_group(arm), arm.label, arm.load)
        seen[key] += 1
        if seen[key] > 1:
            label = f"{arm.label} ({seen[key]})"
            notes.append(f"the label {arm.label} is repeated: the one in {arm.source} is shown as {label}")
            arm = replace(arm, label=label)
        distinct.append(arm)
    return distinct


def _base_label(arms: Sequence[Arm], wanted: str | None) -> str:
    labels = [arm.label for arm in arms]
    looks_float = filter(is_float_label, labels)
    is_float = next((arm.label for arm in arms if arm.is_float), None)
    return (wanted and find_label(wanted, labels)) or is_float or next(looks_float, labels[0])


def _compare(rows: Sequence[Compared], notes: list[str]) -> None:
    bases = {row.arm.load: row for row in rows if row.arm.label == row.base}
    base_score = next(iter(bases.values())).score
    for row in rows:
        arm, base = row.arm, bases.get(row.arm.load)
        if not arm.is_timed:
            pass
        elif base is None or not base.arm.is_timed:
            searched = f"every {'rate' if arm.request_rate else 'concurrency'} of the others' searches"
            where = searched if arm.limits else load_words(arm.concurrency, arm.request_rate)
            notes.append(f"{row.base} was not run at {where}, so there is no speed-up there")
        elif base is not row and (unknown := [one.label for one in (arm, base.arm) if one.has_unknown_length]):
            cause = f"replies of {unknown[0]} were uncounted, and may have ended early or run on"
            notes.append(f"{_named(arm)} has no speed-up, since {cause}")
        elif differences := _differences(arm, base.arm):
            notes.append(f"{_named(arm)} has no speed-up, since {differences} for {row.base}")
        elif (time := arm.times["e2e_p50_ms"]) and (base_time := base.arm.times["e2e_p50_ms"]):
            row.speedup = base_time / time

        if arm.label == row.base or not row.score:
            continue
        if not base_score:
            notes.append(f"{row.base} has no accuracy, so there is no difference from it")
        elif row.score.has_other_inputs_than(base_score):
            notes.append(f"{arm.label} and {row.base} were scored on other texts, windows or tokenizers: no difference")
        elif not row.score.is_comparable(base_score):
            notes.append(f"{arm.label} has {row.score.metric} and {row.base} has {base_score.metric}: no difference")
        else:
            row.difference = row.score.value - base_score.value
            may_be_perplexity = row.score.is_perplexity or row.score.metric == BARE
            if may_be_perplexity and not row.score.is_share and base_score.value > 0:
                row.relative_difference = row.difference / base_score.value
            row.is_within_error = row.score.is_within_error_of(base_score)


def _differences(arm: Arm, base: Arm) -> str | None:
    if arm.workload != base.workload:
        return f"the workloads are different: {arm.workload or 'the usual'} against {base.workload or 'the usual'}"
    found = []
    for side, name in enumerate(("input", "output")):
        asked, base_asked = arm.lengths[side], base.lengths[side]
        came, base_came = arm.counted[side] or asked, base.counted[side] or base_asked
        if asked and base_asked and asked != base_asked:
            found.append(f"{asked:g} {name} tokens against {base_asked:g}")
        elif came and base_came and abs(came - base_came) > SAME_LENGTH[side] * base_came:
            found.append(f"{came:g} {name} tokens counted against {base_came:g}")
    return f"the lengths are different: {', '.join(found)}" if found else None


def _gsm8k(arm: Arm) -> str:
    engine = ENGINES.get(arm.engine, ENGINES["openai"])
    return engine.gsm8k.format(port=arm.port or engine.port, model=shlex.quote(arm.model or "MODEL"))
