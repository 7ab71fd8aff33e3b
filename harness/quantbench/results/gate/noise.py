"""How much a case's time moves between runs, and how much of that the machine's state explains.

All times are logarithms here, so differences are ratios. docs/run-the-suite/baselines.md gives the method in words.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantbench.results.levelling import MOST_CORRECTION
from quantbench.results.record import Record

# How a kernel's time follows each yardstick's, until its history says otherwise, and how far off that guess may be.
_USUAL_RESPONSE = {"vector": 0.45, "scalar": 0.35, "memory": 0.2}
_MEMORY_BOUND_RESPONSE = {"vector": 0.05, "scalar": 0.05, "memory": 0.9}
_MEMORY_BOUND_SHARE = 0.6  # of the bandwidth. Below it, the two responses are mixed
_RESPONSE_DOUBT = 0.1
_LASTING_DOUBT = 0.8  # the share of it that no history removes, since no response is quite linear
_WELL_KNOWN = 0.25  # a state, once this share of the runs were in one like it
_RIDGE = 0.03
_LASTING_NOISE = 0.03  # the most that one process is taken to differ from the next, on a CPU

# Both from an H100: docs/run-the-suite/baselines.md has the figures.
_GPU_NOISE = 0.006
_PLACEMENT_NOISE = 0.04  # with one copy

_STEPS_TO_LEARN = 4  # from here on, the guess at the noise plays no part
_STEPS_FROM_OTHER_CASES = 12
_OUTLIER = 3.0
_MOST_POOLED, _AGREEMENT = 6, 2.5
_MAD_TO_DEVIATION = 1.4826
_MEDIAN_INEFFICIENCY = math.pi / 2  # the variance of a median over that of a mean, at worst


@dataclass(frozen=True)
class Observation:
    """What the gate needs of one run of one case."""

    level: float
    state: dict[str, float]  # the yardsticks
    spread: float  # of single samples
    error: float  # of their median
    waited: float  # the share of its time for which another process had the core
    outcome: str  # what the gate said of it then
    attempts: int  # of which it is the middle one
    bandwidth_share: float

    @classmethod
    def of(cls, record: Record) -> "Observation":
        stats, state = record.stats, record.state
        spread = stats.iqr / stats.median / 1.349
        error = 1.2533 * spread / math.sqrt(stats.rounds)
        return cls(
            level=math.log(stats.median),
            state={name: math.log(seconds) for name, seconds in (state.yardsticks or {}).items()},
            spread=spread,
            # Scatter that comes from a change of state midway is corrected for, and so no doubt.
            error=error if state.levelled_noise is None else min(error, state.levelled_noise),
            waited=state.waited_in_samples,
            outcome=record.verdict.outcome if record.verdict else "",
            attempts=state.attempts or 1,
            bandwidth_share=record.kernel.bandwidth_share
            if record.kernel and "memory" in (state.yardsticks or {})
            else 0.0,
        )

    def change_of_state(self, earlier: "Observation") -> list[float]:
        shared = self.state.keys() & earlier.state.keys()
        return [self.state[name] - earlier.state[name] if name in shared else 0 for name in _USUAL_RESPONSE]


@dataclass(frozen=True)
class Change:
    size: float  # with the machine's share taken out
    machine: float
    deviation: float  # of `size`, when nothing has changed


class Series:
    """One case's runs, oldest first. It learns from the steps between neighbours, which drift hardly affects."""

    def __init__(self, observations: Sequence[Observation], accepted: int, guess: float) -> None:
        self.observations, self._accepted, self._guess = observations, accepted, guess
        # The step into an accepted run may be deliberate.
        steps = [(observations[i - 1], observations[i]) for i in range(1, len(observations)) if i != accepted]
        # A regression and its repair are no noise. A case that keeps changing its verdict is noisy.
        unflagged = [(a, b) for a, b in steps if _flag(a) == _flag(b)]
        steps = unflagged if len(steps) - len(unflagged) <= 2 else steps
        self.steps = len(steps)
        self._times = np.array([b.level - a.level for a, b in steps])
        self._states = np.array([b.change_of_state(a) for a, b in steps]).reshape(-1, len(_USUAL_RESPONSE))

    @cached_property
    def _fit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The response to each yardstick, what is left of the doubt about it, and each step's unexplained part."""
        states, usual = self._states, _expected_response(self.observations)  # [steps, 3], [3]
        excess = self._times - states @ usual
        residuals = excess
        for _ in range(5):
            weights = 1 / (1 + (residuals / (_OUTLIER * self._scale(residuals))) ** 2) ** 2
            inverse = np.linalg.inv((states.T * weights) @ states + _RIDGE * np.eye(len(usual)))
            shift = inverse @ (states.T * weights) @ excess
            residuals = excess - states @ shift
        # As if each step had been left out of the fit, or a short history would look quieter than it is.
        leverage = np.einsum("si,ij,sj->s", states, inverse, states) * weights
        return usual + shift, _RIDGE * inverse, residuals / (1 - leverage)

    def _scale(self, residuals: np.ndarray) -> float:
        if len(residuals) <= _STEPS_TO_LEARN:
            return self._guess
        return max(_MAD_TO_DEVIATION * float(np.median(np.abs(residuals))), 1e-4)

    @cached_property
    def variance(self) -> float:
        """Of one step, with real changes clipped."""
        residuals = self._fit[2]
        return float(np.mean(np.minimum(np.abs(residuals), _OUTLIER * self._scale(residuals)) ** 2))

    def since(self, earlier: Observation, now: Observation) -> float:
        return now.level - earlier.level - self._machine(np.array(now.change_of_state(earlier)))

    def ratios_to_first(self) -> list[float]:
        """Of each run's time, with the machine's state taken out."""
        first = self.observations[0]
        states = np.array([observation.change_of_state(first) for observation in self.observations])
        machine = np.clip(states @ self._fit[0], -MOST_CORRECTION, MOST_CORRECTION)
        levels = np.array([observation.level for observation in self.observations])
        return np.exp(levels - first.level - machine).tolist()

    def change(self, now: Observation, typical_variance: float) -> Change:
        """From the accepted run. `typical_variance` is that of the other cases measured in the same way."""
        variance = self._guess**2
        if self.steps:
            shared = _mix(self.variance, self.steps, typical_variance, _STEPS_FROM_OTHER_CASES)
            shared = max(shared, self.variance - typical_variance)  # a case far noisier than the others is its own
            variance = _mix(shared, self.steps, variance, max(0, _STEPS_TO_LEARN - self.steps))
        anchors = self._anchors(math.sqrt(variance))
        state = np.mean([now.change_of_state(anchor) for anchor in anchors], axis=0)
        machine = self._machine(state)
        of_anchors = statistics.fmean(max(variance / 2, anchor.error**2) for anchor in anchors) / len(anchors)
        between_runs = _of_middle_attempt(max(variance / 2, now.error**2), now) + of_anchors
        # Neighbours differ, and the yardsticks follow none exactly: the busier the machine, the larger the doubt.
        load = np.array(now.change_of_state(min(anchors, key=lambda anchor: sum(anchor.state.values()))))
        misfit = _LASTING_DOUBT * min(max(state @ state, load @ load), self._novelty(now))
        unseen_state = _RESPONSE_DOUBT**2 * float(state @ self._fit[1] @ state + misfit)
        size = now.level - statistics.fmean(anchor.level for anchor in anchors) - machine
        return Change(size, machine, math.sqrt(between_runs + unseen_state))

    def _novelty(self, now: Observation) -> float:
        """Its squared distance from the states that the history knows well, whose misfit is in the noise already."""
        if self.steps < _STEPS_TO_LEARN:
            return math.inf
        distances = np.square([now.change_of_state(earlier) for earlier in self.observations]).sum(axis=1)
        return float(np.quantile(distances, _WELL_KNOWN))

    def _machine(self, state: np.ndarray) -> float:
        return float(np.clip(state @ self._fit[0], -MOST_CORRECTION, MOST_CORRECTION))

    def _anchors(self, deviation: float) -> list[Observation]:
        """The accepted run, and its neighbours that agree with it: they average out its luck, and cannot drift off."""
        accepted = self.observations[self._accepted]
        if self.steps < _STEPS_TO_LEARN:
            return [accepted]
        nearest = sorted(range(len(self.observations)), key=lambda i: abs(i - self._accepted))[: _MOST_POOLED + 1]
        neighbours = (self.observations[i] for i in nearest)
        return [neighbour for neighbour in neighbours if abs(self.since(accepted, neighbour)) <= _AGREEMENT * deviation]


