"""Run under TRITON_INTERPRET=1: prints which operations the interpreter gets right, before and after our mends."""

import json

import torch
import triton
import triton.language as tl

from quantbench.kernels.triton import numbers
from quantbench.simulator.gpu import SimulatedGpu
from quantbench.simulator.interpreter import interpreting

SIZE = tl.constexpr(64)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
generator = torch.Generator().manual_seed(0)
A, B = (torch.randn(64, 64, generator=generator) for _ in range(2))


@triton.jit
def square(pointer, COLUMNS: tl.constexpr = SIZE, ROWS: tl.constexpr = SIZE):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def compute(a, b, out, OPERATION: tl.constexpr):
    left, right = tl.load(square(a)), tl.load(square(b))
    if OPERATION == "convert":
        result = left.to(out.dtype.element_ty)
    elif OPERATION == "arithmetic":
        result = tl.where(left > right, left * right, left - 1.5)
    elif OPERATION == "sum":
        result = tl.broadcast_to(tl.sum(left, axis=1, keep_dims=True), (SIZE, SIZE))
    else:
        result = tl.dot(left, right)
    tl.store(square(out), result)


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, BLOCKS: tl.constexpr):
    left, right = tl.load(square(a, 32)), tl.trans(tl.load(square(b, 32)))
    left_scales, right_scales = tl.load(square(a_scales, BLOCKS)), tl.load(square(b_scales, BLOCKS))
    tl.store(square(out), tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1"))


@triton.jit
def encode(values, out, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), FUNCTION(tl.load(values + tl.arange(0, COUNT))))


@triton.jit
def add_atomically(values, out):
    tl.atomic_add(square(out), tl.load(square(values)))


def atomic_matches():
    out = a.clone()
    add_atomically[(1,)](b, out)
    return torch.equal(out, a + b)


def matches(operation, a, b, expected, tolerance=0.0):
    out = torch.empty_like(expected)
    compute[(1,)](a, b, out, operation)
    return torch.allclose(out.float(), expected.float(), rtol=tolerance, atol=tolerance)


def scaled_product_matches(scale_dtype, blocks):
    operands, values = [], []
    for _ in range(2):
        codes = torch.randint(16, (64, 64), generator=generator)
        scales = (torch.rand(64, blocks, generator=generator) * 3 + 0.1).to(scale_dtype)
        values.append(E2M1[codes] * scales.float().repeat_interleave(64 // blocks, dim=1))
        operands += [(codes[:, 0::2] | codes[:, 1::2] << 4).byte(), scales.view(torch.uint8) if blocks == 2 else scales]
    out = torch.empty(64, 64)
    scaled_product[(1,)](*operands, out, blocks)
    return torch.allclose(out, values[0] @ values[1].T, rtol=1e-5, atol=1e-3)


def encoder_matches(function, dtype, largest, expected):
    """On every float16, which holds all the ties of these types."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num(0, largest, -largest)
    out = torch.empty(2**16, dtype=torch.uint8)
    encode[(1,)](values.clamp(-127, 127) if dtype == torch.int8 else values, out, function, 2**16)
    decoded = E2M1[out.long()] if dtype is None else out.view(dtype).float()
    return torch.equal(decoded, expected(values.clamp(-largest, largest)).float())


def nearest_e2m1(values):
    distances = (values.abs()[:, None] - E2M1[:8]).abs().double() + 1e-12 * (torch.arange(8) % 2)  # ties to even
    return E2M1[distances.argmin(1)] * values.sign()


a, b, e4m3 = A.bfloat16(), B.bfloat16(), torch.float8_e4m3fn
PROBES = {
    "float32 to bf16": lambda: matches("convert", A, B, a),
    "float32 to e4m3": lambda: matches("convert", A * 30, B, (A * 30).to(e4m3)),
    "bf16 arithmetic": lambda: matches("arithmetic", a, b, torch.where(a > b, a * b, a - 1.5)),
    "bf16 sum": lambda: matches("sum", a, b, a.float().sum(1, keepdim=True).repeat(1, 64), 2**-7),
    "bf16 atomic_add": atomic_matches,
    "bf16 dot": lambda: matches("dot", a, b, a.float() @ b.float(), 1e-4),
    "dot_scaled with e8m0": lambda: scaled_product_matches(torch.float8_e8m0fnu, 2),
    "dot_scaled with e4m3": lambda: scaled_product_matches(e4m3, 4),
    "our e4m3": lambda: encoder_matches(numbers.encode_e4m3, e4m3, 448, lambda values: values.to(e4m3)),
    "our e2m1": lambda: encoder_matches(numbers.encode_e2m1, None, 6, nearest_e2m1),
    "our int8": lambda: encoder_matches(numbers.encode_int8, torch.int8, 127, torch.round),
}


def fused_bytes_match():
    from quantbench.kernels.triton import rotations, tokens
    from support.samples import make_layer

    rotation, x = rotations.Rotations(make_layer("paro_mxfp4", 2112, 8, 8)), torch.randn(2, 2112).bfloat16()
    rotation.rotate_and_quantize(-x)  # it must leave its counters at zero
    fused = rotation.rotate_and_quantize(x)
    two_pass = tokens.quantize_per_token(rotation.rotate(x, as_bf16_bits=True), "fp8")
    return torch.equal(fused.values, two_pass.values) and torch.equal(fused.scales, two_pass.scales)


def vendor_orders_match():
    """With rows in a second tile of 128, blocks that need padding, and a row too long for registers."""
    from quantbench.kernels.triton import tokens
    from support.fake_vendors import FakeTritonSteps

    x, fake = torch.randn(130, 96, generator=torch.Generator().manual_seed(0)), FakeTritonSteps()
    ours, theirs = (steps.quantize_per_block(x, "mxfp4", order="swizzled") for steps in (tokens, fake))
    written = fake.quantize_per_block(torch.ones(130, 128), "mxfp4", order="swizzled").scales != 0
    matches = [ours.scales.shape == theirs.scales.shape, torch.equal(ours.scales[written], theirs.scales[written])]
    x = x.view(-1)[: 3 * 384].view(3, 384)
    ours, theirs = (steps.quantize_per_block(x, "fp8", order="columns", row_multiple=4) for steps in (tokens, fake))
    matches += [ours.scales[0].stride() == (1, 4), torch.equal(ours.scales[:, :3], theirs.scales[:, :3])]
    matches.append(torch.equal(ours.values[:, :3], theirs.values[:, :3]))
    x = torch.linspace(0, 1, 40_000).view(1, 1, -1)
    ours, theirs = (steps.quantize_per_token(x, "int8") for steps in (tokens, fake))
    return all(matches) and torch.equal(ours.values, theirs.values) and torch.equal(ours.scales, theirs.scales)


def is_right_unmended(probe):
    try:
        return probe()
    except triton.runtime.errors.InterpreterError:
        return False


unmended = {name: is_right_unmended(probe) for name, probe in PROBES.items()}
interpreting.Interpreter(SimulatedGpu("sm120"))
mended = {name: probe() for name, probe in PROBES.items()} | {"fused bytes": fused_bytes_match()}
mended["vendor orders"] = vendor_orders_match()
print(json.dumps({"unmended": unmended, "mended": mended}))
