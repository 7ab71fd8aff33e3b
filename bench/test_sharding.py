"""Tensor-parallel sharding is exact, for every format and on every rank.

The one exception is activation quantization whose scale spans K: under a row split each rank sees only its own
columns of x, takes its own scale, and so rounds differently from the unsharded layer.
"""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.formats.splits import Section
from quantbench.runner.devices import torch_threads

PROPERTY = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
VARIANTS = {
    "fp8": [":tensor", ":channel", ":block"],
    "int8": [":tensor", ":channel", ":block"],
    "int4": [":g32", ":g64:sym", ":g128", ":channel"],
    "mxfp4": [":floor", ":even", ":rceil", ":ceil"],
    "paro_int4": [":g32:r32", ":g32:r64", ":g128:r128"],
    "paro_mxfp4": [":r32", ":r128"],
}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, threads that share a tiny tensor spend minutes waiting for each other."""
    with torch_threads(1):
        yield


@dataclass(repr=False)
class Example:
    layer: Linear
    world: int
    x: torch.Tensor  # [M, K]

    def __repr__(self):
        parts = [(part.scheme.label, part.weight.shape, part.sections) for part in self.layer.parts]
        return f"world={self.world}, parts={parts}"

    def shards(self, axis):
        return [self.layer.shard(axis, rank, self.world) for rank in range(self.world)]

    def rows_of(self, rank):
        """Worked out head by head, apart from the code under test."""
        rows, offset = [], 0
        for section in (section for part in self.layer.parts for section in part.sections):
            heads = torch.arange(offset, offset + section.rows).chunk(section.heads)
            if len(heads) < self.world:
                heads = [head for head in heads for _ in range(self.world // len(heads))]
            rows.append(torch.cat(heads).chunk(self.world)[rank])
            offset += section.rows
        return torch.cat(rows)


@st.composite
def examples(draw, format_name):
    request = format_name + draw(st.sampled_from(VARIANTS.get(format_name, [""])))
    world = draw(st.sampled_from([2, 4, 3, 8, 1]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    scheme = choose_scheme(request, 128)
    in_features = world * scheme.column_alignment * draw(st.integers(1, 3))

    def section():
        fewer_heads = [heads for heads in range(1, world) if world % heads == 0]
        heads = draw(st.sampled_from([world, *fewer_heads, 2 * world]))
        head_rows = scheme.row_alignment if scheme.row_alignment > 1 else draw(st.integers(1, 5))
        return Section(heads * head_rows, heads, replicate=heads < world)

    def part(most_sections):
        sections = tuple(section() for _ in range(draw(st.integers(1, most_sections))))
        shape = sum(section.rows for section in sections), in_features
        # Every row, column and part has a size of its own, so that any scale in the wrong place shows.
        gains = torch.rand(shape[0], 1, generator=generator) * torch.rand(1, shape[1], generator=generator) + 0.05
        values = torch.randn(shape, generator=generator) * gains * draw(st.sampled_from([0.02, 1.0, 30.0]))
        return replace(encode_part(values, scheme, seed=draw(st.integers(0, 99))), sections=sections)

    most = 3 if scheme.row_alignment == 1 else 2
    parts = [part(most) for _ in range(draw(st.integers(1, most)))]
    if format_name == "int4" and scheme.block[1] and draw(st.booleans()):
        parts = [in_act_order(part, generator) for part in parts]
    x = torch.randn(draw(st.integers(1, 4)), in_features, generator=generator, dtype=torch.float64)
    return Example(Linear(tuple(parts)), world, x)


def in_act_order(part, generator):
    weight = part.weight
    group_index = (torch.randperm(weight.shape[1], generator=generator) // weight.group_size).int()
    return replace(part, weight=replace(weight, group_index=group_index, scheme=replace(weight.scheme, act_order=True)))


def assert_same_to_float64(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12 * float(expected.abs().max()))


def row_sum(example, activations=None):
    pieces = zip(example.shards("row"), example.x.chunk(example.world, dim=1), strict=True)
    return sum(shard.reference(x, activations=activations) for shard, x in pieces)


@PROPERTY
@given(data=st.data())
def test_column_shards_are_the_rows_of_the_whole_and_their_outputs_concatenate(format_name, data):
    example = data.draw(examples(format_name))
    activations = data.draw(st.sampled_from([None, "int8/token", "e4m3/token"]))
    whole, expected = example.layer.dequantize(), example.layer.reference(example.x, activations=activations)
    gathered = torch.full_like(expected, math.nan)
    for rank, shard in enumerate(example.shards("column")):
        rows = example.rows_of(rank)
        assert torch.equal(shard.dequantize(), whole[rows])
        gathered[:, rows] = shard.reference(example.x, activations=activations)
        assert_same_to_float64(gathered[:, rows], expected[:, rows])
    assert_same_to_float64(gathered, expected)


@PROPERTY
@given(data=st.data())
def test_row_shards_are_the_columns_of_the_whole_and_their_outputs_sum(format_name, data):
    example = data.draw(examples(format_name))
    slices = example.layer.dequantize().chunk(example.world, dim=1)
    for shard, expected in zip(example.shards("row"), slices, strict=True):
        assert torch.equal(shard.dequantize(), expected)
    assert_same_to_float64(row_sum(example), example.layer.reference(example.x))


@PROPERTY
@given(example=examples("paro_int4"))
def test_a_rotation_is_undone_by_its_inverse_on_every_rank(example):
    for shard, x in zip(example.shards("row"), example.x.chunk(example.world, dim=1), strict=True):
        for part in shard.parts:
            rotated = part.rotation.apply(x)
            assert not torch.allclose(rotated, x)
            assert_same_to_float64(part.rotation.undo(rotated), x)


@PROPERTY
@given(example=examples("paro_mxfp4"), activations=st.sampled_from(["int8/32", "mxfp4"]))
def test_activation_scales_per_block_survive_a_row_split(example, activations):
    assert_same_to_float64(row_sum(example, activations), example.layer.reference(example.x, activations=activations))


@PROPERTY
@given(example=examples("mxfp4").filter(lambda example: example.world > 1))
def test_the_exception_activation_scales_per_token_differ_under_a_row_split(example):
    layer, x = example.layer, example.x
    split, whole = row_sum(example, "int8/token"), layer.reference(x, activations="int8/token")
    assert (split - whole).abs().max() > 1e-9 * whole.abs().max()

    # The split is still exact, for the scales that the ranks take.
    steps = [piece.abs().amax(1, keepdim=True) / 127 for piece in x.chunk(example.world, dim=1)]
    rounded = [(piece / step).round() * step for piece, step in zip(x.chunk(example.world, dim=1), steps, strict=True)]
    assert_same_to_float64(split, layer.reference(torch.cat(rounded, dim=1)))
