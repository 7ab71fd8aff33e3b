"""Every broken MoE kernel fails, and no right one does."""

import pytest
import torch

from quantbench import Unsupported
from quantbench.errors import KernelFault
from quantbench.formats.schemes import FORMATS
from support.checking import as_kernel, check_and_time
from support.moe_zoo import BROKEN, BY_EXPERT, FEW_SAMPLES, QUANTIZERS, in_blocks, plain_loop, small_experts

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("activations", [None, pytest.param("int8/32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_fails_in_bfloat16(name, activations):
    fault, layer = BROKEN[name]
    kernel = as_kernel(lambda layer: plain_loop(layer, QUANTIZERS[activations], **fault()), BF16, activations)
    with pytest.raises(KernelFault, match="wrong result"):
        check_and_time(kernel, small_experts(**layer), 8)


@pytest.mark.parametrize(
    ("declared", "on_hidden"),
    [
        (None, QUANTIZERS["int8/32"]),
        (None, lambda hidden: hidden.bfloat16().float()),
        ("int8/32", lambda hidden: hidden.float()),
        ("int8/32", lambda hidden: in_blocks(hidden, 32, 127, torch.trunc)),
        ("int8/32", lambda hidden: in_blocks(hidden, 128, 127, torch.round)),
    ],
    ids=["undeclared int8", "undeclared bf16", "not quantized", "truncated", "in longer blocks"],
)
def test_the_intermediate_values_are_held_to_what_is_declared(declared, on_hidden):
    kernel = as_kernel(lambda layer: plain_loop(layer, QUANTIZERS[declared], on_hidden=on_hidden), FP32, declared)
    with pytest.raises(KernelFault, match="wrong result"):
        check_and_time(kernel, small_experts(), 8)


def test_a_call_with_no_expert_here_has_no_relative_error_to_print():
    fault, layer = BROKEN["cannot do nothing"]
    with pytest.raises(KernelFault, match="where the answer is all zeros"):
        check_and_time(as_kernel(lambda own: plain_loop(own, **fault()), BF16), small_experts(**layer), 1)


def test_copies_that_share_their_experts_fail():
    shared = {}
    with pytest.raises(KernelFault, match="right answer for another copy"):
        check_and_time(as_kernel(lambda layer: plain_loop(shared.setdefault(0, layer)), BF16), small_experts(), 8)


RIGHT = [
    *({"request": name} for name in FORMATS),
    {"request": "fp8:block", "activation": "gelu_tanh", "width": 192},
    {"request": "mxfp4", "activation": "gpt_oss", "width": 160, "world": 4},
    {"request": "dense", "top_k": 1, "width": 8},
    {"request": "nvfp4", "world": 8, "options": BY_EXPERT},
]


@pytest.mark.parametrize(
    ("dtype", "rows", "most"), [(BF16, 1, 0.03), pytest.param(FP32, 8, 1e-5, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("layer", RIGHT, ids=lambda layer: "-".join(map(str, layer.values())))
def test_a_plain_loop_passes(layer, dtype, rows, most):
    assert check_and_time(as_kernel(plain_loop, dtype), small_experts(**layer), rows, timing=FEW_SAMPLES)[0] < most


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("activations", [name for name in QUANTIZERS if name])
def test_a_loop_that_quantizes_passes_although_its_codes_differ(activations, dtype):
    kernel = as_kernel(lambda layer: plain_loop(layer, QUANTIZERS[activations]), dtype, activations)
    check_and_time(kernel, small_experts("mxfp4"), 5, timing=FEW_SAMPLES)


def test_a_scale_from_many_tokens_is_refused_with_what_to_declare():
    with pytest.raises(Unsupported, match="declare scales for each token or block"):
        check_and_time(as_kernel(plain_loop, FP32, "e4m3/tensor"), small_experts("fp8"), 8)
