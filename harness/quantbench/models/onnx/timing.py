"""The latency of ONNX models, which take turns."""

from collections.abc import Sequence
from functools import partial

from quantbench.models.onnx.checker.session import Arrays, Session
from quantbench.progress import tracked
from quantbench.runner.timing.stopwatch import time_lap
from quantbench.runner.timing.turns import one_turn_each, time_in_turns

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 50
_SECONDS_PER_MODEL = 2.0


def time_sessions(sessions: Sequence[Session], inputs: Arrays) -> list[list[float]]:
    """The samples of each, in seconds."""

    def sample(session: Session) -> float:
        return time_lap(session.run, inputs, threads=session.threads).seconds

    samplers = [partial(sample, session) for session in sessions]
    warming = sum(one_turn_each(samplers))
    count = min(max(int(_SECONDS_PER_MODEL * len(sessions) / warming), _FEWEST_ROUNDS), _MOST_ROUNDS)
    return time_in_turns(samplers, tracked(range(count), "timing"))
