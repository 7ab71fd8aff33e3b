"""The two sides' processes, of which one runs at a time while anything is timed. Imports no torch."""

import json
import signal
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.paired.sides import Side
from quantbench.processes import Child, Message

BASE, HEAD = 0, 1
_TIMEOUT_SECONDS = 600


class Players:
    def __init__(self, base: Side, head: Side) -> None:
        self.labels = base.label, head.label
        self._children = [Child("its process", f"{__package__}.worker", [json.dumps(asdict(s))]) for s in (base, head)]
        for side in (BASE, HEAD):
            self.send(side, do="kernels")

    def kernels(self) -> list[Mapping[str, Any]]:
        """Of each side, by name: the formats, the targets, and whether it is slow. Call once, and first."""
        try:
            return [self.receive(side)["kernels"] for side in (BASE, HEAD)]
        except (KernelFault, Unsupported) as error:
            raise InputError(f"no kernels could be loaded from {first_line(error)}: fix them") from None

    def send(self, side: int, **request: Any) -> None:
        self._children[side].signal(signal.SIGCONT)
        self._children[side].send(**request)

    def receive(self, side: int) -> Message:
        try:
            return self._children[side].receive(_TIMEOUT_SECONDS)
        except KernelFault as error:
            raise KernelFault(f"{self.labels[side]}: {error}") from None

    def ask_alone(self, side: int, **request: Any) -> Message:
        self._children[1 - side].signal(signal.SIGSTOP)  # idle threads spin, and this side would be charged for it
        self.send(side, **request)
        return self.receive(side)

    def restart(self) -> None:
        """The next request starts new processes."""
        for child in self._children:
            child.stop()

    def close(self) -> None:
        for child in self._children:
            child.close()
