"""A user's own tests for a GPU, with one fault or one gap each. tests/runner/test_api_simulated.py runs them."""

from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.utils import cpp_extension
from triton.runtime.autotuner import Autotuner

import quantbench
from quantbench.kernels.nvrtc.kernel import CudaKernel

OWNERS = torch, torch.cuda, torch.library.CustomOpDef, cpp_extension, triton.JITFunction, Autotuner, CudaKernel
AT_FIRST = [dict(vars(owner)) for owner in OWNERS]
ELSEWHERE = torch.ones(210, device="meta")  # in the place of a real GPU of another kind
on_sm120 = pytest.mark.sm120


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["n"])
@triton.jit
def scaled(x, y, n, factor, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n + (FAULT == "overrun"))
    if FAULT == "unknown":
        values = tl.inline_asm_elementwise("pmevent 1; mov.b32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    tl.store(y + places, values * factor, places < n)


def scale(x, factor, fault=""):
    assert x.is_cuda
    y = torch.empty_like(x)
    scaled[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), factor, fault)
    return y


def reference(x, factor, *_):
    return x.double() * factor


@pytest.fixture
def x():
    return torch.randn(3, 70, device="cuda")


@on_sm120
def test_right(x, checked_benchmark):
    assert (x.is_cuda, torch.cuda.get_device_capability()) == (True, (12, 0))
    assert checked_benchmark(scale, [x, 3.0], reference) is None


@pytest.mark.sm70
def test_cuda_kernel(checked_benchmark):
    gemv = quantbench.cuda_kernel("cuda/gemv.cu", "gemv<float, 4>", include_dirs=["cuda/include"])
    w = torch.randn(6, 64).half().cuda()

    def product(x):
        y = x.new_empty(len(x), len(w))
        gemv((2, len(x)), 128, (x, w, y, *w.shape))
        return y

    checked_benchmark(product, torch.randn(2, 64).half(), lambda x: x.double() @ w.double().T)


@on_sm120
def test_wrong(x, checked_benchmark):
    checked_benchmark(lambda x, _: scale(x, 3.01), [x, 3.0], reference)


@on_sm120
def test_wrong_the_second_time(x, checked_benchmark):
    total = torch.zeros_like(x)
    checked_benchmark(lambda x, factor: total.add_(scale(x, factor)), [x, 3.0], reference)


@on_sm120
def test_overrun(x, checked_benchmark):
    checked_benchmark(scale, [x, 3.0, "overrun"], reference)


@on_sm120
def test_own_assertion(x, checked_benchmark):
    assert x.cpu().sum() > 1e9


@on_sm120
def test_unknown_and_caught(x, checked_benchmark):
    def with_a_fallback(x, factor):
        try:
            return scale(x, factor, "unknown")
        except Exception:
            return x * factor

    checked_benchmark(with_a_fallback, [x, 3.0], reference)


@on_sm120
def test_no_launch(x, checked_benchmark):
    checked_benchmark(torch.mul, [x, 3.0], reference)


@pytest.fixture
def extension():
    return cpp_extension.load("planted", [str(Path(__file__).with_name("extension") / "product.cu")])


@on_sm120
def test_extension(extension, checked_benchmark):
    checked_benchmark(extension.product, [], reference)


@on_sm120
def test_stream(x, checked_benchmark):
    with torch.cuda.stream(torch.cuda.Stream()):
        checked_benchmark(scale, [x, 3.0], reference)


@on_sm120
def test_tensor_on_another_device(x, checked_benchmark):
    checked_benchmark(lambda x, factor: scaled[(4,)](ELSEWHERE, x, 210, factor, ""), [x, 3.0], reference)


@pytest.mark.sm100
def test_target_that_is_not_simulated(checked_benchmark):
    checked_benchmark(scale, [torch.ones(4), 3.0], reference)


def test_nothing_is_left_patched():
    for owner, attributes in zip(OWNERS, AT_FIRST, strict=True):
        assert [name for name, value in attributes.items() if vars(owner)[name] is not value] == []
    assert (torch.cuda.is_available(), torch.ones(1).is_cuda, scaled.cache) == (False, False, {})
    with pytest.raises(RuntimeError, match="0 active drivers"):
        triton.runtime.driver.active.get_current_target()
