"""wgmma, and Blackwell's fragments of bytes, against torch's products and the layouts in the PTX manual."""

import ml_dtypes
import numpy as np
import pytest
import torch

from quantbench.errors import KernelFault
from support.ptx_by_hand import listed, packed, random_bytes, run_block

TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "f32": torch.float32,
    "s32": torch.int32,
}
SPANS = {0: 16, 1: 128, 2: 64, 3: 32}  # by a descriptor's swizzle
LEADING, STRIDE, B_START = 16384, 2048, 65536
FINISH = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def as_registers(matrix, run):
    """[rows, columns] to [threads, elements], where lane 4 g + t holds the t-th `run` elements of rows g and g + 8."""
    held = matrix.reshape(-1, 2, 8, matrix.shape[1] // run // 4, 4, run)  # [warp, half, g, tile, t, element]
    return held.permute(0, 2, 4, 3, 1, 5).reshape(2 * len(matrix), -1).contiguous()


def place(shared, start, matrix, swizzle, is_transposed):
    """Lays [rows, k] out by the manual's table of canonical layouts. Returns the descriptor's bits."""
    size, span = matrix.element_size(), SPANS[swizzle]
    row, k = torch.meshgrid(*map(torch.arange, matrix.shape), indexing="ij")
    if is_transposed:
        across, down = (LEADING, STRIDE) if swizzle else (STRIDE, LEADING)
        offset = row * size % span + row * size // span * across + k % 8 * span + k // 8 * down
    else:
        along = k * size if swizzle else k * size % 16 + k * size // 16 * LEADING
        offset = row % 8 * span + row // 8 * STRIDE + along
    offset ^= offset // 128 % (span // 16) * 16
    shared[start + offset[..., None] + torch.arange(size)] = matrix.contiguous()[..., None].view(torch.uint8)
    return start // 16 | LEADING // 16 << 16 | STRIDE // 16 << 32 | swizzle << 62


def multiply(types, a, b, c, swizzle=1, transposes=(0, 0), in_registers=False, options="1, 1, 1", then=FINISH):
    """a [64, k] @ b [n, k].T + c, as the threads hold it."""
    shared = torch.zeros(2 * B_START, dtype=torch.uint8)
    sums, left = as_registers(c, 2).view(torch.int32), as_registers(a.view(torch.int32), 1)
    registers = torch.cat([left, sums], 1)
    of_a, of_b = place(shared, 0, a, swizzle, transposes[0]), place(shared, B_START, b, swizzle, transposes[1])
    flags = "".join(f", {flag}" for flag in transposes[in_registers:]) if a.element_size() == 2 else ""
    body = f"""shr.u64 %at, %tile, 4; add.u64 %x, %at, {of_a}; add.u64 %y, %at, {of_b}; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{len(b)}k{a.shape[1]}.{types}
            {listed(4, sums.shape[1])}, {listed(0, 4) if in_registers else "%x"}, %y, {options}{flags}; {then}"""
    run_block(body, registers, shared)
    return registers[:, 4:].contiguous().view(c.dtype)


def operands(types, n=48):
    """Small integers, so that every sum is exact."""
    generator, (d, *sides) = torch.Generator().manual_seed(0), map(TYPES.get, types.split(".")[-3:])
    shapes = (64, 32 // sides[0].itemsize), (n, 32 // sides[1].itemsize), (64, n)
    drawn = (torch.randint(-7, 8, shape, generator=generator) for shape in shapes)
    return [values.to(dtype) for values, dtype in zip(drawn, (*sides, d), strict=True)]


def expected(a, b, c, sign=1):
    return as_registers((sign * a.double() @ b.double().T + c).to(c.dtype), 2)


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(
    "types",
    ["f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32", "f32.e4m3.e5m2", "f16.e5m2.e4m3", "s32.s8.u8"],
)
def test_wgmma_gives_the_product(types, in_registers):
    given, options = operands(types), "1" if "s32" in types else "1, 1, 1"
    assert torch.equal(multiply(types, *given, in_registers=in_registers, options=options), expected(*given))


@pytest.mark.parametrize("transposes", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("swizzle", SPANS)
def test_wgmma_reads_each_canonical_layout(swizzle, transposes):
    given = operands("f32.f16.f16", 128 if swizzle == 1 else 48)
    assert torch.equal(multiply("f32.f16.f16", *given, swizzle, transposes), expected(*given))


@pytest.mark.parametrize(("keeps", "signs"), [(0, (1, 1)), (1, (-1, 1)), (1, (1, -1)), (1, (-1, -1))])
def test_wgmma_negates_and_discards(keeps, signs):
    a, b, c = operands("f32.bf16.bf16")
    found = multiply("f32.bf16.bf16", a, b, c if keeps else c * torch.nan, options=f"{keeps}, {signs[0]}, {signs[1]}")
    assert torch.equal(found, expected(a, b, c * keeps, signs[0] * signs[1]))


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "f16", "bf16", "tf32"])
def test_wgmma_decodes_every_kind_of_number(name):
    a, b, c = (torch.zeros_like(matrix) for matrix in operands(f"f32.{name}.{name}", 256))
    size = a.element_size()
    b.view(torch.uint8)[:, :size] = random_bytes(256, size)
    b.view(torch.uint8)[:, size - 1] = torch.arange(256)
    a[:, 0] = 1
    cut = (b.view(torch.int32) & -(2**13)).view(b.dtype) if name == "tf32" else b
    found = multiply(f"f32.{name}.{name}", a, b, c)
    torch.testing.assert_close(found, expected(a, cut, c), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("modifier", "total"), [("", 31 - 2**31), ("satfinite.", 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(modifier, total):
    a, b, c = map(torch.ones_like, operands("s32.s8.s8"))
    assert multiply(f"{modifier}s32.s8.s8", a, b, c * (2**31 - 1), options="1").unique().tolist() == [total]


@pytest.mark.parametrize("then", ["", "wgmma.wait_group.sync.aligned 0;", FINISH.replace("0;", "1;")])
def test_a_sum_is_nan_until_its_own_group_is_waited_for(then):
    assert multiply("f32.f16.f16", *operands("f32.f16.f16"), then=then).isnan().all()


def test_a_sum_may_be_moved_before_its_wait_but_not_computed_with():
    given = operands("f32.f16.f16")
    found = multiply("f32.f16.f16", *given, then=f"mov.b32 %r5, %r4; add.f32 %r6, %r4, 0f00000000; {FINISH}")
    assert torch.equal(found[:, 1], expected(*given)[:, 0])
    assert found[:, 2].isnan().all()


def test_wgmma_needs_four_warps():
    body = f"wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {listed(0, 4)}, %x, %y, 0;"
    with pytest.raises(KernelFault, match="needs four warps"):
        run_block(body, torch.zeros(64, 4), random_bytes(16))


OWN_ROW = "mad.wide.u32 %at, %laneid, 16, %tile;"


@pytest.mark.parametrize(
    ("shape", "source", "bits"),
    [
        ("m16n16.x2.trans", "b8", 8),
        ("m16n16.x2.trans", "b8x16.b4x16_p64", 4),
        ("m16n16.x2.trans", "b8x16.b6x16_p32", 6),
        ("m8n16.x4", "b8x16.b4x16_p64", 4),
        ("m8n16.x4", "b8x16.b6x16_p32", 6),
    ],
)
def test_ldmatrix_gives_each_lane_four_columns(shape, source, bits):
    codes, shared, registers = random_bytes(32, 16) >> 8 - bits, random_bytes(32, 16, seed=1), torch.zeros(32, 4)
    shared[:, : 2 * bits] = packed(codes, bits)
    run_block(f"{OWN_ROW} ldmatrix.sync.aligned.{shape}.shared.{source} {listed(0, 4)}, [%at];", registers, shared)
    rows = codes.view(2, 16, 16).mT if "trans" in shape else codes
    assert torch.equal(registers.view(torch.uint8).view(32, 4, 4), rows.reshape(4, 32, 4).transpose(0, 1))


def test_stmatrix_stores_the_columns_of_a_matrix_of_sums():
    matrix, shared = random_bytes(16, 32), random_bytes(32, 16, seed=1)
    body = f"{OWN_ROW} stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [%at], {listed(0, 4)};"
    run_block(body, as_registers(matrix, 2).view(torch.int32), shared)
    assert torch.equal(shared, matrix.T)


SMALL_FLOATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("names", [("e2m1", "e4m3"), ("e2m3", "e2m1"), ("e5m2", "e3m2")])
def test_mma_mixes_floats_of_4_6_and_8_bits(names, is_scaled):
    """e2m1 lies in the middle of its byte, and the 6-bit types at the bottom."""
    values, fragments = [], []
    for seed, name in enumerate(names):
        narrow = (np.random.default_rng(seed).integers(-16, 17, (16, 32)) / 4).astype(SMALL_FLOATS[name])
        values.append(torch.from_numpy(narrow.astype(float)))
        codes = torch.from_numpy(narrow.view(np.uint8)) << (2 if name == "e2m1" else 0)
        fragments.append(as_registers(codes, 4).view(torch.int32))
    exponents = random_bytes(32, 2).int() % 4
    registers = torch.cat([torch.zeros(32, 4).int(), fragments[0], fragments[1][:, ::2], 127 + exponents], 1)
    kind = "mxf8f6f4.block_scale.scale_vec::1X" if is_scaled else "f8f6f4"
    body = f"""mma.sync.aligned.kind::{kind}.m16n8k32.row.col.f32.{".".join(names)}.f32{".ue8m0" * is_scaled}
        {listed(0, 4)}, {listed(4, 4)}, {listed(8, 2)}, {listed(0, 4)}
        {", {%r10}, {0, 0}, {%r11}, {0, 0}" * is_scaled};"""
    run_block(body, registers, random_bytes(16))
    product = values[0] @ values[1][:8].T
    if is_scaled:
        product *= 2.0 ** (torch.cat([exponents[::4, 0], exponents[1::4, 0]])[:, None] + exponents[::4, 1])
    assert torch.equal(registers[:, :4].view(torch.float32), as_registers(product.float(), 2))
