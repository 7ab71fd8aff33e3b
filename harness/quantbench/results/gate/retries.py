"""Measuring a suspect again before it is failed."""

import time
from collections.abc import Callable
from typing import TypeVar

from quantbench.results.verdict import Verdict

# A neighbour's burst passes in a second or two.
_PAUSES = (0.5, 1.0, 1.0, 2.0)

Measured = TypeVar("Measured")


def middle_attempt(
    measure: Callable[[], Measured], judge: Callable[[Measured], Verdict], pause: Callable[[float], None] = time.sleep
) -> Measured:
    """One measurement; of a suspect, the middle one of three, or of five if those three disagree."""
    first = measure()
    attempts = [(judge(first), first)]
    for seconds in _PAUSES if _is_suspect(attempts[0][0]) else ():
        if len(attempts) == 3 and len({verdict.outcome == "slower" for verdict, _ in attempts}) == 1:
            break
        pause(seconds)
        again = measure()
        attempts.append((judge(again), again))
    attempts.sort(key=lambda attempt: (attempt[0].outcome == "slower", attempt[0].ratio or 1))
    return attempts[len(attempts) // 2][1]


def _is_suspect(verdict: Verdict) -> bool:
    """Slower, or near enough that one lucky measurement could hide it."""
    return verdict.outcome == "slower" or bool(verdict.ratio and verdict.limit and verdict.ratio**2 > verdict.limit)
