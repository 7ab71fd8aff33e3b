"""Every broken kernel fails and no right one does, under the loosest limits there are: those of bfloat16."""

import functools
from dataclasses import replace

import pytest
import torch

from quantbench import open_checkpoint
from quantbench.errors import KernelFault
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.encoding import encode_part
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import choose_scheme
from quantbench.kernels.registry import load_kernels
from quantbench.operations.linear.operands import LinearOperands
from quantbench.operations.trial import Arithmetic
from quantbench.runner.checks.trials import draw_trials
from support.checking import BRIEF, as_kernel, built_in, check_and_time
from support.samples import DOWN_PROJ, GOLDEN, make_layer, random_weight
from support.zoo import (
    BROKEN,
    e4m3_tokens,
    int8_tokens,
    keeps_one_set_of_weights,
    on_input,
    output_2_percent_large,
    right,
    rotating,
    then,
    undeclared_bf16_before_the_quantizer,
)

layer_of = functools.cache(lambda request, k=5120: make_layer(request, k, 64, 32))
LOOSEST = [{"accumulate": name, "zero_points": "premultiplied"} for name in ("split", "float16", "fp8_fast")]


@pytest.mark.parametrize("declared", [{}, *LOOSEST], ids=["plain", "split", "float16", "fp8_fast"])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_fails(name, rows, declared):
    function, request, activations = BROKEN[name]
    # Rounding to bfloat16 is no fault under a rotation whose rounds may themselves be in bfloat16.
    dtype = torch.float32 if function is undeclared_bf16_before_the_quantizer else torch.bfloat16
    with pytest.raises(KernelFault):
        check_and_time(as_kernel(function, dtype, activations, **declared), layer_of(request), rows)


@pytest.mark.parametrize("request_", ["dense", "fp8:block", "int8:tensor", "int4", "nvfp4", "paro_mxfp4"])
@pytest.mark.parametrize("number", [0, 1, 9])
def test_each_copy_has_memory_of_its_own_and_a_known_answer(request_, number):
    operands, x = LinearOperands(make_layer(request_, 256, 136, 9)), random_weight(3, 256)
    copy, expected = operands.copy(torch.device("cpu"), number), operands.layer.reference(x)
    assert torch.allclose(copy.reference(x), operands.shifted(expected, number), rtol=0, atol=1e-12)
    assert torch.equal(operands.shifted(operands.shifted(expected, number), -number), expected)
    assert torch.allclose(copy.reference(x), expected) == (number == 0)
    for part in copy.parts:
        part.map_tensors(torch.Tensor.zero_)
    assert torch.equal(operands.layer.reference(x), expected)


@pytest.mark.parametrize("hot", [False, True])
def test_shared_weights_are_named_as_the_cause(hot):
    with pytest.raises(KernelFault, match="the right answer for another copy"):
        check_and_time(
            as_kernel(keeps_one_set_of_weights, torch.float32),
            layer_of("int4", 256 + 128 * hot),
            1,
            timing=replace(BRIEF, hot=hot),
        )


def rounds_its_weights(layer):
    weight = layer.dequantize()
    return lambda x: (x.float() @ weight.to(x.dtype).float().T).to(x.dtype)


def rounds_split_k_partial_sums(layer):
    weights = layer.dequantize().chunk(8, dim=1)
    return lambda x: sum((a.float() @ w.T).to(x.dtype).float() for a, w in zip(x.chunk(8, 1), weights, strict=True)).to(
        x.dtype
    )


def reuses_its_output(layer):
    call, outputs = right(layer), {}
    return lambda x: outputs.setdefault(len(x), call(x)).copy_(call(x))


def multiplies_by_a_reciprocal_and_rounds_ties_away(layer):
    def quantize(x):
        inverse = 127 / x.abs().amax(1, keepdim=True).clamp(min=1e-30)
        return (x * inverse + 0.5 * x.sign()).trunc() / inverse

    return on_input(layer, quantize)


