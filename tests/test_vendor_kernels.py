"""Our side of the vendors' GPU calls. The calls themselves need their GPUs, so fakes and meta tensors stand in."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

from checking import built_in, check_and_time
from quantbench import Unsupported
from quantbench.formats.elements import decode_e2m1
from quantbench.formats.linear import Linear
from quantbench.kernels import tensorrt, torch_gpu
from quantbench.kernels.swizzle import swizzle_scales
from quantbench.kernels.triton_kernels.tokens import Tokens
from samples import make_layer

E4M3 = torch.float8_e4m3fn
NAMES = ["torch_scaled_mm_fp8", "torch_int_mm", "torch_tinygemm", "torch_scaled_mm_mxfp4", "torch_scaled_mm_nvfp4"]


@pytest.mark.parametrize(("rows", "blocks"), [(1, 2), (128, 4), (200, 37)])
def test_the_swizzle_is_torchaos_and_tensorrt_llms(rows, blocks):
    scales = torch.randint(1, 256, (rows, blocks), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    swizzled, r, c = swizzle_scales(scales), torch.arange(rows)[:, None], torch.arange(blocks)
    offsets = c % 4 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + r // 128 * 128 * (blocks + -blocks % 4)
    assert torch.equal(swizzled[offsets], scales)
    assert torch.equal(swizzled, to_blocked(scales).flatten())


def nvfp4_by_torchao(x, global_scale):
    encoded = NVFP4Tensor.to_nvfp4(x.float(), per_tensor_scale=global_scale.reshape(()))
    return encoded.qdata.view(torch.uint8), encoded.scale.view(torch.uint8).view(len(x), -1)


class FakeQuantizers:
    """torch and torchao, in place of our Triton quantizers."""

    def quantize_per_token(self, x, name):
        scales = x.float().abs().amax(-1).clamp(min=1e-30) / (448 if name == "fp8" else 127)
        scaled = x / scales[..., None]
        return Tokens((scaled.to(E4M3) if name == "fp8" else scaled.round().char()).view(torch.uint8), scales)

    def quantize_per_block(self, x, name, factors=None):
        if name == "nvfp4":
            codes, scales = nvfp4_by_torchao(x, factors)
        else:
            encoded = MXTensor.to_mx(x.float(), torch.float4_e2m1fn_x2, 32)
            codes, scales = encoded.qdata, encoded.scale.view(len(x), -1)
        return Tokens(codes.view(torch.uint8)[None], scales.view(torch.uint8)[None], factors=factors)


def unblocked(codes, scales):
    values = decode_e2m1(codes.view(torch.uint8))
    block = 16 if scales.dtype == E4M3 else 32
    return values * from_blocked(scales.float(), len(values), values.shape[1] // block).repeat_interleave(block, 1)


def fake_scaled_mm(left, right, left_scales, right_scales, out_dtype):
    assert left.is_contiguous(), "cuBLAS wants row-major by column-major"
    assert right.T.is_contiguous()
    if left.dtype == E4M3:
        return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)
    return (unblocked(left, left_scales) @ unblocked(right.T, right_scales).T).to(out_dtype)


def fake_int_mm(left, right):
    assert len(left) > 16, "as on CUDA"
    return (left.double() @ right.double()).int()


def fake_tinygemm(x, packed, group, scales):
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten(1)  # even k in the high nibble, as torchao packs
    scale, offset = scales.float().permute(2, 1, 0).repeat_interleave(group, dim=2)
    return (x.float() @ ((codes.float() - 8) * scale + offset).T).to(x.dtype)


@pytest.fixture
def fake_quantizers(monkeypatch):
    monkeypatch.setattr(torch_gpu, "token_steps", FakeQuantizers)


@pytest.mark.usefixtures("fake_quantizers")
@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("name", NAMES)
def test_operands_give_the_reference_through_a_fake_of_the_call(monkeypatch, name, rows):
    fakes = {"_scaled_mm": fake_scaled_mm, "_int_mm": fake_int_mm, "_weight_int4pack_mm": fake_tinygemm}
    for call, fake in (fakes | {"_convert_weight_to_int4pack": lambda codes, tiles: codes}).items():
        monkeypatch.setattr(torch, call, fake)
    kernel = built_in(name)
    assert check_and_time(kernel, make_layer(kernel.formats[0], 576, 144, 32), rows)[0] < 0.004


@pytest.mark.usefixtures("fake_quantizers")
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("name", ["torch_cublas", *NAMES])
def test_torchs_own_shape_rules_accept_our_operands(name, rows):
    kernel = built_in(name)
    layer = make_layer(kernel.formats[0], 576, 144, 32)
    with FakeTensorMode() as mode:  # meta tensors that know their device
        shapes_only = Linear(tuple(part.map_tensors(mode.from_tensor) for part in layer.parts))
        y = kernel.prepare(shapes_only, "sm100")(
            torch.empty(rows, 576, dtype=torch.float32 if "cublas" in name else torch.bfloat16)
        )
    assert y.shape == (rows, 176)


@pytest.mark.parametrize("name", NAMES)
def test_an_n_that_the_call_cannot_take_is_a_skip(name):
    kernel = built_in(name)
    with pytest.raises(Unsupported, match="needs N to be a multiple"):
        kernel.prepare(make_layer(kernel.formats[0], 128, 12), "sm100")


def fake_fp4_quantize(x, global_scale, block, use_e8m0):
    assert (block, use_e8m0, global_scale.dtype, global_scale.shape) == (16, False, torch.float32, (1,))
    codes, scales = nvfp4_by_torchao(x, 1 / global_scale)
    return codes, to_blocked(scales).flatten()


def fake_nvfp4_gemm(x, weight, x_scales, weight_scales, alpha, dtype):
    assert (weight.dtype, weight_scales.dtype) == (torch.uint8, torch.uint8)
    return (unblocked(x, x_scales.view(E4M3)) @ unblocked(weight, weight_scales.view(E4M3)).T * alpha).to(dtype)


@pytest.mark.parametrize(
    "changes",
    [[{}, {}], [{"input_scale": 0.01}, {"input_scale": 0.02}], [{"input_scale": 0.01, "global_scale": 1e-4}] * 2],
    ids=["dynamic", "static for each part", "an export's shared scales"],
)
def test_tensorrt_llm_gets_its_scales_the_right_way_up(monkeypatch, changes):
    operators = SimpleNamespace(fp4_quantize=fake_fp4_quantize, nvfp4_gemm=fake_nvfp4_gemm)
    monkeypatch.setattr(tensorrt, "_operators", lambda: operators)
    parts = [
        replace(part, weight=replace(part.weight, **{name: torch.tensor(value) for name, value in change.items()}))
        for part, change in zip(make_layer("nvfp4", 256, 160, 32).parts, changes, strict=True)
    ]
    assert check_and_time(built_in("trtllm_nvfp4"), Linear(tuple(parts)), 3)[0] < 0.004
