"""Splitting a layer's experts over ranks is exact, in every format: by their width with its padding, and by expert."""

import math
from dataclasses import dataclass, replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.operations.moe.layer import GATINGS, Expert, MoeLayer, has_gate
from quantbench.operations.moe.splitting import Split

PROPERTY = settings(
    max_examples=12, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
VARIANTS = {
    "fp8": [":block", ":tensor", ":channel"],
    "int8": [":block", ":tensor", ":channel"],
    "int4": [":g32", ":g16:sym", ":channel"],
    "paro_int4": [":g32:r32", ":g16:r32"],
    "paro_mxfp4": [":r32"],
}


@dataclass(repr=False)
class Example:
    layer: MoeLayer
    split: Split
    x: torch.Tensor  # [M, H]
    ids: torch.Tensor  # [M, top_k]
    weights: torch.Tensor

    def __repr__(self):
        return f"{self.split}, {self.layer.activation}, ids={self.ids.tolist()}"

    def shards(self):
        return [self.layer.shard(self.split, rank) for rank in range(self.split.world)]

    def assert_shards_sum_to_the_whole(self):
        whole = output_of(self.layer, self.x, self.ids, self.weights)
        shares = (
            output_of(shard, self.x, self.split.local_ids(self.ids, rank), self.weights)
            for rank, shard in enumerate(self.shards())
        )
        torch.testing.assert_close(sum(shares), whole, rtol=0, atol=1e-12 * float(whole.abs().max()))


def output_of(layer, x, ids, weights):
    y = torch.zeros_like(x)
    for number, expert in enumerate(layer.experts):
        biases = [0 if bias is None else bias for bias in (expert.gate_up_bias, expert.down_bias)]
        hidden = layer.activate(expert.gate_up.reference(x) + biases[0])
        y += (expert.down.reference(hidden) + biases[1]) * (weights * (ids == number)).sum(1, keepdim=True)
    return y


@st.composite
def examples(draw, format_name, by_expert):
    request = format_name + draw(st.sampled_from(VARIANTS.get(format_name, [""])))
    wide = choose_scheme(request, 4096)
    hidden = math.lcm(32, wide.column_alignment if wide.code_bits < 8 else 1)
    scheme = choose_scheme(request, hidden)
    world = draw(st.sampled_from([2, 4, 3, 8, 1]))
    count = world + draw(st.integers(0, 2)) if by_expert else draw(st.integers(1, 2))
    # Blocks seldom divide among the ranks, and the 8-bit formats may end on part of one.
    step = math.lcm(world, scheme.column_alignment if scheme.code_bits < 8 else 24)
    width = step * draw(st.integers(1, 1 if by_expert else 7))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    activation = draw(st.sampled_from(sorted(GATINGS)))
    if format_name == "int4" and scheme.block[1] and draw(st.booleans()):
        scheme = replace(scheme, act_order=True)

    def part(rows, columns):
        # Every row and column has a size of its own, so that any scale in the wrong place shows.
        gains = torch.rand(rows, 1, generator=generator) * torch.rand(1, columns, generator=generator) + 0.05
        encoded = encode_part(torch.randn(rows, columns, generator=generator) * gains, scheme, seed=rows)
        if not scheme.act_order:
            return encoded
        group_index = (torch.randperm(columns, generator=generator) // scheme.block[1]).int()
        return replace(encoded, weight=replace(encoded.weight, group_index=group_index))

    def expert():
        biases = [torch.randn(size, generator=generator) for size in (2 * width, hidden) if activation == "gpt_oss"]
        gate_up = Linear(tuple(part(width, hidden) for _ in range(2 if has_gate(activation) else 1)))
        return Expert(gate_up, Linear((part(hidden, width),)), *biases)

    layer = MoeLayer(tuple(expert() for _ in range(count)), draw(st.integers(1, count)), activation, count)
    x = torch.randn(draw(st.integers(1, 4)), hidden, generator=generator, dtype=torch.float64)
    ids = torch.rand(len(x), count, generator=generator).argsort(1)[:, : layer.top_k]
    weights = torch.rand(ids.shape, generator=generator, dtype=torch.float64)
    return Example(layer, Split(count, width, scheme, world, by_expert), x, ids, weights)


@PROPERTY
@given(data=st.data())
def test_shards_by_width_are_the_wholes_channels_and_their_outputs_sum(format_name, data):
    example = data.draw(examples(format_name, by_expert=False))
    shards, width = example.shards(), example.layer.intermediate_size
    assert len({shard.intermediate_size for shard in shards}) == 1
    for number, whole in enumerate(example.layer.experts):
        pieces = [shard.experts[number] for shard in shards]
        gate_up = torch.cat(
            [piece.gate_up.dequantize().unflatten(0, (len(whole.gate_up.parts), -1)) for piece in pieces], dim=1
        )
        assert torch.equal(gate_up[:, :width].flatten(0, 1), whole.gate_up.dequantize())
        assert not gate_up[:, width:].any()
        down = torch.cat([piece.down.dequantize() for piece in pieces], dim=1)
        assert torch.equal(down[:, :width], whole.down.dequantize())
    example.assert_shards_sum_to_the_whole()


@PROPERTY
@given(data=st.data())
def test_shards_by_expert_hold_each_expert_once_and_their_outputs_sum(format_name, data):
    example = data.draw(examples(format_name, by_expert=True))
    shards = example.shards()
    assert [expert for shard in shards for expert in shard.experts] == list(example.layer.experts)
    counts = [len(shard.experts) for shard in shards]
    assert counts == sorted(counts, reverse=True), "rank 0 is the one that is timed, so none may have more"
    assert counts[0] - counts[-1] <= 1
    example.assert_shards_sum_to_the_whole()
