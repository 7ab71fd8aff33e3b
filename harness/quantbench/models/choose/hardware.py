"""The formats that a family of devices multiplies natively: one matrix instruction takes the weights as stored."""

from quantbench.formats.schemes import Scheme

# With the way in which that instruction needs x. Any other format is widened inside the kernel, which saves only bytes.
_16_BIT: dict[str, str | None] = {"dense": None}
_INT8 = _16_BIT | {"int8": "int8/token"}
_FP8 = _INT8 | {"fp8": "e4m3/token"}
_FP4 = _FP8 | {"mxfp4": "mxfp4", "nvfp4": "nvfp4"}
_NATIVE = {
    "cpu": _INT8,
    "sm70": _16_BIT,
    "sm80": _INT8,
    "sm89": _FP8,
    "sm90": _FP8,
    "sm100": _FP4,
    "sm120": _FP4,
    "gfx1201": _FP8,
}


def is_native(target: str, scheme: Scheme) -> bool:
    return scheme.base in _NATIVE[target]


def native_activations(target: str | None, scheme: Scheme) -> str | None:
    return _NATIVE.get(target or "", {}).get(scheme.base)