def rounds_after_every_rotation_round(layer):
    def rotate(x, rotation):
        starts = torch.arange(x.shape[1]) // rotation.group_size * rotation.group_size
        x = x * rotation.channel_scales.to(x.dtype)
        for pairs, theta in zip(rotation.pairs + starts, rotation.theta.to(x.dtype).float(), strict=True):
            a, b, cos, sin = x[:, pairs[0::2]].float(), x[:, pairs[1::2]].float(), theta.cos(), theta.sin()
            x[:, pairs[0::2]], x[:, pairs[1::2]] = (cos * a + sin * b).to(x.dtype), (cos * b - sin * a).to(x.dtype)
        return x.float()

    return lambda x: torch.cat([rotate(x, p.rotation) @ p.weight.decode().T for p in layer.parts], dim=1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize(
    ("function", "request_", "activations"),
    [
        (right, "int4", None),
        (rounds_its_weights, "int4", None),
        (rounds_split_k_partial_sums, "nvfp4", None),
        (reuses_its_output, "fp8", None),
        (lambda layer: on_input(layer, int8_tokens), "int8", "int8/token"),
        (multiplies_by_a_reciprocal_and_rounds_ties_away, "int8", "int8/token"),
        (lambda layer: on_input(layer, e4m3_tokens), "fp8", "e4m3/token"),
        (rounds_after_every_rotation_round, "paro_int4", None),
        (
            lambda layer: rotating(layer, before_product=lambda x: e4m3_tokens(x.bfloat16())),
            "paro_mxfp4",
            "bf16:e4m3/token",
        ),
    ],
)
def test_a_right_kernel_passes(function, request_, activations, rows, dtype):
    error, _ = check_and_time(as_kernel(function, dtype, activations), layer_of(request_), rows)
    assert 0 < error < 0.01


def adds_in_steps(width, dtype):
    def prepare(layer):
        weights = layer.dequantize().split(width, dim=1)

        def call(x):
            pieces = (a.float() @ w.T for a, w in zip(x.split(width, dim=1), weights, strict=True))
            return sum(piece.to(dtype or x.dtype) for piece in pieces).to(x.dtype)

        return call

    return prepare


def premultiplies_its_zero_points(layer):
    def decode(weight, dtype):
        scales = weight.scales.repeat_interleave(weight.group_size, 1)
        offsets = (-weight.zeros.repeat_interleave(weight.group_size, 1).float() * scales).to(dtype)
        return (unpack_nibbles(weight.codes) * scales).to(dtype) + offsets

    return lambda x: (x.float() @ torch.cat([decode(p.weight, x.dtype) for p in layer.parts]).float().T).to(x.dtype)


def blocks_of_32(choose, keep=lambda scale: scale):
    def quantize(x):
        blocks = x.unflatten(1, (-1, 32))
        scale = choose(blocks.abs().amax(2, keepdim=True) / 127)
        return ((blocks / scale).nan_to_num().round() * keep(scale)).flatten(1)

    return lambda layer: on_input(layer, quantize)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("function", "dtype", "declared", "undeclared"),
    [
        (adds_in_steps(160, None), torch.float16, {"accumulate": "split"}, {}),
        (adds_in_steps(160, None), torch.bfloat16, {"accumulate": "split"}, {}),
        (adds_in_steps(16, torch.float16), torch.float16, {"accumulate": "float16"}, {"accumulate": "split"}),
        (premultiplies_its_zero_points, torch.float16, {"zero_points": "premultiplied"}, {}),
        *(
            (function, torch.float32, {"activations": f"int8/32:{name}"}, {"activations": "int8/32"})
            for name, function in {
                "fp16": blocks_of_32(lambda scale: scale, lambda scale: scale.half().float()),
                "fp16_first": blocks_of_32(lambda scale: scale.half().float()),
                "ue8m0": blocks_of_32(lambda scale: scale.log2().ceil().exp2()),
            }.items()
        ),
    ],
)
def test_what_is_declared_passes_and_fails_when_it_is_not(function, dtype, declared, undeclared, rows):
    layer = make_layer("int4", 5120, 512)
    assert check_and_time(as_kernel(function, dtype, **declared), layer, rows)[0] > 0
    with pytest.raises(KernelFault):
        check_and_time(as_kernel(function, dtype, **undeclared), layer, rows)


