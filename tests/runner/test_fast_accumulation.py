"""accumulate="fp8_fast", against an emulation of the FP8 tensor cores of Ada and Hopper."""

import pytest
import torch

from quantbench.errors import KernelFault
from quantbench.kernels.merging import channel_scales, stacked
from quantbench.operations.inputs import Draw
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.trial import Arithmetic
from quantbench.runner.checks.accuracy import check_output
from support.checking import built_in
from support.samples import make_layer

TERMS_A_STEP = {"sm89": 16, "sm90": 32}
KINDS = "plain", "outliers", "massive"


def exponent(values, least):
    return (torch.frexp(values).exponent - 1).clamp(min=least).masked_fill(values == 0, -60)


def cut(values, leading_exponent):
    """Towards zero, to 13 bits below that exponent's."""
    unit = torch.exp2(leading_exponent - 13.0)
    return (values / unit).trunc() * unit


def tensor_core_sums(x, weight, target):
    """E4M3 values, as float32 [..., M, K] and [..., N, K] -> [..., M, N]

    A step aligns its exact products and the running sum to the largest exponent among them, and cuts each.
    """
    sums = x.new_zeros(*x.shape[:-1], weight.shape[-2])
    sides = x.unsqueeze(-2), weight.unsqueeze(-3)
    by_step = (each.split(TERMS_A_STEP[target], -1) for each in (*sides, *(exponent(side, -6) for side in sides)))
    for left, right, left_exponents, right_exponents in zip(*by_step, strict=True):
        largest = torch.maximum((left_exponents + right_exponents).amax(-1), exponent(sums, -126))
        sums = cut(sums, largest) + cut(left * right, largest[..., None]).sum(-1)
        sums = cut(sums, exponent(sums, -126))
    return sums


def emulated(layer, x, target, pieces=1, added_in=torch.float32):
    scale = x.float().abs().amax(1, keepdim=True) / 448
    codes = (x.float() / scale).to(torch.float8_e4m3fn).float(), stacked(layer, "codes").float()
    sums = tensor_core_sums(*(each.unflatten(1, (pieces, -1)).transpose(0, 1) for each in codes), target)
    return sum((sums * scale * channel_scales(layer)).to(added_in)).to(x.dtype)


def outputs_and_trials(k, dtype, target, n=128, **options):
    """The outputs for one input of each kind, and a function from a declaration to their trials."""
    operands = LinearOperands(make_layer("fp8", k, n))
    inputs = [operands.draw(Draw(2, kind), Arithmetic(dtype, "e4m3/token")) for kind in KINDS]
    outputs = emulated(operands.layer, torch.cat([x for (x,) in inputs]), target, **options).split(2)
    return outputs, lambda accumulate: operands.trials(inputs, Arithmetic(dtype, "e4m3/token", accumulate))


def check_all(trials, outputs):
    return [check_output(trial, output) for trial, output in zip(trials, outputs, strict=True)]


def test_the_emulation_keeps_14_bits():
    x, weight = torch.tensor([[256.0, 1.0, 0.5]]), torch.tensor([[32.0, 1.0, 1.0]])
    assert tensor_core_sums(x, weight, "sm90").item() == 2**13 + 1


@pytest.mark.parametrize(
    ("dtype", "target", "n"),
    # In bfloat16 only the worst elements of a real layer's width are past the plain limits.
    [(torch.float16, "sm89", 128), pytest.param(torch.bfloat16, "sm90", 4096, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_long_sum_passes_only_if_it_is_declared_and_a_wrong_scale_still_fails(dtype, target, n):
    outputs, trials = outputs_and_trials(28672, dtype, target, n)
    declared = trials("fp8_fast")
    check_all(declared, outputs)
    with pytest.raises(KernelFault):
        check_all(trials("float32"), outputs)
    for factor in (0.98, 1.02):
        with pytest.raises(KernelFault):
            check_all(declared, [output * factor for output in outputs])


@pytest.mark.parametrize(("k", "pieces"), [(256, 8), (5120, 32)])
def test_in_float16_it_allows_for_adding_pieces_as_gemlite_does(k, pieces):
    outputs, trials = outputs_and_trials(k, torch.float16, "sm90", pieces=pieces, added_in=torch.float16)
    check_all(trials("fp8_fast"), outputs)


def test_a_sum_that_moves_to_float32_every_128_terms_needs_no_declaration():
    outputs, trials = outputs_and_trials(28672, torch.bfloat16, "sm90", pieces=28672 // 128)
    check_all(trials("float32"), outputs)


def test_only_the_kernels_that_accumulate_so_declare_it():
    fast = "torch_scaled_mm_fp8_fast", "vllm_cutlass_fp8", "gemlite_fp8"
    assert all(built_in(name).label.endswith("(accumulate fp8_fast)") for name in fast)
    assert {built_in(name).accumulate for name in ("torch_scaled_mm_fp8", "triton_fp8")} == {"float32"}
