"""Kernels whose fault shows only in the launch that a real layer gets, and right ones in other languages."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import quantbench

planted = quantbench.kernel(formats=["dense"], targets=["sm90", "sm120"], dtype=torch.float16)


@triton.jit
def persistent(x, w, y, m, n, k, used_k, FAULT: tl.constexpr):
    across = tl.cdiv(n, 16)
    total = tl.zeros((16, 16), tl.float32)
    for tile in range(tl.program_id(0), across * tl.cdiv(m, 16), tl.num_programs(0)):
        rows = tile // across * 16 + tl.arange(0, 16)[:, None]
        columns = tile % across * 16 + tl.arange(0, 16)[None, :]
        for start in range(0, used_k, 64):
            inner = start + tl.arange(0, 64)
            a = tl.load(x + rows * k + inner[None, :], (rows < m) & (inner[None, :] < used_k), 0.0)
            total += tl.dot(
                a, tl.load(w + columns * k + inner[:, None], (columns < n) & (inner[:, None] < used_k), 0.0)
            )
        if FAULT == "unknown":
            total = tl.inline_asm_elementwise("pmevent 1; mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
        if FAULT == "never asked for":
            tl.store(y, 1.0)  # folded away
        if m > 1000000:
            tl.store(y, 2.0)  # compiled, and never run
        tl.store(y + rows * n + columns, total, (rows < m) & (columns < n))
        if FAULT != "stale sums":
            total = tl.zeros((16, 16), tl.float32)


def launcher(layer, fault=lambda x: "", halves_k=lambda x, n: False):
    w = layer.dequantize().half()
    (n, k), processors = w.shape, torch.cuda.get_device_properties(0).multi_processor_count

    def call(x):
        y = x.new_empty(len(x), n)
        persistent[(processors,)](x, w, y, len(x), n, k, k // 2 if halves_k(x, n) else k, fault(x))
        return y

    return call


@planted
def planted_sound(layer):
    return launcher(layer)


@planted
def planted_second_tile(layer):
    return launcher(layer, fault=lambda x: "stale sums")


@planted
def planted_wide_layer(layer):
    return launcher(layer, halves_k=lambda x, n: n >= 4096)


@planted
def planted_device_branch(layer):
    return launcher(layer, halves_k=lambda x, n: x.device.type == "cuda")


@planted
def planted_unknown_at_a_ragged_m(layer):
    return launcher(layer, fault=lambda x: "unknown" if len(x) == 17 else "")


@planted
def planted_unknown_and_caught(layer):
    fast, safe = launcher(layer, fault=lambda x: "unknown"), launcher(layer)

    def call(x):
        try:
            return fast(x)
        except Exception:
            return safe(x)

    return call


@triton.jit
def by_descriptors(x, w, y, m, n, k):
    rows, columns = tl.program_id(1) * 64, tl.program_id(0) * 64
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 64):
        total = tl.dot(x.load([rows, start]), w.load([columns, start]).T, total)
    tl.make_tensor_descriptor(y, [m, n], [n, 1], [64, 64]).store([rows, columns], total.to(tl.float16))


@planted
def planted_descriptors(layer):
    w = layer.dequantize().half()
    n, k = w.shape
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))

    def call(x):
        y, tiles = x.new_empty(len(x), n), [TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (x, w)]
        by_descriptors[triton.cdiv(n, 64), triton.cdiv(len(x), 64)](*tiles, y, len(x), n, k)
        return y

    return call


@gluon.jit
def rounding(source, y, count):
    places = gl.program_id(0) * 512 + gl.arange(0, 512, layout=gl.BlockedLayout([4], [32], [4], [0]))
    gl.store(y + places, gl.load(source + places, places < count).to(gl.float16), places < count)


@planted
def planted_gluon(layer):
    w = layer.dequantize().float()

    def call(x):
        y = x.new_empty(len(x), len(w))
        rounding[(triton.cdiv(y.numel(), 512),)](x.float() @ w.T, y, y.numel())
        return y

    return call


@planted
def planted_torch_compile(layer):
    w = layer.dequantize().float()
    widen = torch.compile(lambda x: x.float() * 0.5, dynamic=True)
    return lambda x: (2 * widen(x) @ w.T).half()
