"""Reading a safetensors file a tensor at a time. The library maps the whole file, which fails past the memory's size.

8 bytes: the length of the header | the header: JSON, name -> dtype, shape, data_offsets | the tensors' bytes
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantbench.errors import InputError, first_line
from quantbench.files.jsonfile import MAX_BYTES
from quantbench.files.userfile import refuse_lfs_pointer
from quantbench.phrases import printable

if TYPE_CHECKING:
    from torch import Tensor

# E8M0 scales and pairs of FP4 codes are read as the bytes that they are.
_TORCH_TYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "uint8",
    "F4": "uint8",
}


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # as safetensors names it: "BF16", "I32", "F8_E4M3"
    shape: tuple[int, ...]
    offset: int = 0  # from the start of a file that is on this machine

    @property
    def nbytes(self) -> int:
        width = re.search(r"\d+", self.dtype)  # only "BOOL" has none
        return math.prod(self.shape) * (int(width[0]) if width else 8) // 8


def tensors_in_header(entries: dict, data_start: int = 0) -> dict[str, TensorInfo]:
    return {name: _info(entry, data_start) for name, entry in entries.items() if name != "__metadata__"}


def read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        refuse_lfs_pointer(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, MAX_BYTES):
                raise ValueError("its header does not fit")
            entries = json.loads(file.read(length))
        tensors = tensors_in_header(entries, 8 + length)
        end = 8 + length
        for offset, nbytes in sorted((info.offset, info.nbytes) for info in tensors.values()):
            if offset != end:
                raise ValueError("its tensors overlap or leave a gap")
            end += nbytes
        if end != size:
            raise ValueError(f"it has {size:,} bytes, and its header says {end:,}")
        return tensors
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = printable(first_line(error))
        raise InputError(f"{path} is truncated or not safetensors ({cause}): download it again") from None
    except OSError as error:
        raise InputError(
            f"cannot read {path} ({error.strerror}): download it again, or check its permissions"
        ) from None


def _info(entry: Any, data_start: int) -> TensorInfo:
    (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
    if not all(type(number) is int and 0 <= number < 2**62 for number in (begin, end, *shape)) or len(shape) > 32:
        raise ValueError("a tensor's shape or place is no whole number")
    info = TensorInfo(entry["dtype"], shape, data_start + begin)
    if info.nbytes != end - begin:
        raise ValueError("a tensor's shape does not match its bytes")
    return info


def read_tensor(path: Path, name: str, info: TensorInfo, index: int | None = None) -> "Tensor":
    """All of it, or one entry along its first axis."""
    import torch

    if info.dtype not in _TORCH_TYPES:
        raise InputError(printable(f"{path} stores {name} as {info.dtype}, which quantbench does not read"))
    shape, nbytes, offset = info.shape, info.nbytes, info.offset
    if index is not None and shape:  # a scalar is shared by all entries
        nbytes //= shape[0]
        shape, offset = shape[1:], offset + index * nbytes
    data = torch.empty(nbytes, dtype=torch.uint8)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) != nbytes:
                raise OSError("the file has become shorter")
    except OSError as error:
        raise InputError(f"cannot read {name} from {path} ({first_line(error)}): download it again") from None
    return data.view(getattr(torch, _TORCH_TYPES[info.dtype])).view((*shape[:-1], -1) if info.dtype == "F4" else shape)
