"""The process of one rank: it checks its share of an MLP, times it in step with the others, and checks it again."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from quantbench.cases.matrix import Case, Problem
from quantbench.cases.model import open_model
from quantbench.errors import InputError, KernelFault, Unsupported, first_line
from quantbench.formats.linear import Linear
from quantbench.kernels.registry import Kernel, load_kernels
from quantbench.measure.devices import Device, cpu_device, gpu_device, kernel_threads
from quantbench.measure.subject import as_given_to, prepare_copies
from quantbench.measure.timers import Copies, Timing, collect
from quantbench.measure.workbench import Latest
from quantbench.processes import Message, serve
from quantbench.ranks.reference import MlpTrial, activate, draw_mlp_trials, is_interleaved
from quantbench.targets import CPU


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
    def __init__(self, rank: int, world: int, kernel_files: list[Path]) -> None:
        self._rank, self._world = rank, world
        self._open_model = cache(open_model)
        self._kernels = cache(lambda: {kernel.name: kernel for kernel in load_kernels(kernel_files)})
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
            if isinstance(error, KernelFault | InputError):
                raise KernelFault(f"on rank {self._rank}: {error}") from None
            traceback.print_exception(error, limit=-2)
            raise KernelFault(f"on rank {self._rank}: {type(error).__name__}: {first_line(error)}") from None

    def _run(self, request: Message, timing: Timing) -> Message:
        if request["target"] != CPU:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", self._rank)))
        device = cpu_device(timing.threads) if request["target"] == CPU else gpu_device()
        assert device
        torch.set_num_threads(timing.threads)
        with self._group(request, device):
            key = str([request[name] for name in ("target", "model", "sites", "request", "kernel")])
            share = self._share.get(key, lambda: self._prepare(request, device, timing))
            trials = share.trials[request["batch"]]
            with kernel_threads(timing.threads):
                errors = [_check(share, trial, device, "before timing") for trial in trials]
                times = _time(share, trials, device, timing) if request["timed"] else {}
                errors += [_check(share, trial, device, "after timing") for trial in trials]
            _together(dist.barrier)  # a case passes only once every rank has passed
        return times | {"info": share.info | {"rel_error": max(errors), "backend": _backend(device)}}

    def _prepare(self, request: Message, device: Device, timing: Timing) -> Share:
        model, kernel = self._open_model(request["model"]), self._kernels()[request["kernel"]]
        sites, dtype = [model.sites[index] for index in request["sites"]], kernel.dtype_on(request["target"])
        case = Case(request["target"], Problem(model, self._world, sites[0], request["request"]), kernel, 1)
        rows = {batch: replace(case, batch=batch).rows for batch in request["batches"]}
        gate_up, down = (as_given_to(model.load(site, request["request"], 0, 1)[0], dtype) for site in sites)
        trials = draw_mlp_trials(gate_up, down, dtype, kernel.activations, rows, self._rank, self._world)
        info = {"K": gate_up.in_features, "N": down.in_features // self._world}
        copies = [self._copies(kernel, *each, device, timing) for each in ((gate_up, "column"), (down, "row"))]
        return Share(copies[0], copies[1], is_interleaved(gate_up), trials, info)

    def _copies(self, kernel: Kernel, layer: Linear, axis: str, device: Device, timing: Timing) -> Copies:
        return prepare_copies(kernel, layer.shard(axis, self._rank, self._world), device, timing.hot)

    @contextmanager
    def _group(self, request: Message, device: Device) -> Iterator[None]:
        """A new one for each case, so that a rank which was started again can rejoin."""
        timeout = timedelta(seconds=2 * request["timeout"])  # the parent gives up first, and says which rank is silent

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
    x, hidden = (each.x.to(device.torch_device, copy=True) for each in (trial.column, trial.row))
    trial.column.check(share.gate_up.current(x), f"of gate and up {when}")
    partial = share.down.current(hidden)
    if isinstance(partial, Tensor) and partial.shape == trial.expected.shape:
        _together(dist.all_reduce, partial := partial.contiguous())
    trial.row.check(partial, f"of down, summed over the ranks {when}")
    return trial.check_whole(_forward(share, x, lambda: None), when)


def _forward(share: Share, x: Tensor, before_reducing: Callable[[], None]) -> Tensor:
    output = share.down.current(activate(share.gate_up.current(x), share.interleaved)).contiguous()
    before_reducing()
    _together(dist.all_reduce, output)
    return output


def _time(share: Share, trials: list[MlpTrial], device: Device, timing: Timing) -> Message:
    inputs = [trial.column.x.to(device.torch_device, copy=True) for trial in trials]
    computing: list[float] = []
    elapsed, start = [0.0], time.monotonic()

    def sample() -> float:
        for copies in (share.gate_up, share.down):
            copies.advance()
            if copies.evict:
                copies.evict()
        turn, laps = len(computing) % len(trials), _Laps(device)
        _together(dist.barrier)
        laps.mark()
        output = _forward(share, inputs[turn], laps.mark)
        laps.mark()
        # Every rank gets the same three figures, and so stops after the same sample.
        slowest = torch.tensor([*laps.seconds(), time.monotonic() - start], dtype=torch.float64, device=output.device)
        trials[turn].check_whole(output, "while being timed")
        _together(dist.all_reduce, slowest, dist.ReduceOp.MAX)
        computed, total, elapsed[0] = slowest.tolist()
        computing.append(computed)
        return total

    for _ in range(len(share.down.calls) - 1):  # every copy is called before any is timed
        sample()
    warm_up = len(computing)
    return {"samples": collect(sample, timing, lambda: elapsed[0]), "computing": computing[warm_up:]}


class _Laps:
    """Seconds from the first mark to each later one."""

    def __init__(self, device: Device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(3 * device.is_gpu)]
        self._readings: list[float] = []

    def mark(self) -> None:
        if self._events:
            self._events[len(self._readings)].record()
        self._readings.append(time.perf_counter())

    def seconds(self) -> list[float]:
        if not self._events:
            return [reading - self._readings[0] for reading in self._readings[1:]]
        self._events[-1].synchronize()
        return [self._events[0].elapsed_time(event) * 1e-3 for event in self._events[1:]]


if __name__ == "__main__":
    serve(Rank(int(sys.argv[1]), int(sys.argv[2]), list(map(Path, sys.argv[3:]))).handle)
