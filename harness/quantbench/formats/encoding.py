"""Making a quantized projection: from a float weight, or from a seed."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantbench.formats.linear import Linear, Part
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import Scheme, blocks_along
from quantbench.formats.weight import weight_class

_SAMPLE_SHAPE = (512, 512)
_TYPICAL_WEIGHT = 0.02


def encode_part(values: Tensor, scheme: Scheme, seed: int = 0, rotation: Rotation | None = None) -> Part:
    """Quantize float [N, K]. If the scheme has a rotation and none is given, the seed chooses one."""
    if scheme.rotation_group and rotation is None:
        # Evens out half of the spread between columns, in place of ParoQuant's trained scales.
        norms = values.float().norm(dim=0)
        channel_scales = (norms / norms.mean()).sqrt().nan_to_num(1.0).clamp(0.25, 4)
        generator = torch.Generator().manual_seed(seed)
        rotation = Rotation.draw(channel_scales, scheme.rotation_group, scheme.rotation_rounds, generator)
    rotated = rotation.apply_to_weight(values.float()) if rotation else values
    return Part(weight_class(scheme).encode(rotated, scheme.without_rotation()), rotation)


def draw_part(out_features: int, in_features: int, scheme: Scheme, seed: int) -> Part:
    """A synthetic projection, at the speed of a copy: the codes and scales of a small encoded sample, repeated."""
    generator = torch.Generator().manual_seed(seed)
    # Rows and runs of columns differ in size, as in trained weights, so that a misplaced scale shows.
    gains = _log_normal((_SAMPLE_SHAPE[0], 1), generator) * _log_normal((1, _SAMPLE_SHAPE[1] // 128), generator)
    values = torch.randn(_SAMPLE_SHAPE, generator=generator) * gains.repeat_interleave(128, 1) * _TYPICAL_WEIGHT
    sample = weight_class(scheme).encode(values.bfloat16(), scheme.without_rotation())

    tensors: dict[str, Any] = {}
    for name, (rows, columns) in sample.tiles().items():
        shape = blocks_along(out_features, rows), blocks_along(in_features, columns)
        tensors[name] = _repeat_to_shape(getattr(sample, name).flatten(), shape)
    rotation = None
    if scheme.rotation_group:
        channel_scales = _log_normal((in_features,), generator)
        rotation = Rotation.draw(channel_scales, scheme.rotation_group, scheme.rotation_rounds, generator)
    return Part(replace(sample, **tensors), rotation)


def format_error(layer: Linear, source: Linear) -> float:
    """Relative L2 distance from the float weight, in that weight's own basis."""
    error = total = 0.0
    for part, original in zip(layer.parts, source.parts, strict=True):
        for rows, chunk in part.weight.row_chunks():
            decoded = part.rotation.undo_on_weight(chunk.decode()) if part.rotation else chunk.decode()
            expected = original.weight.take_rows([range(rows.start, rows.stop)]).decode().double()
            error += float((decoded - expected).square().sum())
            total += float(expected.square().sum())
    return math.sqrt(error / total) if total else 0.0


def _log_normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return (0.3 * torch.randn(shape, generator=generator)).exp()


def _repeat_to_shape(pool: Tensor, shape: tuple[int, int]) -> Tensor:
    # With a period that shares no factor with the row length, each row starts at another place in the pool.
    period = next(length for length in range(len(pool), 0, -1) if math.gcd(length, 2 * shape[1]) == 1)
    return pool[:period].repeat(blocks_along(math.prod(shape), period))[: math.prod(shape)].view(shape)
