"""In one rank's process: it checks its shard of an MLP, times it in step with the others, and checks it again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.formats.linear import Linear
from quantbench.kernels.registry import Kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.linear.operands import LinearOperands
from quantbench.runner.case_loader import SingleEntryCache
from quantbench.runner.cases.case import Case
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.checked_kernel import CheckedKernel
from quantbench.runner.checks.trials import draw_trials
from quantbench.runner.devices import Device, cpu_device, gpu_device, kernel_threads
from quantbench.runner.ranks.reference import MlpTrial, activate, draw_mlp_trials, is_interleaved
from quantbench.runner.ranks.requests import LostPeer, MlpResult, RankSettings, RunMlp
from quantbench.runner.timing.sampling import collect
from quantbench.runner.timing.stopwatch import time_lap
from quantbench.runner.timing.timers import Copies, Timing, prepare_copies
from quantbench.runner.worker.child import Worker, describe_error, serve
from quantbench.runner.worker.library import KernelLibrary
from quantbench.runner.worker.parent import COMPILE_TIMEOUT


class _CollectiveFailed(Exception):
    """The cause is on another rank."""


@dataclass(frozen=True)
class MlpShard:
    """One rank's part of the MLP, prepared."""

    gate_up: Copies
    down: Copies
    interleaved: bool
    trials: dict[int, list[MlpTrial]]
    K: int
    N: int


