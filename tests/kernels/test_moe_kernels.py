"""The built-in MoE kernels, through the suite's checks. Torch's GPU products run on a CPU, one of them as a fake."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quantbench import InputError, Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.registry import load_kernels
from quantbench.kernels.torch import moe
from quantbench.operations.inputs import Draw
from quantbench.operations.trial import Arithmetic
from quantbench.runner.devices import torch_threads
from support.checking import built_in, check_and_time
from support.moe_zoo import BY_EXPERT, FEW_SAMPLES, small_experts
from support.native_builds import core  # noqa: F401 - a fixture

CPU = torch.device("cpu")
GPT_OSS_ON_RANKS = {"activation": "gpt_oss", "world": 2, "options": BY_EXPERT}
ON_A_CPU = [
    (kernel.name, kernel.formats[-1]) for kernel in load_kernels() if kernel.op == "moe" and "cpu" in kernel.targets
]


@pytest.mark.parametrize(("name", "request_"), ON_A_CPU)
def test_with_biases_and_other_ranks_experts(name, request_):
    check_and_time(built_in(name), small_experts(request_, hidden=128, **GPT_OSS_ON_RANKS), 3, timing=FEW_SAMPLES)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("native_moe_fp8", {"request": "fp8:tensor", "hidden": 77, "width": 139, "activation": "gelu_tanh"}),
        ("native_moe_fp8", {"request": "fp8:block", "hidden": 136, "width": 200, "top_k": 1}),
        ("native_moe_int4", {"request": "int4:g32:sym", "hidden": 160, "width": 288}),
        ("native_moe_nvfp4", {"request": "nvfp4", "hidden": 48, "width": 16, "experts": 3}),
    ],
)
def test_native_kernels_on_ragged_sizes(core, name, layer):  # noqa: F811 - each build of the core
    check_and_time(built_in(name), small_experts(**layer), 11, timing=FEW_SAMPLES)


def test_qmoe_without_zero_points():
    check_and_time(built_in("ort_qmoe4"), small_experts("int4:sym", hidden=192, width=64), 11, timing=FEW_SAMPLES)


def native_call(rows, request="mxfp4"):
    operands, kernel = small_experts(request, hidden=128, width=32), built_in(f"native_moe_{request}")
    return kernel, operands.copy(CPU, 0), operands.draw(Draw(rows, "plain"), Arithmetic(torch.float32))


def test_threads_and_a_long_batch_change_no_bit():
    kernel, layer, inputs = native_call(600)
    with torch_threads(1):
        call = kernel.prepare(layer, "cpu")
        in_pieces = torch.cat([call(*piece) for piece in zip(*(tensor.split(100) for tensor in inputs), strict=True)])
    with torch_threads(3):
        assert torch.equal(kernel.prepare(layer, "cpu")(*inputs), in_pieces)


@pytest.mark.parametrize("wrong", [9, -2])
def test_an_id_out_of_range_is_refused_and_never_followed(wrong):
    kernel, layer, (x, ids, weights) = native_call(2)
    with pytest.raises(InputError, match="use 0 to 8, or -1"):
        kernel.prepare(layer, "cpu")(x, ids.index_fill(1, torch.tensor(2), wrong), weights)


def test_an_expert_with_a_rotation_of_its_own_is_a_skip():
    kernel, layer, _ = native_call(1, "paro_mxfp4")
    (down,) = layer.experts[-1].down.parts
    own = Linear((replace(down, rotation=replace(down.rotation, theta=-down.rotation.theta)),))
    with pytest.raises(Unsupported, match="one rotation"):
        kernel.prepare(replace(layer, experts=(*layer.experts[:-1], replace(layer.experts[-1], down=own))), "cpu")


def fake_quantize_per_token(x, name):
    scales = x.float().abs().amax(-1).clamp(min=1e-30) / 448
    return SimpleNamespace(values=(x / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8), scales=scales)


def fake_scaled_grouped_mm(left, right, by_row, by_channel, ends, out_dtype):
    assert (left.is_contiguous(), right.mT.is_contiguous(), ends.dtype) == (True, True, torch.int32)
    assert (by_row.shape, by_channel.shape) == ((len(left),), (len(right), right.shape[2]))
    output = torch.full(
        (len(left), right.shape[2]), torch.nan, dtype=out_dtype
    )  # past the last group, it writes nothing
    for group, rows in enumerate(map(slice, [0, *ends.tolist()], ends.tolist())):
        output[rows] = left[rows].float() @ right[group].float() * by_row[rows, None] * by_channel[group]
    return output


@pytest.mark.parametrize("layer", [{}, GPT_OSS_ON_RANKS], ids=["silu", "gpt-oss on ranks"])
@pytest.mark.parametrize("name", ["torch_moe_grouped_mm", "torch_moe_scaled_grouped_mm"])
def test_torchs_grouped_products(monkeypatch, name, layer):
    monkeypatch.setattr(moe, "token_steps", lambda: SimpleNamespace(quantize_per_token=fake_quantize_per_token))
    monkeypatch.setattr(torch, "_scaled_grouped_mm", fake_scaled_grouped_mm)
    check_and_time(built_in(name), small_experts(built_in(name).formats[0], hidden=128, **layer), 8)
