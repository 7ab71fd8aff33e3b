"""What one rank must compute at each stage, from the unsharded layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantbench.errors import KernelFault
from quantbench.formats.linear import Linear, Part
from quantbench.operations.inputs import Draw
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.linear.reference import limits_for, make_trials
from quantbench.operations.linear.settling import settle
from quantbench.operations.trial import Arithmetic, Limits, Trial


@dataclass(frozen=True)
class MlpTrial:
    column: Trial  # x, and this rank's columns of gate and up
    row: Trial  # this rank's columns of the right activations, and the sum over all ranks
    expected: Tensor  # float64 [M, hidden]: the unsharded MLP of x
    limit: float

    def check_whole(self, output: Tensor, when: str) -> float:
        error = float((output.cpu().double() - self.expected).norm() / self.expected.norm())
        if not error <= self.limit:
            raise KernelFault(f"wrong result {when}: {error:.2g} from the unsharded MLP (limit {self.limit:.2g})")
        return error


def is_interleaved(gate_up: Linear) -> bool:
    """gpt-oss alternates gate and up rows. The others keep them in halves."""
    return sum(len(part.row_sections) for part in gate_up.parts) == 1


def activate(merged: Tensor, interleaved: bool) -> Tensor:
    """[M, 2 * width] -> [M, width]"""
    gate, up = (merged[:, ::2], merged[:, 1::2]) if interleaved else merged.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


def draw_mlp_trials(
    gate_up: Linear,
    down: Linear,
    arithmetic: Arithmetic,
    rows_by_batch: Mapping[int, int],
    rank: int,
    world: int,
) -> dict[int, list[MlpTrial]]:
    """Seeded, so every rank draws the same."""
    dtype, activations, generator = arithmetic.dtype, arithmetic.activations, torch.Generator().manual_seed(0)
    draws = [draw for rows in rows_by_batch.values() for draw in (Draw(rows, "plain"), Draw(rows, "outliers"))]
    inputs = [LinearOperands(gate_up).draw(draw, arithmetic)[0] for draw in draws]
    columns, interleaved = make_trials(gate_up, inputs, arithmetic), is_interleaved(gate_up)
    exact = [activate(trial.expected, interleaved) for trial in columns]

    # Each rank quantizes its own columns, so a scale that spans K differs from the unsharded one, and rightly.
    given: list[list[Tensor]] = [[] for _ in exact]
    operands: list[list[Tensor]] = [[] for _ in exact]
    for any_rank in range(world):
        shard = down.shard("row", any_rank, world)
        for hidden, slices, pieces in zip(exact, given, operands, strict=True):
            slices.append(settle(hidden.chunk(world, dim=1)[any_rank].to(dtype), shard, activations, generator))
            pieces.append(shard.parts[0].operand(slices[-1], activations))
    (part,) = down.parts
    whole = [part.operand(hidden, activations) for hidden in exact]
    joined = [*(torch.cat(pieces, 1) for pieces in operands), *whole]
    products = make_trials(Linear((Part(part.weight),)), joined, replace(arithmetic, activations=None))

    limits = limits_for(down, arithmetic)
    growth = math.sqrt(1 + (world - 1) / 4)  # the all-reduce rounds once more for each rank
    limits = Limits(limits.rms * growth, limits.bias * growth)
    trials = []
    for i, column in enumerate(columns):
        row = replace(products[i], inputs=(given[i][rank],), limits=limits)
        # In between, x cannot be kept off rounding boundaries: two right runs can each be a quantization error away.
        rounded = float((whole[i] - part.rotate(exact[i])).norm() / whole[i].norm())
        limit = 2 * rounded + 2 * column.limits.rms + row.limits.rms
        own = [_own_columns(merged, interleaved, rank, world) for merged in (column.expected, column.magnitude)]
        mine = replace(column, expected=own[0], magnitude=own[1])
        trials.append(MlpTrial(mine, row, products[len(exact) + i].expected, limit))
    return {batch: trials[2 * i : 2 * i + 2] for i, batch in enumerate(rows_by_batch)}


def _own_columns(merged: Tensor, interleaved: bool, rank: int, world: int) -> Tensor:
    return torch.cat([half.chunk(world, dim=1)[rank] for half in merged.chunk(1 if interleaved else 2, dim=1)], dim=1)
