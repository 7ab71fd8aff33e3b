"""The work of our GPU kernels on mlp_down of the default model, against the limits that the manual gives."""

from dataclasses import replace

import pytest
import torch

from quantbench.formats.linear import Linear
from quantbench.runner.api.simulated_calls import simulated_gpu
from quantbench.simulator.counting import counting
from support.checking import built_in
from support.samples import make_layer

pytestmark = pytest.mark.slow

K, N, DRAWN_ROWS = 8704, 5120, 16
LIMITS = [  # instructions for each weight at M=16, and launches
    ("sm70", "cuda_int4", 6, 1),
    ("sm70", "cuda_mxfp4", 7, 1),
    ("sm70", "cuda_nvfp4", 7, 1),
    ("sm70", "cuda_fp8", 7, 1),
    ("sm70", "cuda_int8", 7, 1),
    ("sm70", "cuda_paro_int4", 6, 2),
    ("sm70", "cuda_paro_mxfp4_two_pass", 7, 3),
    ("sm70", "cuda_paro_mxfp4_fused", 7, 2),
    ("sm70", "cuda_paro_mxfp4_single", 7, 2),
    ("sm80", "cuda_int8", 1.5, 2),
    ("sm89", "cuda_fp8", 1.5, 2),
    ("sm120", "cuda_int4", 4, 1),
    ("sm120", "cuda_fp8", 1.5, 2),
    ("sm120", "cuda_int8", 1.5, 2),
    ("sm120", "cuda_mxfp4_w4a4", 1.2, 2),
    ("sm120", "cuda_nvfp4_w4a4", 1.2, 2),
]


def mlp_down(request):
    """A few rows again and again, since the work does not depend on the values."""
    (part,) = make_layer(request, K, DRAWN_ROWS).parts
    weight = part.weight.map_tensors(lambda tensor: tensor.repeat(N // DRAWN_ROWS, 1) if tensor.ndim else tensor)
    return Linear((replace(part, weight=weight),))


def count(target, name, first_blocks=None):
    """The work at M=1 and at M=16, and the bytes of codes and scales."""
    kernel, found = built_in(name), []
    layer = mlp_down(kernel.formats[0])
    with simulated_gpu(target) as gpu:
        call = kernel.prepare(layer, target)
        for m in (1, 16):
            with counting(first_blocks) as work:
                gpu.call(call, torch.ones(m, K, dtype=kernel.dtype_on(target)))
            found.append(work)
    return *found, layer.parts[0].weight.scheme.stored_bits(N, K) / 8


def assert_reads_little_and_meets_no_bank_conflict(work, stored_bytes):
    assert stored_bytes <= work.total.global_bytes <= 1.25 * stored_bytes
    assert work.total.shared_wavefronts == work.total.fewest_wavefronts > 0


@pytest.mark.parametrize(("target", "name", "instructions", "launches"), LIMITS)
def test_cuda_kernels(target, name, instructions, launches):
    one, sixteen, stored_bytes = count(target, name, first_blocks=8)  # here, every cluster does as much as the first
    assert 32 * sixteen.total.instructions <= instructions * K * N
    assert sixteen.launches == launches
    assert_reads_little_and_meets_no_bank_conflict(one, stored_bytes)


def test_triton_int4_on_sm120():
    one, sixteen, stored_bytes = count("sm120", "triton_int4")
    assert 32 * sixteen.total.instructions <= 6 * K * N
    assert sixteen.total.global_bytes <= 2 * (K * N / 2)
    assert_reads_little_and_meets_no_bank_conflict(one, stored_bytes)
