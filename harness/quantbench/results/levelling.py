"""Cases are timed one after another, while a shared CPU's speed drifts. This brings their times to one speed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantbench.results.record import Record, grouped

# How a kernel's time follows each yardstick's, on a logarithmic scale: if arithmetic limits it, and if memory does.
# Fitted to our kernels and their peers, on a shared AMD EPYC whose speed moved twofold.
_RESPONSES = {"vector": (0.85, 0.1), "scalar": (0.1, 0.0), "memory": (0.05, 0.45)}
_MEMORY_BOUND_SHARE = 0.9  # of the bandwidth. Such a kernel follows other work's memory traffic in full
MOST_CORRECTION = math.log(2)

_CORRECTION_DOUBT = 0.3  # no kernel follows the yardsticks exactly


def levelled(records: Sequence[Record]) -> list[Record]:
    """For tables only: each median as it would be at the run's middle speed. Levelling again changes nothing."""
    cold = (record for record in records if _RESPONSES.keys() <= _yardsticks(record).keys() and record.drift is None)
    corrected = {}
    for own in grouped(cold, lambda record: record.conditions.timing).values():
        middle = {name: statistics.median(_yardsticks(record)[name] for record in own) for name in _RESPONSES}
        free_memory = min(_yardsticks(record)["memory"] for record in own)
        for record in own:
            moves = {name: math.log(_yardsticks(record)[name] / middle[name]) for name in _RESPONSES}
            # A slow core slows the read from memory too. What the core does not explain is other work's traffic.
            by_core = statistics.median([0.0, moves["memory"], moves["vector"]])
            traffic = moves["memory"] - by_core
            drift = _core_drift(record, moves | {"memory": by_core}) + traffic * _exposure(record, free_memory)
            drift = min(max(drift, -MOST_CORRECTION), MOST_CORRECTION)
            stats = replace(record.stats, median=record.seconds * math.exp(-drift))
            corrected[id(record)] = replace(record, stats=stats, drift=drift, traffic=traffic)
    return [corrected.get(id(record), record) for record in records]


def doubt(record: Record) -> float:
    """The standard error of its time, over that time."""
    sampling = record.result.noise or 0.0
    return math.hypot(sampling, _CORRECTION_DOUBT * (record.drift or 0.0), _CORRECTION_DOUBT * record.traffic)


def _yardsticks(record: Record) -> Mapping[str, float]:
    return record.state.yardsticks or {}


def _exposure(record: Record, free_memory: float) -> float:
    """To traffic, from 0 to 1. It goes by the share of the bandwidth that was left when the case ran."""
    share = record.result.bandwidth_share * _yardsticks(record)["memory"] / free_memory
    return min(share / _MEMORY_BOUND_SHARE, 1.0) ** 2


def _core_drift(record: Record, moves: Mapping[str, float]) -> float:
    by_memory = min(record.result.bandwidth_share, 1.0) ** 2
    return sum(
        ((1 - by_memory) * to_arithmetic + by_memory * to_memory) * moves[name]
        for name, (to_arithmetic, to_memory) in _RESPONSES.items()
    )
