"""In the parent: the two sides' workers, of which one runs at a time while anything is timed."""

import signal
from collections.abc import Sequence

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.kernels.registry import Declaration
from quantbench.runner.ab.sides import Side
from quantbench.runner.ab.worker import AbWorker
from quantbench.runner.suite.requests import CloseCase, ListKernels, LoadKernel
from quantbench.runner.worker.library import with_operations_loaded
from quantbench.runner.worker.messages import Reply, Request
from quantbench.runner.worker.parent import WorkerProcess

BASE, HEAD = 0, 1


class AbClient:
    def __init__(self, sides: tuple[Side, Side], processes: Sequence[WorkerProcess], case_timeout: float) -> None:
        self.sides, self._processes, self._timeout = sides, processes, case_timeout
        for side in (BASE, HEAD):
            self.send(side, ListKernels())

    def declarations(self) -> list[list[Declaration]]:
        """Of each side. Call once, and first."""
        try:
            return [with_operations_loaded(self.receive(side, ListKernels())) for side in (BASE, HEAD)]
        except (KernelFault, Unsupported) as error:
            raise InputError(f"no kernels could be loaded from {first_line(error)}: fix them") from None

    def send(self, side: int, request: Request[AbWorker, Reply]) -> None:
        process = self._processes[side]
        if isinstance(request, LoadKernel):
            process.forget_output()
        process.signal(signal.SIGCONT)
        process.send(request)

    def receive(self, side: int, request: Request[AbWorker, Reply]) -> Reply:
        try:
            return self._processes[side].receive(request, self._timeout)
        except (KernelFault, InputError) as error:
            if isinstance(error, InputError) and isinstance(request, ListKernels | CloseCase):
                raise  # the side itself is at fault. Any other costs one case, as in the suite
            fault = error if isinstance(error, KernelFault) else KernelFault()
            fault.args = (f"{self.sides[side].label}: {error}",)
            raise fault from None

    def ask_alone(self, side: int, request: Request[AbWorker, Reply]) -> Reply:
        self._processes[1 - side].signal(signal.SIGSTOP)  # idle threads spin, and this side would be charged for it
        self.send(side, request)
        return self.receive(side, request)

    def restart(self) -> None:
        """The next request starts new processes."""
        for process in self._processes:
            process.stop()