class RankWorker(Worker):
    def __init__(self, settings: RankSettings) -> None:
        self._settings, self._library = settings, KernelLibrary(settings.files)
        self._rank, self._world, self._timing = settings.rank, settings.world, settings.timing
        self._mlp: SingleEntryCache[MlpShard] = SingleEntryCache()
        self._store: dist.Store | None = None

    def run_mlp(self, request: RunMlp) -> MlpResult | LostPeer:
        try:
            with torch.no_grad():
                return self._run(request)
        except _CollectiveFailed as error:
            return LostPeer(str(error))
        except Unsupported:
            raise
        except Exception as error:
            described = error if isinstance(error, KernelFault | InputError) else describe_error(error)
            raise KernelFault(f"on rank {self._rank}: {described}") from None

    def _run(self, request: RunMlp) -> MlpResult:
        timing, target = self._timing, request.gate_up.target
        if target != CPU:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", self._rank)))
        device = cpu_device(timing.threads) if target == CPU else gpu_device()
        assert device
        kernel = self._library.named(request.gate_up.kernel, request.gate_up.is_built_in)
        first, second = request.gate_up.resolve(kernel), request.down.resolve(kernel)
        torch.set_num_threads(timing.threads)
        with self._group(request, device), self._library.running(kernel):
            mlp = self._mlp.get((target, first.problem, kernel), lambda: self._prepare(kernel, first, second, device))
            trials = mlp.trials[first.batch]
            with kernel_threads(timing.threads):
                errors = [_check(mlp, trial, device, "before timing") for trial in trials]
                samples, compute_samples = _time(mlp, trials, device, timing) if request.is_timed else ([], [])
                errors += [_check(mlp, trial, device, "after timing") for trial in trials]
            _together(dist.barrier)  # a case passes only once every rank has passed
        return MlpResult(mlp.K, mlp.N, _backend(device), max(errors), samples, compute_samples)

    def _prepare(self, kernel: Kernel, first: Case, second: Case, device: Device) -> MlpShard:
        def whole(case: Case) -> Linear:
            layer, _ = case.problem.model.load(case.problem.site, case.problem.request, 0, 1)
            return LinearOperands(layer).cast(kernel.dtype_on(case.target)).layer

        def copies(layer: Linear, axis: str, name: str) -> Copies:
            shard = LinearOperands(layer.shard(axis, self._rank, self._world))
            # The timed copies must be alike, since one layer feeds the next. So two that differ are checked first.
            trials = draw_trials(shard, kernel.arithmetic_on(first.target), [first.rows])[first.rows]
            differing = prepare_copies(kernel.prepare, shard, device, hot=True)
            try:
                CheckedKernel(differing, shard, trials, device, Timing(hot=True, eager=True)).check_before_timing()
            except KernelFault as fault:
                raise KernelFault(f"in {name}: {fault}") from None
            alike = partial(shard.copy, device.torch_device, 0)
            return Copies(lambda _: kernel.prepare(alike(), first.target), shard.stored_bytes, device, self._timing.hot)

        gate_up, down = whole(first), whole(second)
        rows = {batch: replace(first, batch=batch).rows for batch in self._settings.batches}
        trials = draw_mlp_trials(gate_up, down, kernel.arithmetic_on(first.target), rows, self._rank, self._world)
        layers = copies(gate_up, "column", "gate and up"), copies(down, "row", "down")
        return MlpShard(*layers, is_interleaved(gate_up), trials, gate_up.in_features, down.in_features // self._world)

    @contextmanager
    def _group(self, request: RunMlp, device: Device) -> Iterator[None]:
        """A new one for each case, so that a rank which was started again can rejoin."""
        # The parent gives up first, and says which rank is silent.
        timeout = timedelta(seconds=2 * self._settings.timeout + COMPILE_TIMEOUT)

        def join() -> None:
            if request.store:
                store: dist.Store = dist.FileStore(request.store, self._world)
            else:  # torchrun's
                store = self._store = self._store or next(dist.rendezvous("env://", timeout=timeout))[0]
            store = dist.PrefixStore(request.key, store)
            dist.init_process_group(
                _backend(device), store=store, rank=self._rank, world_size=self._world, timeout=timeout
            )

        _together(join)
        yield  # after a failure the parent ends this process
        dist.destroy_process_group()


def _backend(device: Device) -> str:
    return "nccl" if device.is_gpu else "gloo"


def _together(collective: Callable[..., object], *tensors: object) -> None:
    try:
        collective(*tensors)
    except RuntimeError as error:
        raise _CollectiveFailed(first_line(error)) from None


def _check(mlp: MlpShard, trial: MlpTrial, device: Device, when: str) -> float:
    """Each layer within a kernel's own limits, and then the whole."""
    x, hidden = (layer.inputs[0].to(device.torch_device, copy=True) for layer in (trial.column, trial.row))
    check_output(trial.column, mlp.gate_up.current(x), f"of gate and up {when}")
    summed = mlp.down.current(hidden)
    if isinstance(summed, Tensor) and summed.shape == trial.expected.shape:
        _together(dist.all_reduce, summed := summed.contiguous())
    check_output(trial.row, summed, f"of down, summed over the ranks {when}")
    return trial.check_whole(_reduced(_computed(mlp, x)), when)


def _computed(mlp: MlpShard, x: Tensor) -> Tensor:
    return mlp.down.current(activate(mlp.gate_up.current(x), mlp.interleaved)).contiguous()


def _reduced(output: Tensor) -> Tensor:
    _together(dist.all_reduce, output)
    return output


def _time(mlp: MlpShard, trials: list[MlpTrial], device: Device, timing: Timing) -> tuple[list[float], list[float]]:
    """The samples, with the all-reduce and without."""
    inputs = [trial.column.inputs[0].to(device.torch_device, copy=True) for trial in trials]
    computing: list[float] = []
    elapsed, start = 0.0, time.monotonic()

    def sample() -> float:
        nonlocal elapsed
        for copies in (mlp.gate_up, mlp.down):
            copies.advance()
            copies.flush(())
        turn = len(computing) % len(trials)
        _together(dist.barrier)
        output, compute_seconds, reduce_seconds = _timed_forward(mlp, inputs[turn], device, timing.threads)
        trials[turn].check_whole(output, "while being timed")
        # Every rank gets the same figures, and so stops after the same sample. The last to arrive at the all-reduce
        # waits for no other, so the shortest is its true time.
        figures = [compute_seconds, -reduce_seconds, time.monotonic() - start]
        largest = torch.tensor(figures, dtype=torch.float64, device=output.device)
        _together(dist.all_reduce, largest, dist.ReduceOp.MAX)
        slowest_compute, minus_shortest_reduce, elapsed = largest.tolist()
        computing.append(slowest_compute)
        return slowest_compute - minus_shortest_reduce

    for _ in range(len(mlp.down.calls) - 1):  # every copy is called before any is timed
        sample()
    warm_up = len(computing)
    return collect(sample, timing, lambda: elapsed), computing[warm_up:]


def _timed_forward(mlp: MlpShard, x: Tensor, device: Device, threads: int) -> tuple[Tensor, float, float]:
    """The output, and the seconds of the two layers and of the all-reduce."""
    if not device.is_gpu:
        compute = time_lap(_computed, mlp, x, threads=threads)
        reduce = time_lap(_reduced, compute.result, threads=threads)
        return reduce.result, compute.seconds, reduce.seconds
    start, computed, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    output = _computed(mlp, x)
    computed.record()
    _reduced(output)
    end.record()
    end.synchronize()
    return output, start.elapsed_time(computed) * 1e-3, computed.elapsed_time(end) * 1e-3


if __name__ == "__main__":
    serve(RankWorker, RankSettings)
