"""The ranks that this process is in charge of: all of them, or under torchrun its own."""

import os
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from quantbench.errors import KernelFault
from quantbench.files.saving import scratch_folder
from quantbench.kernels.targets import CPU
from quantbench.results.record import Record
from quantbench.runner.devices import usable_cores
from quantbench.runner.ranks.cases import MlpCase
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import library_settings
from quantbench.runner.worker.parent import Child, Message, receive_all


def launched_as() -> tuple[int, int] | None:
    """The rank and the world size, if torchrun started this process."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


class Group:
    def __init__(self, kernel_files: Sequence[Path], timing: Timing, batches: Sequence[int], timeout: float) -> None:
        self._files, self._timing, self._batches, self._timeout = kernel_files, timing, batches, timeout
        self._children: list[Child] = []
        self._world = 0
        self._attempts: Counter[str] = Counter()

    def check(self, case: MlpCase) -> None:
        self._run(case, timed=False)

    def measure(self, case: MlpCase) -> Record:
        """Checked before, during and after. A sample is the slowest rank's time."""
        reply = self._run(case, timed=True)
        first, problem, timing = case.gate_up, case.gate_up.problem, self._timing
        reducing = [total - computed for total, computed in zip(reply["samples"], reply["computing"], strict=True)]
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", case.world))
        info = {
            "kind": "ranks",
            "timer": "ranks" if first.target == CPU else "cuda-ranks",
            "cache": "hot" if timing.hot else "cold",
            "threads": timing.threads,
            "workload": f"{local_ranks} of {case.world} ranks a machine",
            "model": problem.model.name,
            "tp": case.world,
            "format": problem.format,
            "scheme": problem.operation.scheme(problem),
            "kernel": first.kernel.key,
            **first.kernel.arithmetic_names(first.target),
            "M": first.batch,
            "compute_seconds": statistics.median(reply["computing"]),
            "all_reduce_seconds": statistics.median(reducing),
            "shares_cores": first.target == CPU and local_ranks * timing.threads > usable_cores(),
        }
        return Record.from_samples(case.id, reply["samples"], info | reply["info"])

    def close(self) -> None:
        while self._children:
            self._children.pop().close()

    def _run(self, case: MlpCase, timed: bool) -> Message:
        if case.world != self._world or not self._children:
            self._start(case.world)
        self._attempts[case.id] += 1
        cases = [asdict(each.address) for each in (case.gate_up, case.down)]
        key = f"{case.id}/{self._attempts[case.id]}"
        settings = {"timing": asdict(self._timing), "batches": list(self._batches), "timeout": self._timeout}
        try:
            with scratch_folder() as folder:
                store = None if launched_as() else f"{folder}/store"
                for child in self._children:
                    child.forget_output()
                    child.send(**settings, cases=cases, key=key, timed=timed, store=store)
                replies = receive_all(self._children, self._timeout)
            if lost := next((reply["lost"] for reply in replies if "lost" in reply), None):
                raise KernelFault(f"another rank failed or cannot be reached ({lost}): see that rank's output")
        except BaseException:
            self.close()  # the others wait in a collective that will never end
            raise
        return replies[0]

    def _start(self, world: int) -> None:
        self.close()
        self._world, launched = world, launched_as()
        # Ranks of one machine talk over loopback, whatever its host name resolves to.
        variables = {"GLOO_SOCKET_IFNAME": "lo"} if not launched and sys.platform == "linux" else {}
        settings = library_settings(self._files) | {"world": world}
        self._children = [
            Child(f"rank {rank}", f"{__package__}.worker", settings | {"rank": rank}, variables)
            for rank in ([launched[0]] if launched else range(world))
        ]
