"""Running our CUDA kernels in a test's own process: on the PTX executor, for a card that is only described."""

import pytest
import torch

from quantbench.kernels.cuda.tiling import Card
from quantbench.kernels.nvrtc.kernel import CudaKernel
from quantbench.operations.inputs import Draw
from quantbench.runner.checks.accuracy import check_output
from quantbench.runner.checks.margins import GuardedInputs
from quantbench.runner.devices import gpu_device
from quantbench.simulator.cuda_launches import CudaLauncher
from quantbench.simulator.gpu import SimulatedGpu
from support.checking import built_in

H100 = Card(132, 227 * 1024, has_clusters=True)
CARDS = {
    "sm70": Card(80, 96 * 1024, has_clusters=False, is_volta=True),
    "sm80": Card(108, 163 * 1024, has_clusters=False),
    "sm89": Card(128, 99 * 1024, has_clusters=False),
    "sm90": H100,
    "sm120": Card(170, 99 * 1024, has_clusters=True),
}
CPU = torch.device("cpu")


class NotingLauncher(CudaLauncher):
    def __init__(self, target, executes=True):
        self.seen, self.gpu = [], SimulatedGpu(target)
        self.gpu.is_executing = executes
        super().__init__(self.gpu)

    def run(self, launch):
        self.seen.append(launch)
        super().run(launch)


def stand_in(monkeypatch, target, executes=True, launcher=NotingLauncher):
    monkeypatch.setattr(CudaKernel, "launcher", CudaKernel.launcher)  # so that it is put back
    monkeypatch.setattr(Card, "at_hand", lambda: CARDS[target])
    return launcher(target, executes)


def check(name, operands, rows, place=CPU, edit=lambda inputs: inputs, **options):
    """One call of a built-in kernel, under the suite's own limits."""
    kernel = built_in(name)
    target = CudaKernel.launcher.architecture() if place == CPU else gpu_device().target
    if place != CPU and target not in kernel.targets:
        pytest.skip(f"{name} is not for this GPU")
    arithmetic = kernel.arithmetic_on(target)
    (trial,) = operands.trials([edit(operands.draw(Draw(rows, "outliers"), arithmetic))], arithmetic)
    inputs = GuardedInputs(trial.inputs, place)
    layer = operands.copy(place, 0)
    call = kernel.function(layer) if options else kernel.prepare(layer, target)  # whose call takes only tensors
    output = call(*inputs.tensors, **options)
    if gpu := getattr(CudaKernel.launcher, "gpu", None):
        assert not gpu.first_doubt
    assert inputs.hold(trial.inputs)
    assert inputs.margins_are_intact
    return check_output(trial, output, "in a test")
