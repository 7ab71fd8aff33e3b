"""Every kernel on every shape class, format and M that the options select."""

import pytest


@pytest.mark.each_operation  # as test_linear, and so on
def test_operation(case, timed):
    with timed(case) as kernel:
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
