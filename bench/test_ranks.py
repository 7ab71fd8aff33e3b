"""Tensor parallelism as real processes. Select with `-m ranks`."""

import pytest


@pytest.mark.ranks
def test_mlp(mlp_case, on_ranks):
    """Gate and up split by column, down split by row, and an all-reduce: equal to the unsharded MLP."""
    on_ranks(mlp_case)