def _of_middle_attempt(variance: float, observation: Observation) -> float:
    """A shared CPU changes within seconds, so attempts average out its noise. What comes with the process stays."""
    passing = max(0.0, variance - _LASTING_NOISE**2) if observation.state else 0.0
    return variance - passing * max(0.0, 1 - _MEDIAN_INEFFICIENCY / observation.attempts)


def _expected_response(observations: Sequence[Observation]) -> np.ndarray:
    by_memory = min(
        statistics.median(observation.bandwidth_share for observation in observations) / _MEMORY_BOUND_SHARE, 1.0
    )
    usual, memory_bound = (np.array(list(response.values())) for response in (_USUAL_RESPONSE, _MEMORY_BOUND_RESPONSE))
    return (1 - by_memory) * usual + by_memory * memory_bound


def typical_variance(series: Sequence[Series]) -> float:
    variances = np.array([case.variance for case in series if case.steps])
    return float(np.minimum(variances, _OUTLIER**2 * np.median(variances)).mean()) if len(variances) else 0.0


def guess_noise(observations: Sequence[Observation], timer: str | None) -> float:
    """Between two runs, for a case with no history, from the accepted run's cases that were timed like it."""
    if timer == "cpu" and any(observation.state for observation in observations):
        least = 0.005  # the samples visit many copies of the weights, so they show what placement does
    elif timer == "cuda-graph":
        least = _GPU_NOISE
    elif timer == "cuda-eager":
        least = 0.02  # the host's speed counts too
    else:
        return 0.15  # no yardstick ran between the samples
    return min(max(1.5 * statistics.median(observation.spread for observation in observations), least), 0.055)


def placement_noise(record: Record) -> float:
    """What is added on a GPU when other cases ran before it, so that its copies lie elsewhere in memory."""
    is_on_gpu = str(record.conditions.timer).startswith("cuda-")
    return _PLACEMENT_NOISE / (record.kernel.copies or 1) if is_on_gpu and record.kernel else 0.0


def deviations_to_fail(cases: int, steps: int) -> float:
    """So that 1 unchanged run in 50 has a false alarm in any case."""
    from scipy.special import stdtrit  # here, since a run that compares nothing need not wait for it

    freedom = steps * min(cases, 8) + 15 * max(0, _STEPS_TO_LEARN - steps)
    return float(stdtrit(freedom, 1 - 0.02 / cases))


def _mix(first: float, first_weight: int, second: float, second_weight: int) -> float:
    return (first * first_weight + second * second_weight) / (first_weight + second_weight)


def _flag(observation: Observation) -> str:
    return observation.outcome if observation.outcome in ("slower", "faster") else ""
