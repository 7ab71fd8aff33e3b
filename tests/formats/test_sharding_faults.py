"""The properties in bench/test_sharding.py catch planted faults."""

import runpy
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quantbench.formats import linear
from quantbench.formats.int4 import Int4Weight
from quantbench.formats.linear import Linear
from quantbench.formats.rotation import Rotation
from quantbench.formats.splits import rank_rows
from quantbench.formats.weight import Weight
from support.samples import ROOT

PROPERTIES = runpy.run_path(str(ROOT / "bench" / "test_sharding.py"))
COLUMN = PROPERTIES["test_column_shards_are_the_rows_of_the_whole_and_their_outputs_concatenate"]
ROW = PROPERTIES["test_row_shards_are_the_columns_of_the_whole_and_their_outputs_sum"]
take, take_rotation, shard = Weight._take, Rotation.take_columns, Linear.shard


def sections_cut_as_one_block(sections, rank, world):
    length = sum(section.shard(world).rows for section in sections)
    start = min(rank * length, sum(section.rows for section in sections) - length)
    return [range(start, start + length)]


def kv_heads_dealt_round_robin(sections, rank, world):
    ranks = [rank % s.heads * (world // s.heads) if s.replicate else rank for s in sections]
    return [rank_rows(sections, dealt_rank, world)[i] for i, dealt_rank in enumerate(ranks)]


def first_ranks(tensor):
    def faulty(self, dim, ranges):
        first = take(self, dim, [range(len(run)) for run in ranges])
        return replace(take(self, dim, ranges), **{tensor: getattr(first, tensor)})

    return faulty


def group_index_of_rank_0(self, columns):
    index = self.group_index
    return replace(Weight.take_columns(self, columns), group_index=None if index is None else index[: len(columns)])


def angles_of_rank_0(self, columns):
    return replace(take_rotation(self, columns), theta=self.theta[:, : len(columns) // 2])


def one_global_scale_for_all_parts(self, *split):
    parts = shard(self, *split).parts
    largest = max(part.weight.global_scale for part in parts)
    return Linear(tuple(replace(part, weight=replace(part.weight, global_scale=largest)) for part in parts))


def one_rotation_for_all_parts(self, *split):
    parts = shard(self, *split).parts
    return Linear(tuple(replace(part, rotation=parts[0].rotation) for part in parts))


@pytest.mark.parametrize(
    ("prop", "format_name", "owner", "name", "fault"),
    [
        (COLUMN, "dense", linear, "rank_rows", sections_cut_as_one_block),
        (COLUMN, "int8", linear, "rank_rows", kv_heads_dealt_round_robin),
        (COLUMN, "fp8", Weight, "_take", first_ranks("scales")),
        (COLUMN, "nvfp4", Linear, "shard", one_global_scale_for_all_parts),
        (COLUMN, "paro_mxfp4", Linear, "shard", one_rotation_for_all_parts),
        (ROW, "mxfp4", Weight, "_take", first_ranks("scales")),
        (ROW, "int4", Weight, "_take", first_ranks("zeros")),
        (ROW, "int4", Int4Weight, "take_columns", group_index_of_rank_0),
        (ROW, "paro_int4", Rotation, "take_columns", angles_of_rank_0),
    ],
)
def test_a_planted_fault_breaks_a_property(monkeypatch, prop, format_name, owner, name, fault):
    @settings(PROPERTIES["PROPERTY"], phases=[Phase.generate], report_multiple_bugs=False)
    @given(st.data())
    def without_shrinking(data):
        prop.hypothesis.inner_test(format_name, data)

    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        without_shrinking()
