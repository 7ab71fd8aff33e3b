"""Accuracies, wherever they were measured, and their sampling error."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from quantbench.errors import InputError
from quantbench.models.choose.result import Choice, Row
from quantbench.models.perplexity.result import ServedPerplexity
from quantbench.phrases import printable
from quantbench.results.details import ModelResult

TYPED = "as given"
BARE = "a number without a unit"
PREDICTED = "predicted perplexity"

_OPTION = "--accuracy"
_MOST_SAMPLES = 10**9
_PAST_USUAL_PERPLEXITIES = 50
_AGREEMENT = "top1_agreement"
_MODEL_METRICS = ("perplexity", "max_probability_error", "relative_error", _AGREEMENT)
_SHARES = re.compile(r"(^|_)(acc|em|pass)([_@]|$)|exact_match")  # means of ones and zeros


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    source: str
    is_share: bool = True  # of questions answered rightly, from 0 to 1
    samples: int | None = None
    inputs_sha256: str | None = None  # of what it was measured on
    window_losses: tuple[float, ...] = ()  # of a server's perplexity

    @property
    def is_perplexity(self) -> bool:
        return "perplexity" in self.metric

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """Wilson's, at 95%."""
        if not (self.is_share and self.samples):
            return None
        from scipy.stats import binomtest  # here, since it takes a second to import

        low, high = binomtest(round(self.value * self.samples), self.samples).proportion_ci(method="wilson")
        return float(low), float(high)

    def has_other_inputs_than(self, other: "Score") -> bool:
        return bool(self.inputs_sha256 and other.inputs_sha256) and self.inputs_sha256 != other.inputs_sha256

    def is_comparable(self, other: "Score") -> bool:
        """A value that the user typed is taken to be of the same task as the other."""
        metrics = {self.metric, other.metric}
        if self.has_other_inputs_than(other):
            return False
        if any(score.source == _OPTION and not score.is_share for score in (self, other)):
            return all(score.is_perplexity or score.metric == BARE for score in (self, other))
        return len(metrics) == 1 or (TYPED in metrics and _AGREEMENT not in metrics and self.is_share == other.is_share)

    def is_within_error_of(self, other: "Score") -> bool | None:
        """Whether the 95% interval of the difference holds 0: Newcombe's, or Student's. None if that cannot be told."""
        if len(self.window_losses) == len(other.window_losses) > 1:
            from scipy.stats import t

            changes = [own - base for own, base in zip(self.window_losses, other.window_losses, strict=True)]
            return abs(fmean(changes)) <= float(t.ppf(0.975, len(changes) - 1)) * stdev(changes) / len(changes) ** 0.5
        low, high = sorted((self, other), key=lambda score: score.value)
        if not (low.interval and high.interval) or self.metric == _AGREEMENT:  # the float model's 100% is no sample
            return None
        return high.value - low.value <= math.hypot(high.value - high.interval[0], low.interval[1] - low.value)


def is_bare(text: str) -> bool:
    """16.5 may be a percentage or a perplexity."""
    return bool(re.fullmatch(r"\d{1,9}(\.\d+)?", text)) and float(text) > 1


def bare_scores(texts: Mapping[str, str], others: Collection[Score], notes: list[str]) -> dict[str, Score]:
    """Percentages, unless they look like perplexities and no other score is a share. Those are shown as typed."""
    if texts and (any("." in text for text in texts.values()) or any(score.is_perplexity for score in others)):
        least = min(texts.values(), key=float)
        if float(least) < _PAST_USUAL_PERPLEXITIES and not any(score.is_share for score in others):
            notes.append(f"{least} may be a percentage or a perplexity: write {least}% or ppl:{least} to say which")
            return {label: Score(BARE, float(text), _OPTION, is_share=False) for label, text in texts.items()}
        notes.append(f"{least} is taken as a percentage: write a perplexity as ppl:{least}")
    return {label: _share(float(text) / 100, text) for label, text in texts.items()}


