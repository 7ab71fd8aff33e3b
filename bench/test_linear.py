"""A linear layer, y = x @ W.T: every kernel on every shape class, format and M that the options select."""

import pytest


@pytest.mark.operation("linear")
def test_linear(case, timed):
    with timed(case) as kernel:  # prepared in a worker process
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
