"""From the ratios of paired turns to an interval and a verdict. Ratios are logarithms until they leave this file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import special

from quantbench.results.verdict import Outcome, Verdict

CONFIDENCE = 0.95
LEAST_PAIRS = 10
_TRIM = 0.2  # of each end: a turn that was interrupted says nothing about the kernel


@dataclass(frozen=True)
class RatioInterval:
    ratio: float
    low: float
    high: float
    error: float  # the standard error, as a share of the ratio
    freedom: int


def estimate_ratio(log_ratios: Sequence[float]) -> RatioInterval:
    """The trimmed mean, with Yuen's interval."""
    ordered, count = np.sort(log_ratios), len(log_ratios)
    kept = ordered[int(_TRIM * count) : count - int(_TRIM * count)]
    winsorized = ordered.clip(kept[0], kept[-1])
    mean, error = float(kept.mean()), math.sqrt(count * winsorized.var() / (len(kept) * (len(kept) - 1)))
    reach = _reach(error, len(kept) - 1, cases=1)
    return RatioInterval(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach), error, len(kept) - 1)


def _reach(error: float, freedom: int, cases: int) -> float:
    return error * float(special.stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / cases))


@dataclass(frozen=True)
class DecisionRule:
    cases: int
    least_effect: float

    def leaning(self, log_ratios: Sequence[float]) -> Outcome:
        estimate, effect = estimate_ratio(log_ratios), math.log1p(self.least_effect)
        size = abs(math.log(estimate.ratio))
        # Any one case can raise an alarm, so for that the interval is widened by their number (Bonferroni).
        if size >= effect and size - _reach(estimate.error, estimate.freedom, self.cases) >= effect / 2:
            return "slower" if estimate.ratio > 1 else "faster"
        return "same" if size + _reach(estimate.error, estimate.freedom, 1) < effect else "inconclusive"

    def verdict(self, rounds: Sequence[Sequence[float]]) -> Verdict:
        """Each round has new processes. One process can be a few percent off for life, so a change needs two."""
        pooled = list(chain(*rounds))
        outcome = self.leaning(pooled)
        if outcome in ("slower", "faster"):
            power = 2 if outcome == "slower" else -2
            if sum(estimate_ratio(turns).ratio ** power >= 1 + self.least_effect for turns in rounds) < 2:
                outcome = "inconclusive"
        estimate = estimate_ratio(pooled)
        return Verdict(outcome, estimate.ratio, low=estimate.low, high=estimate.high)
