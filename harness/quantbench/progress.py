"""Progress of a long step. It goes to stderr, so that stdout can be JSON only."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

_SECONDS_BETWEEN_LINES = 20

Item = TypeVar("Item")


def tracked(items: Collection[Item], doing: str) -> Iterator[Item]:
    # A log gets a line now and then, where a terminal gets a moving bar.
    if sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, doing)
        return
    due = 0.0
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            announce(f"{doing}: {done} of {len(items)} done" if done else f"{doing}: {len(items)} to do")
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
        yield item


def announce(step: str) -> None:
    """For a step that cannot be counted."""
    print(step, file=sys.stderr, flush=True)
