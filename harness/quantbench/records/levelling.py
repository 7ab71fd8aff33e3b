"""Cases are timed one after another, while a shared CPU's speed drifts. This brings their times to one speed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantbench.records.record import Record, grouped

# How a kernel's time follows each yardstick's, on a logarithmic scale: if arithmetic limits it, and if memory does.
# Fitted to our kernels and their peers, on a shared AMD EPYC whose speed moved twofold.
_RESPONSES = {"vector": (0.85, 0.1), "scalar": (0.1, 0.0), "memory": (0.05, 0.45)}
MOST_CORRECTION = math.log(2)

_CORRECTION_DOUBT = 0.3  # no kernel follows the yardsticks exactly


def levelled(records: Sequence[Record]) -> list[Record]:
    """For tables only: each median as it would be at the run's middle speed. Levelling again changes nothing."""
    cold = (record for record in records if _RESPONSES.keys() <= _yardsticks(record).keys() and record.drift is None)
    corrected = {}
    for own in grouped(cold, lambda record: record.conditions.timing).values():
        middle = {name: statistics.median(_yardsticks(record)[name] for record in own) for name in _RESPONSES}
        for record in own:
            drift = min(max(_drift(record, middle), -MOST_CORRECTION), MOST_CORRECTION)
            stats = replace(record.stats, median=record.seconds * math.exp(-drift))
            corrected[id(record)] = replace(record, stats=stats, drift=drift)
    return [corrected.get(id(record), record) for record in records]


def doubt(record: Record) -> float:
    """The standard error of its time, over that time."""
    sampling = record.result.noise or 0.0
    return math.hypot(sampling, _CORRECTION_DOUBT * (record.drift or 0.0))


def _yardsticks(record: Record) -> Mapping[str, float]:
    return record.state.yardsticks or {}


def _drift(record: Record, middle: Mapping[str, float]) -> float:
    by_memory = min(record.result.bandwidth_share, 1.0) ** 2
    return sum(
        ((1 - by_memory) * to_arithmetic + by_memory * to_memory) * math.log(_yardsticks(record)[name] / middle[name])
        for name, (to_arithmetic, to_memory) in _RESPONSES.items()
    )
