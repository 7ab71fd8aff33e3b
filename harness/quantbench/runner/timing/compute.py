"""The rate at which a device multiplies matrices of each type: the ceiling for a prefill kernel."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from quantbench.operations.trial import Arithmetic
from quantbench.runner.devices import Device
from quantbench.runner.timing.timers import probe_timer

_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.005  # for one product. The next size would take eight times as long
_REPEATS = 3
_E4M3 = torch.float8_e4m3fn

Product = Callable[[], object]
Probe = Callable[[Tensor], Product]  # from a random float32 [size, size], to a product of two such


def _floats(values: Tensor, dtype: torch.dtype) -> Product:
    return partial(functional.linear, values.to(dtype), values.to(dtype, copy=True))


def _onednn(values: Tensor) -> Product:
    """`linear` takes MKL for float32, which is tuned for Intel's processors only."""
    return partial(functional.linear, values.to_mkldnn(), values.to_mkldnn())


def _int_mm(values: Tensor) -> Product:
    codes = (values * 20).to(torch.int8)
    return partial(torch._int_mm, codes, codes.clone().T)


def _fbgemm(values: Tensor) -> Product:
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated quantized tensors
        packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(values, 0.05, 0, torch.qint8), None)
        codes = torch.quantize_per_tensor(values, 0.1, 64, torch.quint8)
    return partial(torch.ops.quantized.linear, codes, packed, 1.0, 64)


def _fp8(values: Tensor) -> Product:
    left, right, one = values.to(_E4M3), values.to(_E4M3).T, values.new_ones(1)
    return partial(torch._scaled_mm, left, right, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _fp4(values: Tensor) -> Product:
    codes = (values[:, ::2] * 1000).int().to(torch.uint8).contiguous().view(torch.float4_e2m1fn_x2)
    scales = values.new_ones(len(values), len(values) // 16).to(_E4M3)
    return partial(torch._scaled_mm, codes, codes.T, scales, scales, out_dtype=torch.bfloat16)


_FLOATS = {name: [partial(_floats, dtype=getattr(torch, name))] for name in ("float32", "bfloat16", "float16")}
_CPU_PROBES: dict[str, list] = _FLOATS | {"float32": [*_FLOATS["float32"], _onednn], "int8": [_int_mm, _fbgemm]}
_GPU_PROBES: dict[str, list] = _FLOATS | {"int8": [_int_mm], "fp8": [_fp8], "fp4": [_fp4]}


def compute_types(arithmetic: Arithmetic) -> list[str]:
    """The type that a kernel's products are declared in, and then the wider ones that it could use instead."""
    codes = (arithmetic.activations or "").partition("/")[0].rpartition(":")[2]
    narrow = {"int8": ["int8"], "uint7": ["int8"], "e4m3": ["fp8"], "mxfp4": ["fp4", "fp8"], "nvfp4": ["fp4", "fp8"]}
    narrow["q8_1"] = ["int8"]
    return list(dict.fromkeys([*narrow.get(codes, []), str(arithmetic.dtype).removeprefix("torch."), "float32"]))


class ComputeCeilings:
    """Each is measured when a case first needs it, on the threads that torch is set to."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tflops: dict[str, float] = {}
        self._repeated: set[str] = set()

    def best_for(self, arithmetic: Arithmetic, achieved_tflops: float) -> tuple[str, float]:
        """The fastest of its types on this device, and that type's TFLOP/s."""
        types = compute_types(arithmetic)
        for name in types:
            if name not in self._tflops:
                self._tflops[name] = self._measure(name)
        best = max(types, key=self._tflops.__getitem__)
        if achieved_tflops > self._tflops[best] and best not in self._repeated:  # it may have run in a slow moment
            self._repeated.add(best)
            self._tflops[best] = max(self._tflops[best], self._measure(best))
        return best, self._tflops[best]

    def _measure(self, name: str) -> float:
        probes = (_GPU_PROBES if self._device.is_gpu else _CPU_PROBES).get(name, [])
        return max((self._best_tflops(probe) for probe in probes), default=0.0)

    def _best_tflops(self, probe: Probe) -> float:
        best, place = 0.0, self._device.torch_device
        for size in _SIZES:
            # Random, since a GPU that multiplies zeros draws less power and keeps a higher clock.
            values = torch.randn(size, size, generator=torch.Generator(place).manual_seed(0), device=place)
            try:
                product = probe(values)
                product()
            except (RuntimeError, ValueError):  # torch has no such product on this device, or no room for it
                if probe in _FLOATS["float32"] and not best:
                    raise
                break
            seconds = self._best_seconds(product)
            best = max(best, 2 * size**3 / seconds / 1e12)
            if seconds > _LONG_ENOUGH_SECONDS:
                break
        return best

    def _best_seconds(self, product: Product) -> float:
        timer = probe_timer(lambda: product, 1, self._device, hot=True)
        return min(timer.sample()[0] for _ in range(_REPEATS))
