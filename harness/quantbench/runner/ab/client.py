"""The two sides' processes, of which one runs at a time while anything is timed. Imports no torch."""

import signal
from dataclasses import asdict
from typing import Any

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.runner.ab.sides import Side
from quantbench.runner.worker.parent import Child, Message, seconds_for

BASE, HEAD = 0, 1


class SideWorkers:
    def __init__(self, base: Side, head: Side, case_timeout: float) -> None:
        self.sides, self._timeout = (base, head), case_timeout
        self._children = [Child("its process", f"{__package__}.worker", asdict(side)) for side in (base, head)]
        self._steps = ["", ""]
        for side in (BASE, HEAD):
            self.send(side, "declarations")

    def declarations(self) -> list[Message]:
        """Call once, and first."""
        try:
            return [self.receive(side) for side in (BASE, HEAD)]
        except (KernelFault, Unsupported) as error:
            raise InputError(f"no kernels could be loaded from {first_line(error)}: fix them") from None

    def send(self, side: int, step: str, **arguments: Any) -> None:
        child, self._steps[side] = self._children[side], step
        if step == "load":
            child.forget_output()
        child.signal(signal.SIGCONT)
        child.send(do=step, **arguments)

    def receive(self, side: int) -> Message:
        step = self._steps[side]
        try:
            return self._children[side].receive(seconds_for(step, self._timeout))
        except (KernelFault, InputError) as error:
            if isinstance(error, InputError) and step in ("declarations", "close"):
                raise  # the side itself is at fault. Any other costs one case, as in the suite
            raise KernelFault(f"{self.sides[side].label}: {error}") from None

    def ask_alone(self, side: int, step: str, **arguments: Any) -> Message:
        self._children[1 - side].signal(signal.SIGSTOP)  # idle threads spin, and this side would be charged for it
        self.send(side, step, **arguments)
        return self.receive(side)

    def restart(self) -> None:
        """The next request starts new processes."""
        for child in self._children:
            child.stop()

    def close(self) -> None:
        for child in self._children:
            child.close()
