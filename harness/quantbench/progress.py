"""Progress of a long step. It goes to stderr, so that stdout can be JSON only."""

import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def tracked(items: Collection[Item], doing: str) -> Iterator[Item]:
    # A log gets a line now and then, where a terminal gets a moving bar.
    yield from tqdm(items, doing, file=sys.stderr, mininterval=0.2 if sys.stderr.isatty() else 20)


def announce(step: str) -> None:
    """For a step that cannot be counted."""
    print(step, file=sys.stderr, flush=True)