def typed_score(text: str) -> Score | None:
    """0.78, 78 or 78%, each with an optional @1319 for the sample count; 1029/1319; or ppl:16.5. Else None."""
    match = re.fullmatch(r"(?i)(?:(?:ppl|perplexity) *[:=]? *)?(\d{1,9}(?:\.\d+)?) *(?:ppl)?", text.strip())
    if match and match[0] != match[1]:
        if float(match[1]) < 1:
            raise InputError(f"a perplexity cannot be {match[1]}: it is at least 1")
        return Score("perplexity", float(match[1]), _OPTION, is_share=False)
    if not (match := re.fullmatch(r"(-?[\d.]+) *(%)? *(?:([@/]) *(-?\d{1,12}))?", text.strip())):
        return None
    number, percent, separator, count = match.groups()
    samples = int(count) if count else None
    try:
        value = float(number)
    except ValueError:
        return None
    if samples is not None and not 0 < samples <= _MOST_SAMPLES:
        raise InputError(f"the accuracy {text} has {samples} samples: give a count from 1 to {_MOST_SAMPLES:,}")
    if samples and separator == "/" and not percent and value.is_integer():
        value /= samples
    elif separator == "/":
        raise InputError(
            f"the accuracy {text} is ambiguous: write RIGHT/ASKED as 1029/1319, or SHARE@ASKED as 0.78@1319"
        )
    elif percent or value > 1:
        value /= 100
    return _share(value, text, samples)


def _share(value: float, text: str, samples: int | None = None) -> Score:
    if not 0 <= value <= 1:
        raise InputError(f"the accuracy {text} is not between 0 and 100%: write it as 0.78, 78%, 1029/1319 or ppl:16.5")
    return Score(TYPED, value, _OPTION, samples=samples)


def model_score(result: ModelResult, source: str) -> Score | None:
    """The first of a whole model's measures that a reader would ask for."""
    metric = next((name for name in _MODEL_METRICS if _is_number(result.accuracy.get(name))), None)
    if metric is None:
        return None
    score = _measured(metric, result.accuracy[metric], source, metric == _AGREEMENT, _count(result.accuracy_samples))
    return replace(score, inputs_sha256=result.inputs_sha256)


def served_score(measured: ServedPerplexity) -> Score:
    digest, losses = measured.inputs_sha256, tuple(measured.window_losses)
    return Score("perplexity", measured.perplexity, "the server", False, measured.tokens, digest, losses)


def predicted_score(choice: Choice, row: Row) -> Score | None:
    if not row.cost:
        return None
    source = f"the row {row.name} of the choice for {choice.model}"
    return Score(PREDICTED, row.cost.perplexity, source, False, choice.tokens, choice.inputs_sha256)


def is_evaluation(content: Mapping[str, Any]) -> bool:
    return isinstance(content.get("results"), dict) or {"accuracy", "num_questions"} <= content.keys()


def evaluation_score(content: Mapping[str, Any], source: str, wanted: str | None) -> Score:
    """From lm-eval's results, or what vLLM's gsm8k_eval.py saves. `wanted` is TASK or TASK:METRIC."""
    try:
        if "results" not in content:
            return _measured("gsm8k (vLLM's)", content["accuracy"], source, True, _count(content["num_questions"]))
        task, _, metric = (wanted or "").partition(":")
        task = task or _main_task(content)
        if task not in content["results"]:
            tasks = printable(", ".join(content["results"]))[:300] or "no tasks"
            raise InputError(f"{source} has {tasks}: choose one with --task, or evaluate again")
        found = content["results"][task]
        metrics = [name for name in found if _is_number(found[name]) and not re.search("stderr|^sample", name)]
        chosen = next((name for name in metrics if metric in ("", name, *name.split(","))), None)
        if chosen is None:
            raise InputError(
                f"{source}: {task} has {', '.join(metrics) or 'no metric'}: choose with --task TASK:METRIC"
            )
        is_share = bool(_SHARES.search(chosen.partition(",")[0]))
        name = printable(f"{task} {chosen.removesuffix(',none')}")
        return _measured(name, found[chosen], source, is_share, _samples(content, task))
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{source} is not as lm-eval writes it: give its results_*.json") from None


def _main_task(content: Mapping[str, Any]) -> str:
    members = {task for tasks in content.get("group_subtasks", {}).values() for task in tasks}
    tasks = [task for task in content["results"] if task not in members]
    return tasks[0] if len(tasks) == 1 else "gsm8k"


def _samples(content: Mapping[str, Any], task: str) -> int | None:
    if members := content.get("group_subtasks", {}).get(task):
        counts = [_samples(content, member) for member in members]
        return sum(filter(None, counts)) if all(counts) else None
    counted = content.get("n-samples", {}).get(task, {}).get("effective")
    return _count(counted) or _count(content["results"].get(task, {}).get("sample_len"))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _count(value: Any) -> int | None:
    return int(value) if _is_number(value) and 1 <= value <= _MOST_SAMPLES else None


def _measured(metric: str, value: Any, source: str, is_share: bool, samples: int | None) -> Score:
    if not _is_number(value) or (is_share and not 0 <= value <= 1):
        raise InputError(f"{source}: {metric} is {value!r}, no share from 0 to 1: evaluate again")
    return Score(metric, value, source, is_share, samples)
