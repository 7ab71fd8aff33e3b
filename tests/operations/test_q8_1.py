"""Kernels with ggml's Q8_1 arithmetic pass under their own name, and under no other."""

from functools import cache, partial

import pytest
import torch

from quantbench import Unsupported
from quantbench.errors import KernelFault
from quantbench.formats.elements import unpack_nibbles
from quantbench.operations.inputs import Draw
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.trial import Arithmetic
from quantbench.runner.ranks.reference import draw_mlp_trials
from support.checking import as_kernel, check_and_time
from support.moe_zoo import FEW_SAMPLES, gating, small_experts
from support.samples import make_layer, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Q4_0 = "int4:g32:sym"
layer_of = cache(lambda request=Q4_0: make_layer(request, 1024, 64, 32))

# (x [M, blocks, 32], its codes, d [M, blocks]) -> s
SUMS = {
    "q8_1": lambda x, codes, d: x.sum(2),
    "q8_1/codes": lambda x, codes, d: d * codes.sum(2),
    "of the next block": lambda x, codes, d: x.sum(2).roll(-1, 1),
    "of half the block": lambda x, codes, d: x[..., :16].sum(2),
    "none": lambda x, codes, d: 0 * d,
}


def product(part, x, sum_of):
    """In float32: for each block, scale * (d * the integer product - zero * s)."""
    weight, blocks = part.weight, x.float().unflatten(1, (-1, 32))
    d = blocks.abs().amax(2) / 127
    codes = (blocks * (1 / d[..., None])).nan_to_num().round()
    s = SUMS[sum_of](blocks, codes, d).half().float()
    integers = torch.einsum("mbk,nbk->mnb", codes, unpack_nibbles(weight.codes).float().unflatten(1, (-1, 32)))
    scales, zeros = (own.repeat_interleave(weight.group_size // 32, 1) for own in (weight.scales, weight.zeros))
    return (scales * (integers * d.half().float()[:, None] - zeros * s[:, None])).sum(2).to(x.dtype)


def linear(sum_of, layer):
    return lambda x: torch.cat([product(part, x, sum_of) for part in layer.parts], dim=1)


def experts(sum_of, layer, sum_for_down=None):
    def call(x, ids, weights):
        y = torch.zeros_like(x)
        for number in ids.unique().tolist():
            expert, (tokens, slots) = layer.experts[number], torch.where(ids == number)
            hidden = gating(layer.activation, *(product(part, x[tokens], sum_of) for part in expert.gate_up.parts))
            output = product(expert.down.parts[0], hidden, sum_for_down or sum_of)
            y[tokens] += output * weights[tokens, slots, None].to(x.dtype)
        return y

    return call


def check(function, dtype, declared, layer, rows=1):
    check_and_time(as_kernel(function, dtype, declared), layer, rows, timing=FEW_SAMPLES)


@pytest.mark.parametrize("name", ["q8_1", "q8_1/codes"])
class TestBothNames:
    def test_the_layers_reference_is_the_kernels_result(self, name):
        (x,) = LinearOperands(layer_of()).draw(Draw(4, "outliers"), Arithmetic(FP32, name))
        assert relative_error(linear(name, layer_of())(x), layer_of().reference(x, name)) < 1e-6

    @pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
    @pytest.mark.parametrize("request_", [Q4_0, "int4"])
    def test_a_right_linear_kernel_passes(self, name, request_, dtype):
        check(partial(linear, name), dtype, name, layer_of(request_))

    @pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.slow), FP16, FP32], ids=str)
    def test_right_experts_pass(self, name, dtype):
        check(partial(experts, name), dtype, name, small_experts(Q4_0))

    @pytest.mark.parametrize("sum_of", ["of the next block", "of half the block", "none"])
    def test_a_wrong_sum_fails_in_bfloat16(self, name, sum_of):
        with pytest.raises(KernelFault, match="wrong result"):
            check(partial(linear, sum_of), BF16, name, layer_of())
        with pytest.raises(KernelFault, match="wrong result"):
            check(partial(experts, name, sum_for_down=sum_of), BF16, name, small_experts(Q4_0))

    def test_a_weight_with_no_offset_takes_no_sum(self, name):
        layer, x = layer_of("mxfp4"), torch.randn(2, 1024)
        assert torch.equal(layer.reference(x, name), layer.reference(x, "int8/32:fp16"))

    def test_a_rotation_is_refused(self, name):
        with pytest.raises(Unsupported, match="after a rotation"):
            LinearOperands(make_layer("paro_int4", 128, 8)).draw(Draw(1, "plain"), Arithmetic(FP32, name))

    def test_a_block_that_spans_two_groups_is_refused(self, name):
        with pytest.raises(Unsupported, match="one sum for 32 channels, which int4:g16"):
            layer_of("int4:g16").reference(torch.ones(1, 1024), name)


@pytest.mark.parametrize(
    ("sum_of", "declared", "dtype"),
    [
        *(("q8_1", other, dtype) for other in ("q8_1/codes", "int8/32:fp16") for dtype in (BF16, FP16, FP32)),
        *(("q8_1/codes", "q8_1", dtype) for dtype in (BF16, FP16, FP32)),
        ("q8_1/codes", "int8/32:fp16", FP32),  # they differ by two float16 roundings, which 16 bits hide
    ],
    ids=str,
)
def test_a_linear_kernel_fails_under_another_name(sum_of, declared, dtype):
    with pytest.raises(KernelFault, match="wrong result"):
        check(partial(linear, sum_of), dtype, declared, layer_of())


@pytest.mark.parametrize(
    ("for_gate_up", "for_down", "declared"),
    [
        ("q8_1", "q8_1/codes", "q8_1"),
        ("q8_1/codes", "q8_1", "q8_1/codes"),
        ("q8_1", "q8_1", "int8/32:fp16"),
        ("q8_1/codes", "q8_1/codes", "int8/32:fp16"),
    ],
)
def test_experts_fail_under_another_name_even_if_only_down_differs(for_gate_up, for_down, declared):
    with pytest.raises(KernelFault, match="wrong result"):
        check(partial(experts, for_gate_up, sum_for_down=for_down), FP32, declared, small_experts(Q4_0))


def test_a_reference_that_would_leave_the_sums_out_refuses():
    with pytest.raises(Unsupported, match="modelled only in linear and MoE cases"):
        draw_mlp_trials(make_layer(Q4_0, 64, 64, 64), make_layer(Q4_0, 64, 64), Arithmetic(FP32, "q8_1"), {1: 1}, 0, 2)
