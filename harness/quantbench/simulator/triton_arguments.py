"""What Triton's launcher would hand to the driver, as the PTX executor takes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from quantbench.errors import Unsupported
from quantbench.kernels.nvrtc.launch import Argument
from quantbench.simulator.gpu import PtxLaunch
from quantbench.simulator.ptx import Allocation
from quantbench.simulator.ptx.areas import extent_of
from quantbench.simulator.ptx.tensor_maps import ELEMENT_CODES, TiledMap

_WARP = 32
_TF32 = 11  # a CUtensorMapDataType


def triton_launch(compiled: Any, grid: Any, given: Mapping[str, object]) -> PtxLaunch:
    """`given` has every parameter of the function, in order. A grid with no blocks is returned as it is."""
    metadata = compiled.metadata
    programs = (*map(int, grid(given) if callable(grid) else grid), 1, 1)[:3]
    blocks = (programs[0] * metadata.num_ctas, *programs[1:])
    layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
    passed: dict[str, Argument | bytes] = {}
    mapped: list[Allocation] = []
    for name, value, kind in _flattened(list(given), list(given.values()), list(compiled.src.signature.values())):
        if not kind.startswith("tensordesc"):
            passed[name] = _plain(value, kind)
            continue
        if layout := next(layouts, None):
            passed[name] = _tensor_map(value, layout)
            mapped.append(extent_of(getattr(value.base, "base", value.base)))
        else:
            passed |= _decomposed(name, value)
        passed |= {f"{name}.shape[{axis}]": np.int32(size) for axis, size in enumerate(value.shape)}
        passed |= {f"{name}.strides[{axis}]": np.int64(stride) for axis, stride in enumerate(value.strides)}
    scratch_bytes = prod(blocks) * metadata.global_scratch_size
    # Uninitialized, as from Triton's allocator: filling it would be a kernel that this launch overlaps.
    scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda") if scratch_bytes else None
    passed |= {"Triton's global scratch": scratch, "Triton's profile scratch": None}

    code, block = (compiled.asm["ptx"], compiled.name), (_WARP * metadata.num_warps, 1, 1)
    cluster = metadata.num_ctas, 1, 1
    launch = PtxLaunch(*code, blocks, block, list(passed.values()), metadata.shared, cluster, list(passed), mapped)
    return replace(launch, overlaps=getattr(metadata, "launch_pdl", False))


def _flattened(names: Sequence[str], values: Sequence[Any], kinds: Sequence[Any]) -> Iterator[tuple[str, Any, str]]:
    """`kinds` are the types of Triton's signature."""
    for name, value, kind in zip(names, values, kinds, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened([f"{name}[{index}]" for index in range(len(kind))], value, kind)
        elif kind != "constexpr":
            yield name, value, kind


def _plain(value: Any, kind: str) -> Argument:
    if kind.startswith("*"):
        return np.uint64(value) if isinstance(value, int) else getattr(value, "base", value)
    if kind == "bf16":
        return np.int16(torch.tensor(value).bfloat16().view(torch.int16).item())
    letter, bits = kind[0], int(kind.lstrip("iufp"))
    return np.dtype(f"{letter}{max(bits // 8, 1)}").type(value)


def _tensor_map(descriptor: Any, layout: Mapping[str, Any]) -> bytes:
    """`layout` is what the compiler chose. Triton puts the innermost axis last."""
    if layout.get("is_im2col"):
        raise Unsupported("the PTX executor takes no im2col descriptors")
    dims, box = list(descriptor.shape)[::-1], list(layout["block_size"])[::-1]
    dims[0] *= 2 if layout["fp4_padded"] else 1
    strides = [stride * layout["elem_size"] for stride in descriptor.strides[:-1]][::-1]
    data_type = _TF32 if getattr(descriptor, "round_f32_to_tf32", False) else ELEMENT_CODES.index(layout["elem_type"])
    sizes, fills_nan = (dims, strides, box, [1] * len(dims)), descriptor.padding == "nan"
    tiled = TiledMap(data_type, descriptor.base.data_ptr(), *sizes, swizzle=layout["swizzle"], oob_fill=fills_nan)
    return tiled.encoded()


def _decomposed(name: str, descriptor: Any) -> dict[str, Argument]:
    """Where there are no tensor maps."""
    sizes = (*descriptor.shape, *descriptor.strides)
    parts = {name: _plain(descriptor.base, "*")} | {f"{name}'s size {at}": np.int64(n) for at, n in enumerate(sizes)}
    parts[f"{name}.padding"] = np.uint8(descriptor.padding == "nan")
    if hasattr(descriptor, "round_f32_to_tf32"):  # from Triton 3.7 on
        parts[f"{name}.round_f32_to_tf32"] = np.uint8(descriptor.round_f32_to_tf32)
    return parts
