"""A layer's routed experts, at M tokens. Select with --op=moe, or by naming this file."""

import pytest


@pytest.mark.operation("moe")
def test_moe(case, timed):
    with timed(case) as kernel:  # prepared in a worker process
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
