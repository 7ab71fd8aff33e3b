"""Measuring a suspect again before it is called slower or faster."""

import time
from collections.abc import Callable
from typing import TypeVar

from quantbench.results.verdict import Verdict

# A neighbour's burst passes in a second or two.
_PAUSES = (0.5, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0)
_CLOSE_CALL = (0.5, 4 / 3)  # a ratio between these powers of its limit
_WIDE_LIMIT, _WIDE_CLOSE_CALL = 1.1, (1 / 3, 4 / 3)  # where one lucky attempt could hide a large slowdown

Measured = TypeVar("Measured")


def middle_attempt(
    measure: Callable[[], Measured],
    judge: Callable[[Measured], Verdict],
    pause: Callable[[float], None] = time.sleep,
    as_middle_of: Callable[[Measured, int], Measured] = lambda measured, attempts: measured,
) -> Measured:
    """One measurement. Of a suspect, the middle one of three, of five if those disagree, or of nine in a close call."""
    middle = measure()
    first = judge(middle)
    could_hide_a_slowdown = _is_close_call(first) and (first.ratio or 1) > 1
    if not (_direction(first) or could_hide_a_slowdown):
        return middle
    attempts = [(first, middle)]
    for seconds in _PAUSES:
        pause(seconds)
        again = measure()
        attempts.append((judge(again), again))
        attempts.sort(key=lambda attempt: (_direction(attempt[0]), attempt[0].ratio or 1))
        middle = as_middle_of(attempts[len(attempts) // 2][1], len(attempts))
        all_agree = len({_direction(verdict) for verdict, _ in attempts}) == 1
        if (len(attempts) == 5 or (len(attempts) == 3 and all_agree)) and not _is_close_call(judge(middle)):
            break
    return middle


def _direction(verdict: Verdict) -> int:
    return {"faster": -1, "slower": 1}.get(verdict.outcome, 0)


def _is_close_call(verdict: Verdict) -> bool:
    """Near enough to the limit or to its inverse, on either side, for luck to decide."""
    if not (verdict.ratio and verdict.limit):
        return False
    low, high = _WIDE_CLOSE_CALL if verdict.limit > _WIDE_LIMIT else _CLOSE_CALL
    return verdict.limit**low < max(verdict.ratio, 1 / verdict.ratio) < verdict.limit**high
