"""What every format has in common: tensors that tile an [N, K] matrix, and so know how to be cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor

from quantbench.formats.schemes import WHOLE, Scheme, blocks_along, rounded_up

Tile = tuple[int, int]  # the rows and columns of the matrix that one entry of a tensor covers

_CHUNK_WEIGHTS = 2**21


@dataclass(frozen=True)
class LegalValues:
    """What a checkpoint can hold in a format's `codes` and `scales`. formats/ranges.py draws from it."""

    codes: Mapping[str, Sequence[int]]  # the bytes of each range of codes
    largest_code: float
    scale_dtype: torch.dtype
    least_scale: float  # above zero
    largest_scale: float
    has_negative_scales: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorRecord:
    """A frozen record that can be copied with a function applied to each of its tensors."""

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(value) for name, value in values.items() if torch.is_tensor(value)}
        return replace(self, **changed)


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight(TensorRecord, ABC):
    scheme: Scheme
    input_scale: Tensor | None = None  # float32 [], if the checkpoint calibrated one for its activations

    @classmethod
    @abstractmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        """Quantize float [N, K] by rounding to nearest."""

    @abstractmethod
    def decode(self) -> Tensor:
        """float32 [N, K]"""

    @property
    def legal_values(self) -> LegalValues | None:
        """With None, no kernel is checked on extreme weights."""
        return None

    def term_sizes(self, decoded: Tensor) -> Tensor:
        """[N, K]: the size of what a kernel rounds when it forms each weight."""
        return decoded

    def tiles(self) -> dict[str, Tile]:
        """The tensors that grow with the matrix, the codes first. Any other is the same on every rank."""
        return {"codes": (1, 8 // self.scheme.code_bits), "scales": self.scheme.block}

    @property
    def shape(self) -> tuple[int, int]:
        name, (_, per_entry) = next(iter(self.tiles().items()))
        rows, entries = getattr(self, name).shape
        return rows, entries * per_entry

    def take_rows(self, ranges: Sequence[range]) -> Self:
        return self._take(0, ranges)

    def take_columns(self, columns: range) -> Self:
        return self._take(1, [columns])

    def repeated(self, rows: int) -> Self:
        """Its rows over and over."""
        grown: dict[str, Any] = {}
        for name, (extent, _) in self.tiles().items():
            tensor, count = getattr(self, name), blocks_along(rows, extent)
            grown[name] = tensor.repeat(blocks_along(count, len(tensor)), 1)[:count]
        return replace(self, **grown)

    def roll_rows(self, tensor: Tensor, steps: int, dim: int) -> Tensor:
        """A new tensor, with its N entries along `dim` moved so many places among the rows that share a scale."""
        if self.scheme.row_alignment == 1:
            return tensor.roll(steps, dim)
        return torch.cat([block.roll(steps, dim) for block in tensor.split(self.scheme.row_alignment, dim)], dim)

    def rolled(self, steps: int, device: torch.device) -> Self:
        """A copy, with its rows moved as `roll_rows` moves them."""
        by_row = [getattr(self, name) for name, (rows, _) in self.tiles().items() if rows == 1]

        def copied(tensor: Tensor) -> Tensor:
            if not any(tensor is moved for moved in by_row):
                return copy_to(tensor, device)
            # As bytes, since torch does not roll float8. A lone column counts as contiguous with any stride.
            as_bytes = tensor.contiguous().view(-1).view(torch.uint8).view(len(tensor), -1)
            return self.roll_rows(as_bytes, steps, 0).view(tensor.dtype).to(device)

        return self.map_tensors(copied)

    def row_chunks(self) -> Iterator[tuple[slice, Self]]:
        """Views of a few rows each, so that a large layer never has to exist in float all at once."""
        for rows in chunk_rows(*self.shape, self.scheme.row_alignment):
            yield rows, self.take_rows([range(rows.start, rows.stop)])

    def _take(self, dim: int, ranges: Sequence[range]) -> Self:
        taken: dict[str, Any] = {}
        for name, tile in self.tiles().items():
            if (extent := tile[dim]) != WHOLE:
                tensor = getattr(self, name)
                pieces = [tensor.narrow(dim, run.start // extent, blocks_along(len(run), extent)) for run in ranges]
                taken[name] = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
        return replace(self, **taken)


def copy_to(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor.to(device or tensor.device, copy=True, memory_format=torch.contiguous_format)


def weight_class(scheme: Scheme) -> type[Weight]:
    return import_module(f"{__package__}.{scheme.base}").WEIGHT


def chunk_rows(rows: int, columns: int, alignment: int = 1) -> Iterator[slice]:
    step = rounded_up(blocks_along(_CHUNK_WEIGHTS, columns), alignment)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def as_blocks(values: Tensor, block: Tile) -> Tensor:
    """[N, K] -> [row blocks, rows, column blocks, columns], with ragged edges padded by zeros"""
    rows, columns = (extent or length for extent, length in zip(block, values.shape, strict=True))
    padding = (0, -values.shape[1] % columns, 0, -values.shape[0] % rows)
    padded = torch.nn.functional.pad(values, padding) if any(padding) else values
    return padded.reshape(-1, rows, padded.shape[1] // columns, columns)


def block_amax(values: Tensor, block: Tile) -> Tensor:
    """[N, K] -> [row blocks, column blocks]"""
    return as_blocks(values, block).abs().amax(dim=(1, 3))


def blockwise(operation: Callable[[Tensor, Tensor], Tensor], values: Tensor, per_block: Tensor, block: Tile) -> Tensor:
    """Combine [N, K] with one number per block, such as its scale."""
    combined = operation(as_blocks(values, block), per_block[:, None, :, None])
    return combined.flatten(2).flatten(0, 1)[: values.shape[0], : values.shape[1]]
