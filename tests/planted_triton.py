"""An outsider's kernel file: one sound Triton kernel, and others with one planted fault each."""

import os

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import quantbench


@triton.jit
def matmul(x, w, y, m, n, k, N: tl.constexpr, K: tl.constexpr, FAULT: tl.constexpr):
    rows, columns = tl.program_id(1) * 16 + tl.arange(0, 16), tl.program_id(0) * N + tl.arange(0, N)
    total = tl.zeros((16, N), tl.float32)
    for first in range(0, k - (FAULT == "wrong") * K, K):
        inner = first + tl.arange(0, 3 if FAULT == "compile error" else K)
        a = tl.load(x + rows[:, None] * k + inner[None, :], (rows < m)[:, None] & (inner < k)[None, :], other=0)
        inside = (inner < k)[:, None] & ((columns < n) | (FAULT == "overrun"))[None, :]
        b = tl.load(w + columns[None, :] * k + inner[:, None], inside, other=0)
        if FAULT == "no tensor cores":
            total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
        else:
            total = tl.dot(a, b, total)
    if FAULT == "libdevice":
        total += 0 * libdevice.rint(total)
    places, is_stored = y + rows[:, None] * n + columns[None, :], (rows < m)[:, None] & (columns < n)[None, :]
    if FAULT == "atomic":
        tl.atomic_add(places, total.to(tl.bfloat16), is_stored)
    elif FAULT == "atomic overrun":
        tl.atomic_add(places, total.to(tl.bfloat16), (rows <= m)[:, None] & (columns < n)[None, :])
    else:
        tl.store(places, total, is_stored)


tuned = triton.autotune([triton.Config({"N": 32, "K": 64}), triton.Config({"N": 64, "K": 32})], key=["m"])(matmul)


def launcher(layer, function=matmul, fault="", **settings):
    weight = layer.dequantize().to("cuda", torch.bfloat16)
    n, k = weight.shape
    settings = settings if function is tuned else {"N": 64, "K": 64} | settings

    def call(x):
        assert x.is_cuda
        y = torch.zeros(len(x), n, dtype=x.dtype, device="cuda")
        grid = lambda meta: (triton.cdiv(n, meta["N"]), triton.cdiv(len(x), 16))  # noqa: E731
        with torch.cuda.device(x.device):
            assert torch.cuda.get_device_properties(x.device).major == 12
            function[grid](x, weight, y, len(x), n, k, FAULT=fault, **settings)
        return y

    return call


declared = quantbench.kernel(formats=["int4"], targets=["sm120"], mma="mma.sync")


@declared
def planted_sound(layer):
    return launcher(layer, K=int(os.environ.get("TILE_K", "64")))


@declared
def planted_autotuned(layer):
    return launcher(layer, tuned)


@declared
def planted_compile_error(layer):
    return launcher(layer, fault="compile error")


@declared
def planted_spills(layer):
    return launcher(layer, N=128, maxnreg=48, num_warps=1, num_stages=1)


@declared
def planted_shared_memory(layer):
    return launcher(layer, N=128, K=128, num_stages=5)


@declared
def planted_no_tensor_cores(layer):
    return launcher(layer, fault="no tensor cores", N=16, K=16)


@declared
def planted_wrong(layer):
    return launcher(layer, fault="wrong")


@declared
def planted_overrun(layer):
    return launcher(layer, fault="overrun")


@declared
def planted_crash(layer):
    os._exit(3)


@declared
def planted_without_triton(layer):
    return lambda x: (x.float() @ layer.dequantize().T).to(x.dtype)


@declared
def planted_atomic(layer):
    return launcher(layer, fault="atomic")


@declared
def planted_atomic_overrun(layer):
    return launcher(layer, fault="atomic overrun")


@declared
def planted_libdevice(layer):
    return launcher(layer, fault="libdevice")


@declared
def planted_cuda_extension(layer):
    return lambda x: torch.cuda.current_stream()


@declared
def planted_typo(layer):
    return lambda x: layer.dequantise()
