"""The process of one rank: it checks its share of an MLP, times it in step with the others, and checks it again."""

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
from quantbench.runner.case_loader import Latest
from quantbench.runner.cases.case import Case, CaseAddress
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.checked_kernel import PreparedKernel, draw_trials, prepare_copies
from quantbench.runner.devices import Device, cpu_device, gpu_device, kernel_threads
from quantbench.runner.ranks.reference import MlpTrial, activate, draw_mlp_trials, is_interleaved
from quantbench.runner.timing.stopwatch import time_lap
from quantbench.runner.timing.timers import Copies, Timing, collect
from quantbench.runner.worker.library import KernelLibrary
from quantbench.runner.worker.parent import COMPILE_TIMEOUT, Message, describe_error, serve


class PeerLost(Exception):
    """A collective failed. The cause is on another rank."""


@dataclass(frozen=True)
class Share:
    """One rank's part of the MLP, prepared."""

    gate_up: Copies
    down: Copies
    interleaved: bool
    trials: dict[int, list[MlpTrial]]
    info: Message


class Rank:
    def __init__(self, rank: int, world: int, library: KernelLibrary) -> None:
        self._rank, self._world, self._library = rank, world, library
        self._share: Latest[Share] = Latest()
        self._store: dist.Store | None = None

    def handle(self, request: Message) -> Message:
        try:
            with torch.no_grad():
                return self._run(request, Timing(**request["timing"]))
        except PeerLost as error:
            return {"lost": str(error)}
        except Unsupported:
            raise
        except Exception as error:
            described = error if isinstance(error, KernelFault | InputError) else describe_error(error)
            raise KernelFault(f"on rank {self._rank}: {described}") from None

    def _run(self, request: Message, timing: Timing) -> Message:
        addresses = [CaseAddress(**each) for each in request["cases"]]
        if addresses[0].target != CPU:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", self._rank)))
        device = cpu_device(timing.threads) if addresses[0].target == CPU else gpu_device()
        assert device
        kernel = self._library.named(addresses[0].kernel)
        first, second = (address.resolve(kernel) for address in addresses)
        torch.set_num_threads(timing.threads)
        with self._group(request, device), self._library.running(kernel):
            share = self._share.get(
                (first.target, first.problem, kernel),
                lambda: self._prepare(kernel, first, second, request["batches"], device, timing),
            )
            trials = share.trials[first.batch]
            with kernel_threads(timing.threads):
                errors = [_check(share, trial, device, "before timing") for trial in trials]
                times = _time(share, trials, device, timing) if request["timed"] else {}
                errors += [_check(share, trial, device, "after timing") for trial in trials]
            _together(dist.barrier)  # a case passes only once every rank has passed
        return times | {"info": share.info | {"rel_error": max(errors), "backend": _backend(device)}}

    def _prepare(
        self, kernel: Kernel, first: Case, second: Case, batches: list[int], device: Device, timing: Timing
    ) -> Share:
        def whole(case: Case) -> Linear:
            layer, _ = case.problem.model.load(case.problem.site, case.problem.request, 0, 1)
            return LinearOperands(layer).cast(kernel.dtype_on(case.target)).layer

        def copies(layer: Linear, axis: str, name: str) -> Copies:
            shard = LinearOperands(layer.shard(axis, self._rank, self._world))
            # The timed copies must be alike, since one layer feeds the next. So two that differ are checked first.
            trials = draw_trials(shard, kernel.arithmetic_on(first.target), [first.rows])[first.rows]
            differing = prepare_copies(kernel.prepare, shard, device, hot=True)
            try:
                PreparedKernel(differing, shard, trials, device, Timing(hot=True, eager=True)).check_before_timing()
            except KernelFault as fault:
                raise KernelFault(f"in {name}: {fault}") from None
            alike = partial(shard.copy, device.torch_device, 0)
            return Copies(lambda _: kernel.prepare(alike(), first.target), shard.stored_bytes, device, timing.hot)

        gate_up, down = whole(first), whole(second)
        rows = {batch: replace(first, batch=batch).rows for batch in batches}
        trials = draw_mlp_trials(gate_up, down, kernel.arithmetic_on(first.target), rows, self._rank, self._world)
        info = {"K": gate_up.in_features, "N": down.in_features // self._world}
        layers = copies(gate_up, "column", "gate and up"), copies(down, "row", "down")
        return Share(*layers, is_interleaved(gate_up), trials, info)

    @contextmanager
    def _group(self, request: Message, device: Device) -> Iterator[None]:
        """A new one for each case, so that a rank which was started again can rejoin."""
        # The parent gives up first, and says which rank is silent.
        timeout = timedelta(seconds=2 * request["timeout"] + COMPILE_TIMEOUT)

        def join() -> None:
            if request["store"]:
                store: dist.Store = dist.FileStore(request["store"], self._world)
            else:  # torchrun's
                store = self._store = self._store or next(dist.rendezvous("env://", timeout=timeout))[0]
            store = dist.PrefixStore(request["key"], store)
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
        raise PeerLost(first_line(error)) from None


def _check(share: Share, trial: MlpTrial, device: Device, when: str) -> float:
    """Each layer within a kernel's own limits, and then the whole."""
    x, hidden = (each.inputs[0].to(device.torch_device, copy=True) for each in (trial.column, trial.row))
    check_output(trial.column, share.gate_up.current(x), f"of gate and up {when}")
    summed = share.down.current(hidden)
    if isinstance(summed, Tensor) and summed.shape == trial.expected.shape:
        _together(dist.all_reduce, summed := summed.contiguous())
    check_output(trial.row, summed, f"of down, summed over the ranks {when}")
    return trial.check_whole(_reduced(_computed(share, x)), when)


def _computed(share: Share, x: Tensor) -> Tensor:
    return share.down.current(activate(share.gate_up.current(x), share.interleaved)).contiguous()


def _reduced(output: Tensor) -> Tensor:
    _together(dist.all_reduce, output)
    return output


def _time(share: Share, trials: list[MlpTrial], device: Device, timing: Timing) -> Message:
    inputs = [trial.column.inputs[0].to(device.torch_device, copy=True) for trial in trials]
    computing: list[float] = []
    elapsed, start = [0.0], time.monotonic()

    def sample() -> float:
        for copies in (share.gate_up, share.down):
            copies.advance()
            if copies.evict:
                copies.evict()
        turn = len(computing) % len(trials)
        _together(dist.barrier)
        output, compute_seconds, reduce_seconds = _timed_forward(share, inputs[turn], device, timing.threads)
        trials[turn].check_whole(output, "while being timed")
        # Every rank gets the same figures, and so stops after the same sample. The last to arrive at the all-reduce
        # waits for no other, so the shortest is its true time.
        figures = [compute_seconds, -reduce_seconds, time.monotonic() - start]
        largest = torch.tensor(figures, dtype=torch.float64, device=output.device)
        _together(dist.all_reduce, largest, dist.ReduceOp.MAX)
        slowest_compute, minus_shortest_reduce, elapsed[0] = largest.tolist()
        computing.append(slowest_compute)
        return slowest_compute - minus_shortest_reduce

    for _ in range(len(share.down.calls) - 1):  # every copy is called before any is timed
        sample()
    warm_up = len(computing)
    return {"samples": collect(sample, timing, lambda: elapsed[0]), "computing": computing[warm_up:]}


def _timed_forward(share: Share, x: Tensor, device: Device, threads: int) -> tuple[Tensor, float, float]:
    """The output, and the seconds of the two layers and of the all-reduce."""
    if not device.is_gpu:
        compute = time_lap(_computed, share, x, threads=threads)
        reduce = time_lap(_reduced, compute.result, threads=threads)
        return reduce.result, compute.seconds, reduce.seconds
    start, computed, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    output = _computed(share, x)
    computed.record()
    _reduced(output)
    end.record()
    end.synchronize()
    return output, start.elapsed_time(computed) * 1e-3, computed.elapsed_time(end) * 1e-3


if __name__ == "__main__":
    serve(lambda rank, world, **settings: Rank(rank, world, KernelLibrary(**settings)).handle)