@pytest.mark.parametrize("activations", ["e4m3/128:ue8m0", "int8/token:ue8m0", "bf16:e4m3/128:fp16"])
def test_inputs_settle_under_rounded_scales_in_bfloat16(activations):
    def as_declared(layer):
        return lambda x: layer.reference(x, activations).to(x.dtype)

    assert check_and_time(as_kernel(as_declared, torch.bfloat16, activations), layer_of("fp8", 1024), 16)[0] < 0.004


def test_a_tiny_common_factor_is_shown_as_such():
    with pytest.raises(KernelFault, match=r"the output is 1 \+ 0\.0002 times the reference"):
        check_and_time(as_kernel(lambda layer: then(layer, lambda y: y * 1.0002), torch.float32), layer_of("int4"), 8)


def test_a_failure_says_which_rows_and_columns():
    def spoil(y):
        y[2:4, 32:48] = 0
        return y

    with pytest.raises(KernelFault, match=r"rows 2-3 \(2 of 8\) and columns 32-47 \(16 of 96\)"):
        check_and_time(as_kernel(lambda layer: then(layer, spoil), torch.float32), layer_of("int4"), 8)
    with pytest.raises(KernelFault, match=r"the output is 1\.02 times the reference"):
        check_and_time(as_kernel(output_2_percent_large, torch.float32), layer_of("int4"), 8)


def test_an_outlier_weight_does_not_fail_a_kernel_that_adds_an_offset():
    values = random_weight(512, 256)
    values[:, 7] = 2.0 + values[:, 7] * 10
    values[:, 9] = -0.15
    layer = Linear((encode_part(values, choose_scheme("int4", 256)),))
    check_and_time(built_in("torch_int4"), layer, 64)
    with pytest.raises(KernelFault):
        check_and_time(as_kernel(output_2_percent_large, torch.bfloat16), layer, 64)


VARIANTS = {
    "int4": ["int4:g32", "int4:g64:sym", "int4:channel"],
    "int8": ["int8:tensor"],
    "fp8": ["fp8:tensor", "fp8:block"],
}
CPU_CASES = [
    (kernel.name, request)
    for kernel in load_kernels()
    if "cpu" in kernel.targets and kernel.op == "linear" and kernel.backend.name != "ggml"  # see test_ggml.py
    for name in kernel.formats
    for request in [name, *VARIANTS.get(name, [])]
    if (kernel.name, request) != ("native_int4", "int4:channel")
]


@pytest.mark.parametrize("k", [576, 1024])
@pytest.mark.parametrize(("name", "request_"), CPU_CASES)
def test_built_in_kernels_pass(name, request_, k):
    for rows in (1, 7):
        assert check_and_time(built_in(name), layer_of(request_, k), rows)[0] < 0.004


def test_torch_int4_takes_act_order():
    layer = open_checkpoint(GOLDEN / "gptq_v1_desc_act").linear(DOWN_PROJ)
    assert check_and_time(built_in("torch_int4"), layer, 4)[0] < 0.004


def test_on_a_large_layer_only_the_timed_input_has_no_repeated_rows(monkeypatch):
    monkeypatch.setattr("quantbench.operations.linear.operands._LARGE_LAYER", 0)
    layer = make_layer("int4", 256, 32)
    trials = draw_trials(LinearOperands(layer), Arithmetic(torch.float32), [16, 64])
    assert [len(trial.inputs[0].unique(dim=0)) for trial in trials[64]] == [8, 64, 8, 8]
    for trial in (*trials[16], *trials[64]):
        torch.testing.assert_close(trial.expected, layer.reference(*trial.inputs))
