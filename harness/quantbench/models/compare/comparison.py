"""Each arm against its base arm: speed, accuracy and capacity, all against the same one."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.errors import InputError
from quantbench.models.capacity.plan import Plan, PlanRow
from quantbench.models.compare.arm import MODEL, SAME_LENGTH, SERVING, Arm
from quantbench.models.compare.inputs import ReportFiles
from quantbench.models.compare.scores import BARE, Score
from quantbench.models.compare.ties import find_label, tie_plan_rows, tie_scores
from quantbench.models.latency.engines import ENGINES
from quantbench.models.latency.search import highest_within

_FLOAT_LABEL = re.compile(r"(?i)(.*[\W_])?(bf16|fp?16|fp?32|b?float(16|32)?|base(line)?)")
_QUANTIZED_LABEL = re.compile(r"(?i)fp[48]|int[48]|q\d|awq|gptq")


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

    row: Compared  # at the highest concurrency that was within them, or else at the lowest
    clients: int
    is_lower_bound: bool  # no concurrency was past them, but for one at which the client itself was too busy


@dataclass
class ArmComparison:
    rows: list[Compared]
    plan: Plan | None
    notes: list[str]
    commands: dict[str, str]  # a label without an accuracy -> how to measure it

    @property
    def sustained(self) -> dict[str, Sustained]:
        """By label. Of an arm that was held to several limits, the first."""
        found = {}
        for label in dict.fromkeys(row.arm.label for row in self.rows if row.arm.limits):
            rows = [row for row in self.rows if row.arm.limits and row.arm.label == label]
            levels = {row.arm.concurrency or 1: row for row in rows if row.arm.limits == rows[0].arm.limits}
            within, past = highest_within({level: row.arm.is_within_limits for level, row in levels.items()})
            is_lower_bound = past is None or (within > 0 and levels[past].arm.is_client_bound)
            found[label] = Sustained(levels.get(within, rows[0]), within, is_lower_bound)
        return found


def compare_arms(
    inputs: ReportFiles,
    base: str | None = None,
    accuracies: Sequence[str] = (),
    plan_rows: Sequence[str] = (),
    task: str | None = None,
) -> ArmComparison:
    if not inputs.arms:
        raise InputError("there is no arm to report: give what `quantbench latency --save` wrote, or rows of your own")
    notes = list(inputs.notes)
    inputs = replace(inputs, arms=_told_apart(inputs.arms, notes))
    labels = dict.fromkeys(arm.label for arm in inputs.arms)
    if base is not None and not find_label(base, labels):
        raise InputError(f"--base {base!r} is no label: choose from {', '.join(labels)}")
    scores = tie_scores(inputs, accuracies, task, notes)
    capacities = tie_plan_rows(inputs.plan, inputs.arms, plan_rows, notes)

    groups: dict[tuple[str, ...], list[Arm]] = defaultdict(list)
    for arm in sorted(inputs.arms, key=lambda arm: (arm.kind == MODEL, arm.concurrency or 1)):
        groups[_group(arm)].append(arm)
    rows = []
    for key, arms in groups.items():
        chosen = _base_label([arm for arm in inputs.arms if _group(arm) == key], base)
        for arm in sorted(arms, key=lambda arm: (arm.concurrency or 1, arm.label != chosen)):
            is_served = arm.kind == SERVING
            score = scores.get(arm.label) if is_served or len(groups) == 1 else None
            rows.append(Compared(arm, chosen, score or arm.score, capacities.get(arm.label) if is_served else None))
        _compare(rows[-len(arms) :], notes)

    if scores and len(groups) > 1 and all(arm.kind == MODEL for arm in inputs.arms):
        notes.append("--accuracy is not used, since a label names a variant of several runs: report one at a time")
    for arm in inputs.arms:
        notes += [f"{_named(arm)}: {caveat}" for caveat in arm.caveats]
    commands = {row.arm.label: _gsm8k(row.arm) for row in rows if row.arm.kind == SERVING and not row.score}
    return ArmComparison(rows, inputs.plan, list(dict.fromkeys(notes)), commands)


def _group(arm: Arm) -> tuple[str, ...]:
    """Arms of one group share a base. A whole model's is the float model that was measured with it."""
    return (MODEL, arm.model, arm.engine, arm.source) if arm.kind == MODEL else (SERVING,)


def _named(arm: Arm) -> str:
    return arm.label if (arm.concurrency or 1) == 1 else f"{arm.label} at concurrency {arm.concurrency}"


def _told_apart(arms: Sequence[Arm], notes: list[str]) -> list[Arm]:
    seen: Counter[tuple[object, ...]] = Counter()
    distinct = []
    for arm in arms:
        key = (_group(arm), arm.label, arm.concurrency or 1)
        seen[key] += 1
        if seen[key] > 1:
            label = f"{arm.label} ({seen[key]})"
            notes.append(f"the label {arm.label} is repeated: the one in {arm.source} is shown as {label}")
            arm = replace(arm, label=label)
        distinct.append(arm)
    return distinct


def _base_label(arms: Sequence[Arm], wanted: str | None) -> str:
    labels = [arm.label for arm in arms]
    looks_float = (label for label in labels if _FLOAT_LABEL.fullmatch(label) and not _QUANTIZED_LABEL.search(label))
    is_float = next((arm.label for arm in arms if arm.is_float), None)
    return (wanted and find_label(wanted, labels)) or is_float or next(looks_float, labels[0])


def _compare(rows: Sequence[Compared], notes: list[str]) -> None:
    bases = {row.arm.concurrency or 1: row for row in rows if row.arm.label == row.base}
    base_score = next(iter(bases.values())).score
    for row in rows:
        arm, base = row.arm, bases.get(row.arm.concurrency or 1)
        if base is None:
            where = "every concurrency of the others' searches" if arm.limits else f"concurrency {arm.concurrency or 1}"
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
        return f"the workloads are different: {arm.workload} against {base.workload}"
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
