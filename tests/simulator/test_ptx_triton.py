"""The PTX executor on what Triton's compiler wrote, which knows the tensor cores' layouts independently."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantbench.simulator.ptx import execute

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
SUMS = {torch.float16: torch.float16, torch.int8: torch.int32}


@triton.jit
def product(a, b, a_scales, b_scales, out, KIND: tl.constexpr, STORED: tl.constexpr):
    """[32, STORED] @ [32, STORED].T"""
    rows, inner = tl.arange(0, 32), tl.arange(0, STORED)
    left, right = tl.load(a + rows[:, None] * STORED + inner), tl.load(b + rows * STORED + inner[:, None])
    if KIND == "plain":
        total = tl.dot(left, right, out_dtype=out.dtype.element_ty)
    else:
        blocks = rows[:, None] * 4 + tl.arange(0, 4)
        total = tl.dot_scaled(left, tl.load(a_scales + blocks), KIND, right, tl.load(b_scales + blocks), KIND)
    tl.store(out + rows[:, None] * 32 + rows, total)


@pytest.mark.parametrize(
    ("kind", "dtype", "instruction"),
    [
        ("plain", torch.float32, "m16n8k8.row.col.f32.tf32"),
        ("plain", torch.float16, "m16n8k16.row.col.f16.f16"),
        ("plain", torch.bfloat16, "m16n8k16.row.col.f32.bf16"),
        ("plain", torch.int8, "m16n8k32.row.col.satfinite.s32.s8"),
        ("plain", torch.float8_e4m3fn, "m16n8k32.row.col.f32.e4m3"),
        ("plain", torch.float8_e5m2, "m16n8k32.row.col.f32.e5m2"),
        ("e4m3", torch.float8_e4m3fn, "kind::mxf8f6f4.block_scale"),
        ("e2m1", torch.uint8, "kind::mxf4nvf4.block_scale"),
    ],
)
def test_tensor_cores_give_the_product(kind, dtype, instruction):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 16, (2, 32, 128), generator=generator)
    scales = torch.randint(125, 129, (2, 32, 4), generator=generator).to(torch.uint8)
    values = (E2M1[codes] * (20 if dtype == torch.int8 else 1)).double()  # which the type holds exactly
    stored = (codes[..., ::2] | codes[..., 1::2] << 4 if kind == "e2m1" else values).to(dtype)
    if kind != "plain":
        values *= torch.from_numpy(np.ldexp(1.0, scales.numpy().astype(int) - 127)).repeat_interleave(32, -1)
    out = torch.empty(32, 32, dtype=SUMS.get(dtype, torch.float32))
    tensors = dict(zip(product.arg_names, (*stored, *scales, out), strict=False))
    signature = {name: POINTERS[each.dtype] for name, each in tensors.items()}
    constants = {"KIND": kind, "STORED": stored.shape[-1]}
    source = ASTSource(product, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", 120, 32))
    assert instruction in compiled.asm["ptx"]
    assert "ldmatrix" in compiled.asm["ptx"]
    arguments = (*tensors.values(), None, None)
    execute(compiled.asm["ptx"], "product", (1, 1, 1), (128, 1, 1), arguments, compiled.metadata.shared)
    torch.testing.assert_close(out.double(), values[0] @ values[1].T, rtol=0, atol=0.5 if dtype == torch.float16 else 0)
