"""One rank's experts, loaded."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.activations import quantizer_named
from quantbench.formats.encoding import format_error
from quantbench.formats.linear import Linear
from quantbench.operations.inputs import Draw, draw_input
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.linear.settling import settle
from quantbench.operations.memory import tightest_memory
from quantbench.operations.moe.layer import Expert, MoeLayer
from quantbench.operations.moe.loading import Originals
from quantbench.operations.moe.reference import make_trials, within_range
from quantbench.operations.moe.routing import LEAST_ROUTINGS, Router, load_of
from quantbench.operations.operation import Operands
from quantbench.operations.trial import LARGEST_DECODE_BATCH, Arithmetic, Inputs, Trial
from quantbench.phrases import figure

_COPIES_AT_ONCE = 3  # two that are prepared, and what the second is prepared from


@dataclass(frozen=True, eq=False)
class MoeOperands(Operands):
    originals: Originals
    router: Router
    activation: str
    other_worlds: Mapping[int, float] = field(default_factory=dict)  # each larger --tp -> the share that it leaves
    can_repeat_rows = True
    massive_input = "very large values, with no token for most experts"
    padded_input = "a row of zeros, and every token on the same experts"

    @cached_property
    def _first(self) -> Expert:
        return self.originals.load(0)

    @property
    def stored_bytes(self) -> int:
        return self._bytes_of(self.router.local_experts)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.stored_bytes / (self.router.local_experts * self._first.weights)

    @property
    def bytes_between_reads(self) -> int:
        """The routings share no expert, unless each hits more than this share of them."""
        return self.stored_bytes // LEAST_ROUTINGS

    def bytes_read(self, rows: int) -> int:
        return self._bytes_of(self._timed_load(rows)[0])

    def bytes_and_flop(self, rows: int, dtype: torch.dtype) -> tuple[int, int]:
        tokens = rows * (2 * self._first.down.out_features * dtype.itemsize + 8 * self.router.top_k)
        return self.bytes_read(rows) + tokens, 2 * self._timed_load(rows)[1] * self._first.weights

    @cached_property
    def format_error(self) -> float | None:
        """Of the first expert."""
        if self.originals.load_float is None:
            return None
        source = self.originals.load_float(0)
        errors = format_error(self._first.gate_up, source.gate_up), format_error(self._first.down, source.down)
        return math.sqrt(statistics.fmean((error**2 for error in errors), weights=(len(source.gate_up.parts), 1)))

    def require_room(self, device: torch.device) -> None:
        kept = self.stored_bytes if self.originals.is_kept else 0
        place, needed, room = tightest_memory(device, _COPIES_AT_ONCE * self.stored_bytes, kept)
        if needed > room:
            world = next((world for world, share in self.other_worlds.items() if needed * share <= room), None)
            raise Unsupported(
                f"its copies of the experts need {figure(needed / 1e9)} GB of {place} memory, and there is room for "
                f"{figure(room / 1e9)}: " + (f"--tp={world} would fit" if world else "no --tp would fit")
            )

    def cast(self, dtype: torch.dtype) -> Self:
        if self._first.down.format != "dense":
            return self

        def load(number: int) -> Expert:
            expert = self.originals.load(number)
            gate_up, down = (LinearOperands(layer).cast(dtype).layer for layer in (expert.gate_up, expert.down))
            return replace(expert, gate_up=gate_up, down=down)

        return replace(self, originals=replace(self.originals, load=load))

    def copy(self, device: torch.device, number: int) -> MoeLayer:
        """Copies differ in the order of down's rows. That takes the same time, and needs no new reference."""
        count, experts = self.originals.count, {}
        for first in range(count):
            original = self.originals.load(first)
            for steps, index in enumerate(range(first, self.router.local_experts, count)):
                gate_up, gate_up_bias = _moved(original.gate_up, original.gate_up_bias, steps, device)
                down, down_bias = _moved(original.down, original.down_bias, steps + number, device)
                experts[index] = Expert(gate_up, down, gate_up_bias, down_bias)
        in_order = tuple(experts[index] for index in sorted(experts))
        return MoeLayer(in_order, self.router.top_k, self.activation, self.router.split.global_experts)

    def shifted(self, output: Tensor, steps: int) -> Tensor:
        return self._first.down.parts[0].weight.roll_rows(output, steps, 1)

    def draw(self, draw: Draw, arithmetic: Arithmetic) -> Inputs:
        self._require_scales_of_one_token(arithmetic.activations)
        x = draw_input(draw, self._first.gate_up.in_features, arithmetic.dtype)
        x = within_range(x, self.activation, arithmetic)
        x = settle(x, self._first.gate_up, arithmetic.activations, replace(draw, number=-1 - draw.number).generator())
        return x, self.router.ids(draw), self.router.weights(draw)

    def variations(self, timed: Inputs) -> list[Inputs]:
        x, ids, weights = timed
        return [(x, varied, weights) for varied in self.router.variations(ids)]

    def trials(self, inputs: Sequence[Inputs], arithmetic: Arithmetic) -> list[Trial]:
        return make_trials(self.originals, self.activation, inputs, arithmetic)

    def _bytes_of(self, experts: int) -> int:
        return experts * self._first.stored_bytes + self._first.rotation_bytes

    def _timed_load(self, rows: int) -> tuple[int, int]:
        distinct = min(rows, LARGEST_DECODE_BATCH)
        hit, pairs = load_of(self.router.ids(Draw(distinct, "outliers")))
        return hit, pairs * rows // distinct

    def _require_scales_of_one_token(self, activations: str | None) -> None:
        is_calibrated = activations == "nvfp4" and self._first.down.parts[0].weight.input_scale is not None
        if activations and not (quantizer_named(activations).rows_are_independent or is_calibrated):
            raise Unsupported(
                f"{activations} takes a scale from many tokens, and which of them an expert sees is the kernel's "
                "choice: declare scales for each token or block, or static ones"
            )


def _moved(layer: Linear, bias: Tensor | None, steps: int, device: torch.device) -> tuple[Linear, Tensor | None]:
    operands = LinearOperands(layer)
    return operands.copy(device, steps), None if bias is None else operands.shifted(bias[None], steps)[0].to(device)
