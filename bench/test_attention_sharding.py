"""Splitting attention by heads is exact, for every cache format and on every rank."""

from dataclasses import replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from quantbench.operations.attention.cache import CACHE_FORMATS
from quantbench.operations.attention.contents import Contents
from quantbench.operations.attention.operands import AttentionOperands
from quantbench.operations.attention.requests import Requests
from quantbench.operations.attention.sites import Geometry
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic

PROPERTY = settings(
    max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def splits(draw):
    """A whole layer, and its shard on each rank."""
    world = draw(st.sampled_from([2, 4, 3, 6, 1]))
    kv_heads = draw(st.sampled_from([*(heads for heads in range(1, world) if world % heads == 0), world, 2 * world]))
    heads = max(kv_heads, world) * draw(st.integers(1, 3))
    geometry = Geometry(heads, kv_heads, 16, 0.3, draw(st.sampled_from([None, 20])))
    requests = Requests(draw(st.integers(1, 60)), draw(st.integers(1, 2)), geometry.window)
    whole = AttentionOperands(Contents(geometry, requests), draw(st.sampled_from(CACHE_FORMATS)))
    return whole, [replace(whole, rank=rank, world=world) for rank in range(world)]


@PROPERTY
@given(split=splits())
def test_a_rank_holds_exactly_the_kv_heads_that_its_query_heads_read(split):
    whole, shards = split
    geometry, cpu = whole.contents.geometry, torch.device("cpu")
    # Worked out head by head, apart from the code under test.
    read_by = (torch.arange(geometry.heads) // (geometry.heads // geometry.kv_heads)).chunk(len(shards))
    every = whole.copy(cpu, 0).dequantize()
    for shard, heads in zip(shards, read_by, strict=True):
        for own, of_all in zip(shard.copy(cpu, 0).dequantize(), every, strict=True):
            assert torch.equal(own, of_all[:, heads.unique()])
        assert shard.stored_bytes * geometry.kv_heads == whole.stored_bytes * len(heads.unique())


@PROPERTY
@given(split=splits(), kind=st.sampled_from(["plain", "massive"]))
def test_the_ranks_outputs_concatenate_to_the_whole_layers(split, kind):
    whole, shards = split
    arithmetic, draw = Arithmetic(torch.bfloat16), Draw(whole.contents.requests.batch, kind)
    q, *pages = whole.draw(draw, arithmetic)
    pieces = zip(shards, q.chunk(len(shards), dim=1), strict=True)
    outputs = [shard.trials([(own, *pages)], arithmetic)[0].expected for shard, own in pieces]
    expected = whole.trials([(q, *pages)], arithmetic)[0].expected
    torch.testing.assert_close(torch.cat(outputs, dim=1), expected, rtol=0, atol=1e-11)


@PROPERTY
@given(kv_heads=st.integers(1, 8), group=st.integers(1, 8), world=st.integers(1, 16))
def test_a_split_is_refused_just_where_a_rank_would_get_a_part_of_a_head_or_of_two_groups(kv_heads, group, world):
    heads = kv_heads * group
    is_even = heads % world == 0 and (heads // world % group == 0 or group % (heads // world) == 0)
    assert (Geometry(heads, kv_heads, 16, 0.3).obstacle(world) is None) == is_even
