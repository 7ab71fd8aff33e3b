"""Cases are timed one after another, while a shared CPU's speed drifts. This brings their times to one speed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from quantbench.records.record import Record, grouped

# How a kernel's time follows each yardstick's, on a logarithmic scale.
USUAL_RESPONSE = {"vector": 0.45, "scalar": 0.35, "memory": 0.2}
MOST_CORRECTION = math.log(2)

_CORRECTION_DOUBT = 0.3  # no kernel follows the yardsticks exactly


def levelled(records: Sequence[Record]) -> list[Record]:
    """For tables only: each median as it would be at the run's middle speed. Levelling again changes nothing."""
    cold = (record for record in records if _has_every_yardstick(record) and record.drift is None)
    corrected = {}
    for own in grouped(cold, lambda record: record.conditions.timing).values():
        middle = statistics.median(map(_slowness, own))
        for record in own:
            drift = min(max(_slowness(record) - middle, -MOST_CORRECTION), MOST_CORRECTION)
            stats = replace(record.stats, median=record.seconds * math.exp(-drift))
            corrected[id(record)] = replace(record, stats=stats, drift=drift)
    return [corrected.get(id(record), record) for record in records]


def doubt(record: Record) -> float:
    """The standard error of its time, over that time."""
    sampling = record.result.noise or 0.0
    return math.hypot(sampling, _CORRECTION_DOUBT * (record.drift or 0.0))


def _has_every_yardstick(record: Record) -> bool:
    return USUAL_RESPONSE.keys() <= (record.state.yardsticks or {}).keys()


def _slowness(record: Record) -> float:
    assert record.state.yardsticks
    return sum(share * math.log(record.state.yardsticks[name]) for name, share in USUAL_RESPONSE.items())
