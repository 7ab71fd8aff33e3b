"""Fakes of vLLM and FlashInfer, which CI cannot afford to install, and of our Triton steps, which need a device.

The functions have the real ones' names and parameters, and assert the layouts that those document. Their own
repacking is left out: they hand our operands on as they are.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.nn.functional import pad
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

from quantbench.formats.elements import decode_e2m1
from quantbench.kernels.triton.tokens import Tokens

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def padded_swizzle(scales):
    return to_blocked(scales.view(torch.uint8)).view(len(scales) + -len(scales) % 128, -1)


def nvfp4_by_torchao(x, global_scale):
    encoded = NVFP4Tensor.to_nvfp4(x.float(), per_tensor_scale=global_scale.reshape(()))
    return encoded.qdata.view(torch.uint8), padded_swizzle(encoded.scale.view(len(x), -1))


def eight_bit(x, dtype, group=None, amax=None):
    """[M, K] -> codes, and scales [M, K / group]"""
    groups = x.float().unflatten(1, (-1, group or x.shape[1]))
    largest = groups.abs().amax(-1) if amax is None else amax.float().expand(len(x), 1)
    scales = largest.clamp(min=1e-30) / (448 if dtype == E4M3 else 127)
    scaled = (groups / scales[..., None]).flatten(1)
    return (scaled if dtype == E4M3 else scaled.round()).to(dtype), scales


def spread(scales, like):
    """One scale for each element of `like`."""
    scales = torch.atleast_2d(scales.float())
    for axis in (0, 1):
        scales = scales.repeat_interleave(like.shape[axis] // scales.shape[axis], axis)
    return scales


def scaled_product(left, right, left_scales, right_scales, dtype):
    assert left.is_contiguous(), "they want row-major by column-major"
    assert right.T.is_contiguous()
    return ((left.float() * spread(left_scales, left)) @ (right.float() * spread(right_scales, right))).to(dtype)


def unblocked(codes, scales):
    values = decode_e2m1(codes.view(torch.uint8))
    block = 16 if scales.dtype == E4M3 else 32
    return values * from_blocked(scales.float(), len(values), values.shape[1] // block).repeat_interleave(block, 1)


def fp4_product(x, codes, x_scales, scales, alpha, dtype):
    assert codes.is_contiguous()
    assert scales.is_contiguous()
    return (unblocked(x, x_scales) @ unblocked(codes, scales).T * alpha).to(dtype)


class FakeTritonSteps:
    """torch and torchao in their place. tests/support/interpreter_probes.py holds the real ones to the same answers."""

    def quantize_per_token(self, x, name, row_multiple=1, amax=None):
        codes, scales = eight_bit(x[0], E4M3 if name == "fp8" else torch.int8, amax=amax)
        return Tokens(pad(codes.view(torch.uint8), (0, 0, 0, -len(codes) % row_multiple))[None], scales.T)

    def quantize_per_block(self, x, name, factors=None, order="rows", row_multiple=1):
        assert order == ("columns" if name == "fp8" else "swizzled")
        if name == "fp8":
            codes, scales = eight_bit(pad(x, (0, 0, 0, -len(x) % row_multiple)), E4M3, 128)
            scales = scales.T.contiguous().T
        elif name == "nvfp4":
            codes, scales = nvfp4_by_torchao(x, factors)
        else:
            encoded = MXTensor.to_mx(x.float(), torch.float4_e2m1fn_x2, 32)
            codes, scales = encoded.qdata, padded_swizzle(encoded.scale.view(len(x), -1))
        return Tokens(codes.view(torch.uint8)[None], scales[None], factors=factors)

    def scale_sums(self, sums, token_scales, channel_scales, dtype):
        return (sums[: len(token_scales)] * token_scales[:, None] * channel_scales).to(dtype)


def nibbles(words):
    """int32 [K/8, N] -> float [K, N]"""
    return torch.stack([words >> 4 * i & 15 for i in range(8)], dim=1).flatten(0, 1).float()


class FakeVllm:
    """All of its modules in one."""

    scalar_types = SimpleNamespace(uint4=0, uint4b8=8)  # as their biases

    def install(self, monkeypatch):
        utils = ["marlin_utils", "marlin_utils_fp4", "marlin_utils_fp8", "fp8_utils"]
        for name in ["_custom_ops", "scalar_type", *(f"model_executor.layers.quantization.utils.{u}" for u in utils)]:
            monkeypatch.setitem(sys.modules, f"vllm.{name}", self)

    def __getattr__(self, name):
        if name.startswith("cutlass_scaled_mm_supports_"):
            return lambda capability: capability >= 89
        if name.startswith(("marlin_pad_", "marlin_permute_", "marlin_zero_", "marlin_make_", "prepare_")):
            return lambda first, *_, **__: first
        raise AttributeError(name)

    def marlin_padded_nk(self, size_n, size_k, group_size):
        return size_n, size_k

    def gptq_marlin_repack(self, b_q_weight, size_k, size_n, num_bits):
        assert (b_q_weight.shape, b_q_weight.is_contiguous()) == ((size_k * num_bits // 32, size_n), True)
        return nibbles(b_q_weight)

    def apply_gptq_marlin_linear(self, input, weight, weight_scale, weight_zp, workspace, wtype, **sizes):
        zeros = spread(weight_zp, weight) if weight_zp.numel() else 0
        return (input.float() @ ((weight - wtype - zeros) * spread(weight_scale, weight))).to(input.dtype)

    def apply_fp4_marlin_linear(self, input, weight, weight_scale, weight_global_scale, workspace, size_n, size_k):
        values = decode_e2m1(weight)
        scales = weight_scale.view(E8M0) if weight_global_scale is None else weight_scale.float() * weight_global_scale
        return (input.float() @ (values * spread(scales, values)).T).to(input.dtype)

    def apply_fp8_marlin_linear(self, input, weight, weight_scale, workspace, size_n, size_k, bias):
        return (input.float() @ (weight.float() * spread(weight_scale, weight)).T).to(input.dtype)

    def machete_prepack_B(self, b_q_weight, a_type, b_type, group_scales_type):
        assert b_q_weight.T.is_contiguous()
        return nibbles(b_q_weight)

    def machete_mm(self, a, b_q, b_type, b_group_scales, b_group_zeros, b_group_size):
        assert (b_group_scales.is_contiguous(), len(b_group_scales) * b_group_size) == (True, len(b_q))
        offsets = 0 if b_group_zeros is None else spread(b_group_zeros, b_q)
        return (a.float() @ ((b_q - b_type) * spread(b_group_scales, b_q) + offsets)).to(a.dtype)

    def scaled_fp8_quant(self, input, use_per_token_if_dynamic):
        return eight_bit(input, E4M3)

    def scaled_int8_quant(self, input):
        return *eight_bit(input, torch.int8), None

    def per_token_group_quant_fp8(self, x, group_size, column_major_scales, use_ue8m0):
        return eight_bit(x, E4M3, group_size)

    def cutlass_scaled_mm(self, a, b, scale_a, scale_b, out_dtype):
        return scaled_product(a, b, scale_a, scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b, out_dtype)

    def scaled_fp4_quant(self, input, input_global_scale):
        codes, scales = nvfp4_by_torchao(input, 1 / input_global_scale)
        return codes, scales.view(E4M3)

    def cutlass_scaled_fp4_mm(self, a, b, block_scale_a, block_scale_b, alpha, out_dtype):
        return fp4_product(a, b, block_scale_a, block_scale_b, alpha, out_dtype)


class FakeTuner:
    """A product that is called at an M for which it was never tuned fails."""

    def __init__(self):
        self.is_tuning, self.tuned = False, set()

    @contextmanager
    def autotune(self):
        self.is_tuning = True
        yield
        self.is_tuning = False

    def note(self, m):
        if self.is_tuning:
            self.tuned.add(m)
        assert m in self.tuned


def fake_flashinfer():
    tuner = FakeTuner()

    def mm_fp4(a, b, a_descale, b_descale, alpha, out_dtype, block_size, backend, use_nvfp4):
        tuner.note(len(a))
        assert (block_size, a_descale.dtype, b_descale.dtype) == (16 if use_nvfp4 else 32, torch.uint8, torch.uint8)
        kind = E4M3 if use_nvfp4 else E8M0
        return fp4_product(a, b.T, a_descale.view(kind), b_descale.T.view(kind), alpha, out_dtype)

    def nvfp4_quantize(a, a_global_sf):
        return nvfp4_by_torchao(a, 1 / a_global_sf)

    mm_fp4.is_backend_supported = lambda backend, capability: backend != "b12x" or capability >= 120
    return SimpleNamespace(mm_fp4=mm_fp4, nvfp4_quantize=nvfp4_quantize, autotune=tuner.autotune)
