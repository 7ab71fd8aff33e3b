"""Timing several things in turns, so that a change in the machine's speed falls on all alike. Imports no torch."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Sample = TypeVar("Sample")


def one_turn_each(samplers: Sequence[Callable[[], Sample]], shuffle: bool = False) -> list[Sample]:
    """The samples are in the order of `samplers`, whichever went first."""
    places = range(len(samplers))
    samples = {place: samplers[place]() for place in (random.sample(places, len(places)) if shuffle else places)}
    return [samples[place] for place in places]


def time_in_turns(
    samplers: Sequence[Callable[[], Sample]], rounds: Iterable[int], shuffle: bool = False
) -> list[list[Sample]]:
    """For each sampler, its sample of each round."""
    by_round = [one_turn_each(samplers, shuffle) for _ in rounds]
    return [list(samples) for samples in zip(*by_round, strict=True)]
