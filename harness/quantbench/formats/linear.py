"""A linear layer, y = x @ W.T, as one or more projections merged along N."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from quantbench.errors import InputError
from quantbench.formats.activations import SUM_BLOCK, quantizer_named
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import Scheme, blocks_along
from quantbench.formats.splits import MAX_WORLD, Section, rank_columns, rank_rows, require_split, split_obstacle
from quantbench.formats.weight import Weight, copy_to


@dataclass(frozen=True, eq=False)
class Part:
    """One projection, with its own scales and rotation."""

    weight: Weight
    rotation: Rotation | None = None
    sections: tuple[Section, ...] = ()  # none: the rows can be cut anywhere
    # How its checkpoint says that x is quantized, such as "int8/static", whose scale is weight.input_scale.
    activations: str | None = None

    @property
    def scheme(self) -> Scheme:
        if self.rotation is None or not self.rotation.rounds:
            return self.weight.scheme
        return replace(
            self.weight.scheme, rotation_group=self.rotation.group_size, rotation_rounds=self.rotation.rounds
        )

    @property
    def row_sections(self) -> tuple[Section, ...]:
        return self.sections or (Section(self.weight.shape[0]),)

    def rotate(self, x: Tensor) -> Tensor:
        return x if self.rotation is None else self.rotation.apply(x)

    def operand(self, x: Tensor, activations: str | None) -> Tensor:
        """[M, K] -> float64 [M, K]: what the weight is multiplied with"""
        rotated = self.rotate(x.double())
        return rotated if activations is None else quantizer_named(activations).apply(rotated, self.weight)

    def operand_and_surplus(self, x: Tensor, activations: str | None) -> tuple[Tensor, Tensor | None]:
        """With what Q8_1's block sums add, for `products`."""
        rotated = self.rotate(x.double())
        if activations is None:
            return rotated, None
        quantizer = quantizer_named(activations)
        return quantizer.values(rotated, self.weight), quantizer.surplus(rotated, self.weight)

    def products(self, operand: Tensor, surplus: Tensor | None = None) -> Iterator[tuple[Weight, Tensor, Tensor]]:
        """The one float64 reference, a few rows at a time: those rows, their float32 values, and float64 [M, rows]."""
        for _, chunk in self.weight.row_chunks():
            values = chunk.decode()
            product = operand @ values.double().T
            if surplus is not None:
                product += surplus @ block_offsets(chunk).double().T
            yield chunk, values, product

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Part":
        rotation = self.rotation.map_tensors(change) if self.rotation else None
        return replace(self, weight=self.weight.map_tensors(change), rotation=rotation)

    def padded(self, sections: tuple[Section, ...], in_features: int) -> "Part":
        """With zeros after the last row and column."""
        shape = sum(section.rows for section in sections), in_features
        grown: dict[str, Any] = {}
        for name, tile in self.weight.tiles().items():
            tensor = getattr(self.weight, name)
            rows, columns = map(blocks_along, shape, tile)
            # Under act-order, a tile that spans K has a column for each group.
            grown[name] = torch.nn.functional.pad(tensor, (0, max(columns - tensor.shape[1], 0), 0, rows - len(tensor)))
        return replace(self, weight=replace(self.weight, **grown), sections=sections)

    def shard(self, axis: str, rank: int, world: int) -> "Part":
        if axis == "column":
            weight = self.weight.take_rows(rank_rows(self.row_sections, rank, world))
            return replace(self, weight=weight, sections=tuple(section.shard(world) for section in self.sections))
        columns = rank_columns(self.weight.shape[1], rank, world)
        rotation = self.rotation.take_columns(columns) if self.rotation else None
        return replace(self, weight=self.weight.take_columns(columns), rotation=rotation)


def block_offsets(weight: Weight) -> Tensor:
    """float32 [N, K/32]: what Q8_1's block sums are multiplied with"""
    assert isinstance(weight, Int4Weight)
    return weight.offsets()[:, ::SUM_BLOCK]


@dataclass(frozen=True, eq=False)
class Linear:
    parts: tuple[Part, ...]

    @property
    def format(self) -> str:
        return self.parts[0].scheme.format

    @property
    def activations(self) -> str | None:
        """How its checkpoint says that x is quantized, for `reference`. None where x stays in float."""
        if len(declared := {part.activations for part in self.parts}) > 1:
            raise InputError("these projections quantize x in different ways: load them one by one")
        return declared.pop()

    @property
    def in_features(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def out_features(self) -> int:
        return sum(part.weight.shape[0] for part in self.parts)

    @property
    def bits_per_weight(self) -> float:
        """With scales, zero points and rotations, at the widths that checkpoints store them in."""
        bits = sum(part.scheme.stored_bits(*part.weight.shape) for part in self.parts)
        return bits / (self.out_features * self.in_features)

    def dequantize(self) -> Tensor:
        """float32 [N, K], as stored: for ParoQuant, in the rotated basis"""
        return torch.cat([part.weight.decode() for part in self.parts])

    def reference(self, x: Tensor, activations: str | None = None) -> Tensor:
        """[M, K] -> float64 [M, N]. Rotates x, and quantizes it as `activations` names."""
        if x.ndim != 2 or x.shape[1] != self.in_features:
            raise InputError(f"x has shape {list(x.shape)}: this layer takes [M, {self.in_features}]")
        by_part = (part.products(*part.operand_and_surplus(x, activations)) for part in self.parts)
        return torch.cat([product for chunks in by_part for *_, product in chunks], dim=1)

    def shard(self, axis: str, rank: int, world: int) -> Self:
        """What one rank holds. "column" splits N, so outputs concatenate; "row" splits K, so they sum."""
        if axis not in ("column", "row"):
            raise InputError(f'unknown split {axis!r}: use "column" (along N) or "row" (along K)')
        if not 0 <= rank < world <= MAX_WORLD:
            raise InputError(f"there is no rank {rank} of {world}: use 0 <= rank < world <= {MAX_WORLD}")
        if world == 1:
            return self

        def obstacle(size: int) -> str | None:
            found = (split_obstacle(p.scheme, p.row_sections, self.in_features, axis, size) for p in self.parts)
            return next(filter(None, found), None)

        require_split(f"this layer by {axis}", world, obstacle)
        # A copy, so that the shard is contiguous and does not keep the whole alive.
        return replace(self, parts=tuple(part.shard(axis, rank, world) for part in self.parts)).copy()

    def without_smoothing(self) -> Self:
        """As kernels take it: only ParoQuant's apply a scale to each channel of x."""
        return replace(
            self, parts=tuple(p if p.scheme.rotation_group else replace(p, rotation=None) for p in self.parts)
        )

    def copy(self, device: torch.device | None = None) -> Self:
        """The same layer in contiguous memory of its own."""
        return replace(self, parts=tuple(part.map_tensors(partial(copy_to, device=device)) for part in self.parts))
