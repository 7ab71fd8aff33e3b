"""An open loop: requests come at random times, whether or not the earlier ones have ended."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from quantbench.errors import InputError
from quantbench.models.latency.metrics import first_token
from quantbench.models.latency.stream import Reply
from quantbench.models.options import listed

MIN_RATE, MAX_RATE = 0.001, 1024  # requests a second

_SECONDS, _LEAST_REQUESTS = 30, 20  # of a rate whose count of requests is not given
_GROWING = 0.05  # seconds of TTFT for each second of load, which is a load 5% over what the server finishes
_LEAST_FOR_A_TREND = 8
_LATE_SHARE, _LATE_SECONDS = 0.05, 0.25  # of the whole load; and the least that counts

Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class Arrivals:
    rate: float
    requests: int
    seed: int

    def times(self) -> list[float]:
        """Seconds from the start. As in `vllm bench serve`, Poisson's gaps are scaled to the exact mean rate."""
        draw = random.Random(self.seed)
        times = list(accumulate(draw.expovariate(1) for _ in range(self.requests)))
        return [time / times[-1] * self.requests / self.rate for time in times]


def usual_requests(rate: float) -> int:
    return max(math.ceil(rate * _SECONDS), _LEAST_REQUESTS)


def parse_rates(given: list[str]) -> tuple[float, ...]:
    rates = []
    for word in listed("--request-rate", given):
        try:
            rates.append(float(word))
        except ValueError:
            rates.append(math.nan)
        if not (MIN_RATE <= rates[-1] <= MAX_RATE or rates[-1] == math.inf):
            raise InputError(f"--request-rate cannot be {word!r}: use numbers from {MIN_RATE} to {MAX_RATE}, or inf")
    return tuple(dict.fromkeys(rates))


def most_in_flight(replies: Sequence[Reply]) -> int:
    changes = sorted([(reply.sent, 1) for reply in replies] + [(reply.arrivals[-1], -1) for reply in replies])
    return max(accumulate(change for _, change in changes))


def load_metrics(replies: Sequence[Reply], arrivals: Arrivals) -> dict[str, float | None]:
    """What tells whether the rate was really sent, and really borne."""
    late = np.array([reply.sent - reply.due for reply in replies])
    return {
        "load_s": arrivals.requests / arrivals.rate,
        "late_p90_ms": float(np.percentile(late - late.min(), 90)) * 1e3,  # the least is the time to connect
        "ttft_growth": _ttft_growth(replies),
    }


def _ttft_growth(replies: Sequence[Reply]) -> float:
    """The slope of TTFT against the time of sending. 0 unless it is three standard errors above that."""
    if len(replies) < _LEAST_FOR_A_TREND:
        return 0.0
    due = np.array([reply.due for reply in replies])
    waits = [reply.arrivals[first_token(reply)] - reply.sent for reply in replies]
    (slope, _), covariance = np.polyfit(due - due.min(), waits, 1, cov=True)
    return float(slope) if slope > 3 * math.sqrt(covariance[0, 0]) else 0.0


def is_falling_behind(metrics: Metrics) -> bool:
    """Its queue grows, so a longer load would pass any limit."""
    return (metrics.get("ttft_growth") or 0) > _GROWING


def was_sent_late(metrics: Metrics) -> bool:
    return (metrics.get("late_p90_ms") or 0) / 1e3 > max(_LATE_SHARE * (metrics.get("load_s") or 0), _LATE_SECONDS)


def was_brief(metrics: Metrics) -> bool:
    """Over before the server was as full as that rate would keep it."""
    return (metrics.get("load_s") or math.inf) < 2 * (metrics.get("e2e_p50_ms") or 0) / 1e3


def load_warnings(metrics: Metrics) -> list[str]:
    warnings = []
    if is_falling_behind(metrics):
        growth = (metrics["ttft_growth"] or 0) * 1e3
        warnings.append(f"the server fell behind: each second of load added {growth:.0f} ms to TTFT")
    if was_sent_late(metrics):
        warnings.append(f"a tenth of the requests left over {metrics['late_p90_ms']:.0f} ms late, below the rate")
    if was_brief(metrics):
        warnings.append("the load was over in the time of two replies, so a longer one may be slower: raise --iters")
    return warnings
