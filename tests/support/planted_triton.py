"""An outsider's kernel file: one sound Triton kernel, and others with one planted fault each."""

import os

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import quantbench


@triton.jit
def matmul(x, w, y, m, n, k, is_live, N: tl.constexpr, K: tl.constexpr, FAULT: tl.constexpr, M: tl.constexpr):
    rows, columns = tl.program_id(1) * M + tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N)
    total = tl.zeros((M, N), tl.float16 if FAULT == "fp16" else tl.float32)
    for first in range(0, k - (FAULT == "wrong") * K, K):
        inner = first + tl.arange(0, 3 if FAULT == "compile error" else K)
        a = tl.load(
            x + (rows % 64 if FAULT == "second tile" else rows)[:, None] * k + inner[None, :],
            (rows < m)[:, None] & (inner < k)[None, :],
            other=0,
        )
        inside = (inner < k)[:, None] & ((columns < n) | (FAULT == "overrun"))[None, :]
        b = tl.load(w + columns[None, :] * k + inner[:, None], inside, other=0)
        if FAULT == "no tensor cores":
            total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
        else:
            total = tl.dot(a, b, total, out_dtype=total.dtype)
    if FAULT == "libdevice":
        total += 0 * libdevice.rint(total)
    if FAULT == "wrong assembly":
        total = tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    if FAULT == "unknown assembly":
        total = tl.inline_asm_elementwise("pmevent 1; mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    places, is_stored = y + rows[:, None] * n + columns[None, :], (rows < m)[:, None] & (columns < n)[None, :] & is_live
    if FAULT == "atomic":
        tl.atomic_add(places, total.to(tl.bfloat16), is_stored)
    elif FAULT == "atomic overrun":
        tl.atomic_add(places, total.to(tl.bfloat16), (rows <= m)[:, None] & (columns < n)[None, :])
    else:
        tl.store(places, total, is_stored)


tuned = triton.autotune([triton.Config({"N": 32, "K": 64}), triton.Config({"N": 64, "K": 32})], key=["m"])(matmul)


@triton.jit
def asserting(x, w, y, m, n, k, is_live, N: tl.constexpr, K: tl.constexpr, FAULT: tl.constexpr, M: tl.constexpr):
    tl.static_assert(K == 64)
    matmul(x, w, y, m, n, k, is_live, N, K, FAULT, M)


one_allowed = triton.autotune([triton.Config({"N": 64, "K": k}) for k in (16, 32, 64, 128)], key=["m"])(asserting)
TOO_LARGE = [triton.Config({"N": 128, "K": 128}, num_stages=stages) for stages in (5, 6)]
partly_fitting = triton.autotune([TOO_LARGE[0], triton.Config({"N": 64, "K": 64})], key=["m"])(matmul)
never_fitting = triton.autotune(TOO_LARGE, key=["m"])(matmul)

assert torch.cuda.get_device_capability() == (12, 0), "asked on import, as many libraries do"


def launcher(layer, function=matmul, fault="", **settings):
    weight = layer.dequantize().to("cuda", torch.float16 if fault == "fp16" else torch.bfloat16)
    n, k = weight.shape
    settings = {"M": 16} | ({"N": 64, "K": 64} if function is matmul else {}) | settings

    def call(x):
        assert x.is_cuda
        assert (x.device.type, x.device.index) == ("cuda", 0)
        y = torch.zeros(len(x), n, dtype=x.dtype, device="cuda")
        grid = lambda meta: (triton.cdiv(n, meta["N"]), triton.cdiv(len(x), settings["M"]))  # noqa: E731
        with torch.cuda.device(x.device):
            assert torch.cuda.get_device_properties(x.device).major == 12
            function[grid](x, weight, y, len(x), n, k, True, FAULT=fault, **settings)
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
    return launcher(layer, N=128, maxnreg=int(os.environ.get("REGISTERS", "48")), num_warps=1, num_stages=1)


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
    return launcher(layer, tuned, fault="libdevice")


@declared
def planted_faulty_assembly(layer):
    return launcher(layer, fault="wrong assembly")


@declared
def planted_unknown_assembly(layer):
    return launcher(layer, fault="unknown assembly")


@declared
def planted_cuda_extension(layer):
    return lambda x: torch.cuda.current_stream()


@declared
def planted_typo(layer):
    return lambda x: layer.dequantise()


@declared
def planted_one_config_too_large(layer):
    return launcher(layer, partly_fitting)


@declared
def planted_every_config_too_large(layer):
    return launcher(layer, never_fitting)


@declared
def planted_unanswered_question(layer):
    return lambda x: torch.cuda.get_device_properties(0).L2_cache_size


@declared
def tiled_static_assertion(layer):
    return launcher(layer, one_allowed)


@declared
def tiled_second_tile_of_tokens(layer):
    return launcher(layer, fault="second tile", M=64)


@quantbench.kernel(formats=["int4"], targets=["sm120"], dtype=torch.float16)
def tiled_fp16_accumulator(layer):
    if layer.in_features < 1024:
        raise quantbench.Unsupported("so that only the long K is left to show it")
    return launcher(layer, fault="fp16")


@quantbench.kernel(formats=["int4"], targets=["sm120"], dtype=torch.float16, accumulate="float16")
def tiled_declared_accumulator(layer):
    return launcher(layer, fault="fp16")


@declared
def tiled_whole_tiles_only(layer):
    if layer.out_features % 64:
        raise quantbench.Unsupported("needs whole tiles")
    assert layer.in_features % 256 == 0
    return launcher(layer, fault="overrun")
