"""Each operation that has no file of its own in this run, such as one that a --kernel-file defines."""

import pytest


@pytest.mark.each_operation  # as test_rmsnorm, and so on
def test_operation(case, timed):
    with timed(case) as kernel:
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
