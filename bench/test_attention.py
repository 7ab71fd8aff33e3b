"""Decode attention over a paged KV cache, for M requests. Select with --op=attention, or by naming this file."""

import pytest


@pytest.mark.operation("attention")
def test_attention(case, timed):
    with timed(case) as kernel:  # prepared in a worker process
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
