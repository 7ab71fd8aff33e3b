"""Probes: what real checkpoints and servers give a kernel, and a case's own inputs do not. None is timed.

A probe runs once for each kernel and format, whichever M was selected. It is a list of feeds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from quantbench.formats.ranges import RANGES
from quantbench.operations.trial import Arithmetic, Inputs, Trial

if TYPE_CHECKING:
    from quantbench.operations.operation import Operands

FAR = 2**31  # elements: the first offset that int32 cannot hold
PILOT_SHARE = 64  # a far feed is tried at this fraction of its size first
PREFILL_SIZES = (259, 1027, 2048)  # a kernel that takes tokens in chunks gets a ragged last one

Make = Callable[[torch.device], object]  # gives what a kernel's function is called with
# A "hazard" lies outside the contract, and only warns. The feeds of a "far" one have their pilots as `control`.
ProbeKind = Literal["check", "far", "hazard"]


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Feed:
    """Some calls of one prepared kernel. The feeds that it names are made only if they are needed."""

    what: str  # follows "on" in a message
    trials: Sequence[Trial]
    make: Make | None = None  # None: the case's own prepared kernel
    in_place: bool = False  # the trials take turns in the same tensors, which on a GPU one graph reads
    earlier: Sequence[Inputs] = ()  # what those tensors hold in unchecked calls before the first trial
    present: Callable[[Tensor], Tensor] = _as_it_is  # from the first input to what the kernel is given
    judged: Callable[[Tensor], Tensor] = _as_it_is  # from the output to the rows that the trial has answers for
    has_many_rows: bool = False  # too many to save, or for a simulated GPU to compute
    has_small_calls: bool = False  # of a far feed: only preparing takes more memory as it grows
    # For a size of our own making: the usual data at that size. A kernel that fails there too does not take the size.
    control: Callable[[], "Feed"] | None = None
    fallback: Callable[[], "Feed"] | None = None  # the same check at the case's own size
    parts: Callable[[], Iterable["Feed"]] | None = None  # of a mix of ranges: each alone, to name the one at fault
    advice: str = ""


@dataclass(frozen=True)
class Subject:
    """What a probe knows of the case that it follows."""

    operands: Any  # its operation's own kind
    arithmetic: Arithmetic
    selected_rows: Sequence[int] = ()  # the M that have cases of their own
    refuses: Sequence[str] = ()  # of formats/ranges.py
    device: Literal["cpu", "simulated", "gpu"] = "cpu"
    few_rows: Trial | None = None  # one that the case has already, since a new reference decodes the whole layer

    def taken(self, ranges: Iterable[str]) -> list[str]:
        return [name for name in ranges if name not in self.refuses]


@dataclass(frozen=True)
class Probe:
    name: str  # follows "on" in a message
    feeds: Callable[[Subject], Iterable[Feed]]
    kind: ProbeKind = "check"
    only_warns: bool = False  # a far one whose size is itself a hazard
    needs: str | None = None  # an earlier probe of a hazard. A kernel that has that one cannot be given this
    fills_memory: bool = False  # even on a simulated GPU


def copy_of(operands: "Operands") -> Make:
    return lambda device: operands.copy(device, 0)


def range_feed(names: Sequence[str], trials: Sequence[Trial], make: Make, holder: str = "weights") -> Feed:
    what = RANGES[names[0]] if len(names) == 1 else "a mix of extreme codes and scales"
    advice = f"If it is not meant for those, declare refuses={list(names)}" if len(names) == 1 else ""
    return Feed(f"{holder} with {what}", trials, make, advice=advice)


def each_alone(names: Sequence[str], feed_of: Callable[[Sequence[str]], Feed]) -> Callable[[], Iterator[Feed]] | None:
    """For `Feed.parts`."""
    return (lambda: (feed_of([name]) for name in names)) if len(names) > 1 else None
