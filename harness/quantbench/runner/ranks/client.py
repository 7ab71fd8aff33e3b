"""In the parent: the ranks that it is in charge of: all of them, or under torchrun its own."""

import os
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from quantbench.errors import KernelFault
from quantbench.files.saving import scratch_folder
from quantbench.kernels.targets import CPU
from quantbench.results.record import Record
from quantbench.runner.devices import usable_cores
from quantbench.runner.ranks.cases import MlpCase
from quantbench.runner.ranks.requests import LostPeer, MlpResult, RankSettings, RunMlp
from quantbench.runner.timing.timers import Timing
from quantbench.runner.worker.library import KernelFiles
from quantbench.runner.worker.parent import WorkerProcess, receive_all


def launched_as() -> tuple[int, int] | None:
    """The rank and the world size, if torchrun started this process."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


class RanksClient:
    def __init__(self, kernel_files: Sequence[Path], timing: Timing, batches: Sequence[int], timeout: float) -> None:
        self._files, self._timing, self._batches, self._timeout = kernel_files, timing, list(batches), timeout
        self._processes: list[WorkerProcess] = []
        self._world = 0
        self._attempts: Counter[str] = Counter()

    def check(self, case: MlpCase) -> None:
        self._run(case, timed=False)

    def measure(self, case: MlpCase) -> Record:
        """Checked before, during and after. A sample is the slowest rank's time."""
        reply = self._run(case, timed=True)
        first, problem, timing = case.gate_up, case.gate_up.problem, self._timing
        reducing = [total - computed for total, computed in zip(reply.samples, reply.compute_samples, strict=True)]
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
            "compute_seconds": statistics.median(reply.compute_samples),
            "all_reduce_seconds": statistics.median(reducing),
            "shares_cores": first.target == CPU and local_ranks * timing.threads > usable_cores(),
            "K": reply.K,
            "N": reply.N,
            "rel_error": reply.rel_error,
            "backend": reply.backend,
        }
        return Record.from_samples(case.id, reply.samples, info)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()

    def _run(self, case: MlpCase, timed: bool) -> MlpResult:
        if case.world != self._world or not self._processes:
            self._start(case.world)
        self._attempts[case.id] += 1
        key = f"{case.id}/{self._attempts[case.id]}"
        try:
            with scratch_folder() as folder:
                store = None if launched_as() else f"{folder}/store"
                request = RunMlp(case.gate_up.address, case.down.address, timed, store, key)
                for process in self._processes:
                    process.forget_output()
                    process.send(request)
                replies = receive_all(self._processes, request, self._timeout)
            if lost := next((reply.reason for reply in replies if isinstance(reply, LostPeer)), None):
                raise KernelFault(f"another rank failed or cannot be reached ({lost}): see that rank's output")
        except BaseException:
            self.close()  # the others wait in a collective that will never end
            raise
        assert isinstance(replies[0], MlpResult)
        return replies[0]

    def _start(self, world: int) -> None:
        self.close()
        self._world, launched = world, launched_as()
        # Ranks of one machine talk over loopback, whatever its host name resolves to.
        variables = {"GLOO_SOCKET_IFNAME": "lo"} if not launched and sys.platform == "linux" else {}
        files = KernelFiles.of(self._files)
        for rank in [launched[0]] if launched else range(world):
            settings = RankSettings(rank, world, files, self._timing, self._batches, self._timeout)
            self._processes.append(WorkerProcess(f"rank {rank}", f"{__package__}.worker", settings, variables))
