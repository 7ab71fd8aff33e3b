"""Every kernel on every shape class, format and M that the options select."""


def test_linear(case, timed):
    with timed(case) as kernel:
        kernel.check_before_timing()
        kernel.time()
        kernel.check_after_timing()
