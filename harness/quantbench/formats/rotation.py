"""ParoQuant's transform: a scale per channel, then rounds of pairwise rotations inside each group of channels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.weight import TensorRecord, chunk_rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotation(TensorRecord):
    theta: Tensor  # [rounds, K/2], radians
    pairs: Tensor  # int16 [rounds, K]; each run of group_size permutes 0..group_size-1, and entries 2t, 2t+1 are pair t
    channel_scales: Tensor  # [1, K]; x is multiplied by it
    group_size: int

    @classmethod
    def draw(cls, channel_scales: Tensor, group_size: int, rounds: int, generator: torch.Generator) -> Self:
        """Random pairs and angles. ParoQuant trains them, which lowers the error and leaves the cost unchanged."""
        channels = channel_scales.numel()
        pairs = torch.rand(rounds, channels // group_size, group_size, generator=generator).argsort(-1)
        theta = (torch.rand(rounds, channels // 2, generator=generator) - 0.5) * torch.pi
        return cls(
            theta=theta.half(),
            pairs=pairs.flatten(1).to(torch.int16),
            channel_scales=channel_scales.reshape(1, -1).half(),
            group_size=group_size,
        )

    @classmethod
    def of_scales(cls, channel_scales: Tensor) -> Self:
        """The scales alone, with no round of rotations. A format does not count this as a rotation."""
        channels = channel_scales.numel()
        theta, pairs = torch.empty(0, channels // 2), torch.empty(0, channels, dtype=torch.int16)
        return cls(theta=theta, pairs=pairs, channel_scales=channel_scales.reshape(1, -1), group_size=1)

    @property
    def rounds(self) -> int:
        return len(self.theta)

    def equals(self, other: "Rotation") -> bool:
        return all(
            torch.equal(getattr(self, name), getattr(other, name)) for name in ("theta", "pairs", "channel_scales")
        )

    def pairs_are_permutations(self) -> bool:
        ordered = self.pairs.reshape(-1, self.group_size).sort(-1).values
        return bool((ordered == torch.arange(self.group_size)).all())

    def apply(self, x: Tensor) -> Tensor:
        """[M, K] -> [M, K], in the basis of the stored weight and in x's dtype"""
        return self._turn(x * self.channel_scales.to(x.dtype), self._matrices)

    def undo(self, rotated: Tensor) -> Tensor:
        return self._turn(rotated, self._matrices.mT) / self.channel_scales.to(rotated.dtype)

    def apply_to_weight(self, weight: Tensor) -> Tensor:
        """[N, K] -> [N, K], such that apply(x) @ result.T equals x @ weight.T"""
        return self._turn(weight / self.channel_scales.to(weight.dtype), self._matrices)

    def undo_on_weight(self, rotated: Tensor) -> Tensor:
        return self._turn(rotated, self._matrices.mT) * self.channel_scales.to(rotated.dtype)

    def take_columns(self, columns: range) -> Self:
        # Pairs are local to their group, so they need no rebasing.
        return replace(
            self,
            theta=self.theta[:, columns.start // 2 : columns.stop // 2],
            pairs=self.pairs[:, columns.start : columns.stop],
            channel_scales=self.channel_scales[:, columns.start : columns.stop],
        )

    @cached_property
    def _matrices(self) -> Tensor:
        """float64 [groups, group_size, group_size]: all rounds as one orthogonal matrix per group"""
        size, device = self.group_size, self.pairs.device
        channels = self.pairs.shape[1]
        group_start = torch.arange(channels, device=device) // size * size
        # Row k says how much of each of its group's inputs ends up in channel k.
        mix = torch.eye(size, dtype=torch.float64, device=device).repeat(channels // size, 1)
        for pairs, theta in zip(self.pairs + group_start, self.theta.double(), strict=True):
            first, second = pairs[0::2], pairs[1::2]
            cos, sin, a, b = theta.cos()[:, None], theta.sin()[:, None], mix[first], mix[second]
            mix[first], mix[second] = cos * a + sin * b, cos * b - sin * a
        return mix.view(-1, size, size).mT

    def _turn(self, values: Tensor, matrices: Tensor) -> Tensor:
        turned = torch.empty_like(values, memory_format=torch.contiguous_format)
        matrices = matrices.to(values.dtype)
        for rows in chunk_rows(*values.shape):
            groups = values[rows].unflatten(1, (-1, self.group_size)).transpose(0, 1)  # [groups, rows, group_size]
            turned[rows] = (groups @ matrices).transpose(0, 1).flatten(1)
        return turned
