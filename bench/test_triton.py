"""What only the simulated GPU checks of a target's kernels. These run when -m or -k names the target."""


def test_compiles(compile_case, simulator):
    """Without spills, within the target's shared memory, and to the tensor-core instruction that it declares."""
    simulator.compile(compile_case)


def test_is_right_when_interpreted(small_case, simulator):
    """On ragged shapes, which no real model has."""
    simulator.check(small_case)
