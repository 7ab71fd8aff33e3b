"""A second operation with a kernel for it, in one file: the RMS norm of x + residual. Give it to --kernel-file."""

from dataclasses import dataclass, replace

import torch

import quantbench
from quantbench import operations
from quantbench.operations.inputs import draw_input
from quantbench.operations.operation import Operands, Operation
from quantbench.operations.trial import Trial, derive_limits


@dataclass(frozen=True)
class Norm:
    width: int
    layers: range
    name = key = shape_class = "norm"  # what --shape takes


class Gains(Operands):
    bits_per_weight = 32

    def __init__(self, width):
        self.values = torch.rand(width, generator=torch.Generator().manual_seed(0)) + 0.5

    @property
    def stored_bytes(self):
        return self.values.nbytes

    def copy(self, device, number):
        return self.shifted(self.values, number).to(device)

    def shifted(self, output, steps):
        return output * 2.0**steps

    def draw(self, draw, arithmetic):
        residual = replace(draw, kind="plain", number=draw.number + 100)
        return tuple(draw_input(own, len(self.values), arithmetic.dtype) for own in (draw, residual))

    def trials(self, inputs, arithmetic):
        def trial(x, residual):
            total = x.double() + residual.double()
            scale = total.square().mean(1, keepdim=True).add(1e-6).rsqrt() * self.values
            magnitude = (torch.hypot(x, residual) * scale).clamp(min=1e-6)
            return Trial((x, residual), arithmetic.dtype, total * scale, magnitude, limits)

        limits = derive_limits(arithmetic, roundings=3, terms=len(self.values))
        return [trial(*pair) for pair in inputs]

    def bytes_and_flop(self, rows, dtype):
        return self.stored_bytes + 3 * rows * len(self.values) * dtype.itemsize, 5 * rows * len(self.values)


class RmsNorm(Operation):
    name = "rmsnorm"
    formats = ("dense",)

    def sites(self, model):
        return [Norm(model.sites[0].shape.in_features, range(len(model.sites[0].layers)))]

    def dimensions(self, problem):
        return {"H": problem.site.width}

    def load(self, problem):
        return Gains(problem.site.width)


operations.register(RmsNorm())


@quantbench.kernel(op="rmsnorm", formats=["dense"], targets=["cpu"], dtype=torch.float32)
def torch_rmsnorm(gains):
    def call(x, residual):
        return torch.nn.functional.rms_norm(x + residual, gains.shape, gains, eps=1e-6)

    return call
