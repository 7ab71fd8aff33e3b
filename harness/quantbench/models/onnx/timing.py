"""Latency, with the models taking turns so that a change in the machine's speed reaches them all."""

from collections.abc import Sequence

from quantbench.models.onnx.checker.session import Arrays, Session
from quantbench.progress import tracked
from quantbench.runner.timing.stopwatch import time_lap

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 50
_SECONDS_PER_MODEL = 2.0


def time_in_turns(sessions: Sequence[Session], inputs: Arrays) -> list[list[float]]:
    """The samples of each, in seconds."""

    def one_round() -> list[float]:
        return [time_lap(session.run, inputs, threads=session.threads).seconds for session in sessions]

    warming = sum(one_round())
    count = min(max(int(_SECONDS_PER_MODEL * len(sessions) / warming), _FEWEST_ROUNDS), _MOST_ROUNDS)
    rounds = [one_round() for _ in tracked(range(count), "timing")]
    return [list(samples) for samples in zip(*rounds, strict=True)]
