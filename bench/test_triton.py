"""A GPU target's Triton kernels, checked without the GPU. These run when -m or -k names the target."""


def test_compiles(compile_case, offline):
    """Without spills, within the target's shared memory, and to the tensor-core instruction that it declares."""
    offline.compile(compile_case)


def test_is_right_when_interpreted(small_case, offline):
    offline.interpret(small_case)
