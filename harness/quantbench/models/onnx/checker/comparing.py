"""How far a model's outputs are from those expected, and whether that is within the limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from . import InputError
from .limits import DEFAULT_THRESHOLD
from .session import Arrays
from .vectors import VectorCase

_ROUNDING = 0.02  # of a sum of probabilities that were typed with two digits
_WITH_CLASSES = ("logits", "probabilities")


@dataclass
class OutputComparison:
    """`accuracy` has the figures that apply. Its "error" is the worst case's: the probability error of an output of
    logits or probabilities, the share that changed of an output of integers, and the relative error of any other."""

    accuracy: dict[str, int | float] = field(default_factory=dict)  # counts stay whole
    kinds: dict[str, str] = field(default_factory=dict)  # output -> logits, probabilities, labels or values
    predictions: int = 0  # rows of probabilities, and labels
    fewest_classes: int | None = None
    changed: list[str] = field(default_factory=list)  # the names of cases
    crossed: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # NaN, infinity or another shape


class _Expected(NamedTuple):
    values: np.ndarray
    is_final: bool = False  # probabilities after any temperature, rather than the raw output


def breaches(comparison: OutputComparison, limits: Mapping[str, float]) -> list[str]:
    if comparison.broken:
        return [f"NaN, infinity or another shape in {len(comparison.broken)} of the cases"]
    return [
        f"{name.replace('_', ' ')} {comparison.accuracy[name]:.4g} is over {limit:g}"
        for name, limit in limits.items()
        if comparison.accuracy.get(name, 0) > limit
    ]


def compare(
    cases: list[VectorCase],
    results: list[Arrays],
    temperature: float | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    logits: str | None = None,
) -> OutputComparison:
    main = _main_output(results[0], logits)
    logits = main if any(case.logits is not None for case in cases) else logits
    expectations = [_expectations(case, main) for case in cases]
    comparison = OutputComparison()
    for name in dict.fromkeys(name for expected in expectations for name in expected):
        if name not in results[0]:
            raise InputError(f"the model has no output {name!r}: compare models that have the same outputs")
        pairs = [
            (expected[name], got[name]) for expected, got in zip(expectations, results, strict=True) if name in expected
        ]
        has_temperature = name == main and bool(temperature)
        comparison.kinds[name] = _kind(name, pairs, is_logits=name == logits, has_temperature=has_temperature)
    if (temperature or logits) and comparison.kinds.get(main) not in _WITH_CLASSES:
        raise InputError(f"{main} has no classes along its last axis: drop --temperature and --logits")

    scores = []
    for case, expected, result in zip(cases, expectations, results, strict=True):
        own = [
            _score(result[name], *expected[name], comparison.kinds[name], temperature or 1.0, threshold)
            for name in expected
            if result[name].size or expected[name].values.size
        ]
        if not own:
            raise InputError(f"case {case.name} has only empty outputs, so nothing was compared: remove it")
        has_nan = any(np.isnan(output).any() for output in result.values())  # even where nothing is expected
        if has_nan or not all(math.isfinite(value) for score in own for value in score.values()):
            comparison.broken.append(case.name)
            continue
        scores.append(merged := _merged(own))
        if merged.get("argmax_changes"):
            comparison.changed.append(case.name)
        if merged.get("threshold_crossings"):
            comparison.crossed.append(case.name)
    if not comparison.broken:  # figures from the other cases would flatter
        total = comparison.accuracy = _merged(scores)
        total["mean_error"] = float(np.mean([score["error"] for score in scores]))
        comparison.predictions = int(total.pop("predictions", 0))
        if comparison.predictions:
            total["top1_agreement"] = 1 - total["argmax_changes"] / comparison.predictions
    classes = [results[0][name].shape[-1] for name, kind in comparison.kinds.items() if kind in _WITH_CLASSES]
    comparison.fewest_classes = min(classes, default=None)
    return comparison


def _main_output(result: Arrays, named: str | None) -> str:
    if named is not None and named not in result:
        raise InputError(f"the model has no output {named!r}: choose from {', '.join(result)}")
    return named or min(
        result, key=lambda n: ("logit" not in n.lower(), "prob" not in n.lower(), result[n].dtype.kind != "f")
    )


def _expectations(case: VectorCase, main: str) -> dict[str, _Expected]:
    expected = {name: _Expected(array) for name, array in case.outputs.items()}
    if case.logits is not None:
        expected[main] = _Expected(case.logits)
    if case.unnamed is not None:
        expected[main] = _Expected(case.unnamed, _is_distribution(case.unnamed))
    if case.probabilities is not None:
        if np.isfinite(case.probabilities).all() and not _is_distribution(case.probabilities):
            raise InputError(f'the probabilities of case {case.name} do not sum to 1: put other values in "outputs"')
        expected[main] = _Expected(case.probabilities, is_final=True)
    if not expected:
        raise InputError(f'case {case.name} expects nothing: add "probabilities" or "outputs", or pass --reference')
    for name, (array, is_final) in expected.items():
        if not (np.isfinite(array) | (np.isneginf(array) & (not is_final))).all():  # a logit may be masked
            raise InputError(f"NaN or infinity is expected of {name} in case {case.name}: use other --vectors")
    return expected


def _is_distribution(array: np.ndarray) -> bool:
    has_classes = array.ndim > 0 and array.shape[-1] > 1 and array.size > 0
    return bool(has_classes and array.min() >= 0 and np.abs(array.sum(-1, np.float64) - 1).max() <= _ROUNDING)


def _kind(name: str, pairs: list[tuple[_Expected, np.ndarray]], is_logits: bool, has_temperature: bool) -> str:
    _, first = pairs[0]
    if first.dtype.kind != "f":
        return "labels"
    if first.ndim == 0 or first.shape[-1] < 2:  # a softmax over one class is always 1, and would always pass
        return "values"
    if is_logits or "logit" in name.lower():
        return "logits"
    if all(_is_distribution(got if is_final else expected) for (expected, is_final), got in pairs):
        return "probabilities"
    return "logits" if has_temperature or any(expected.is_final for expected, _ in pairs) else "values"


def _score(
    got: np.ndarray, expected: np.ndarray, is_final: bool, kind: str, temperature: float, threshold: float
) -> dict[str, float]:
    if got.squeeze().shape != expected.squeeze().shape:
        return {"error": math.nan}
    expected = expected.reshape(got.shape)
    if kind == "labels":
        changes = int((got != expected).sum())
        return {"error": changes / got.size, "argmax_changes": changes, "predictions": got.size}

    got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        kept = ~(np.isneginf(got) & np.isneginf(expected))  # logits that both mask
        relative = float(np.linalg.norm(got[kept] - expected[kept]) / max(float(np.linalg.norm(expected[kept])), 1e-30))
        if kind == "values":
            return {"error": relative, "relative_error": relative}
        got = _probabilities(got, kind, temperature)
        expected = expected if is_final else _probabilities(expected, kind, temperature)
    error, top = float(np.abs(got - expected).max()), expected.max(-1)
    chosen = np.take_along_axis(expected, got.argmax(-1)[..., None], -1)[..., 0]
    return {
        "error": error,
        "max_probability_error": error,
        "argmax_changes": int((chosen < top).sum()),  # either side of an exact tie is right
        "threshold_crossings": int(((got.max(-1) >= threshold) != (top >= threshold)).sum()),
        "predictions": top.size,
    } | ({} if is_final else {"relative_error": relative})


def _probabilities(output: np.ndarray, kind: str, temperature: float) -> np.ndarray:
    if kind == "probabilities" and temperature == 1:
        return output
    logits = output if kind == "logits" else np.log(output)
    weights = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
    return weights / weights.sum(-1, keepdims=True)


def _merged(scores: list[dict[str, float]]) -> dict[str, float]:
    """The largest of each error, and the sum of each count."""
    names = dict.fromkeys(name for score in scores for name in score)
    found = {name: [score[name] for score in scores if name in score] for name in names}
    return {name: max(values) if name.endswith("error") else sum(values) for name, values in found.items()}
