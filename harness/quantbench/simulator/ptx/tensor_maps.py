"""Tensor maps as the driver makes them, in the layout that core/tensor_map.h reads.

    byte  0          8         16         56            88                 128
          | address  | codes   | 5 dims   | 4 strides   | 5 boxes and steps |

Each word but the first has a top byte that no pointer has, since launches are searched for pointers.
Byte 10 is unused: CUTLASS and Triton clear a bit there, to mend a fault of some drivers.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantbench.errors import KernelFault, Unsupported

NOT_A_POINTER = 0xA5 << 56
DIMS, STRIDES, AXES = 16, 56, 88
CODES = {
    "elemtype": 8,
    "rank": 9,
    "interleave_layout": 11,
    "swizzle_mode": 12,
    "swizzle_atomicity": 13,
    "fill_mode": 14,
}
# The code of tensormap.replace for each CUtensorMapDataType.
ELEMENT_CODES = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12, 13, 14, 15)

_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)
_FLOATS = range(6, 13)
_PACKED_4, _PADDED_4, _PADDED_6 = 13, 14, 15
_SWIZZLES_OF_PADDED = {_PADDED_4: (0, 3, 4), _PADDED_6: (0, 3, 4, 6)}
_MOST_AXES = 5


class TiledMap(NamedTuple):
    """What cuTensorMapEncodeTiled is given. The innermost axis is first."""

    data_type: int
    address: int
    dims: Sequence[int]
    strides: Sequence[int]  # in bytes, of the other axes
    box: Sequence[int]
    element_strides: Sequence[int]
    interleave: int = 0
    swizzle: int = 0
    oob_fill: int = 0

    def encoded(self) -> bytes:
        if cause := next(_refusals(self), None):
            raise KernelFault(f"the driver refuses this tensor map: {cause}")
        if self.interleave:
            raise Unsupported("the PTX executor takes no interleaved tensor maps")
        swizzle_codes = min(self.swizzle, 3), max(self.swizzle - 3, 0)
        codes = bytes([ELEMENT_CODES[self.data_type], len(self.dims) - 1, 0, 0, *swizzle_codes, self.oob_fill])
        axes = [size | step << 32 for size, step in zip(self.box, self.element_strides, strict=True)]
        unused = [0] * (_MOST_AXES - len(self.dims))
        words = (int.from_bytes(codes, "little"), *self.dims, *unused, *self.strides, *unused, *axes, *unused)
        return struct.pack("<16Q", self.address, *(NOT_A_POINTER | word for word in words))


def _refusals(tiled: TiledMap) -> Iterator[str]:
    """Only the first counts: later checks rely on earlier ones."""
    data_type, address, dims, strides, box, element_strides, interleave, swizzle, oob_fill = tiled
    enums = {
        "data type": (data_type, 16),
        "interleave": (interleave, 3),
        "swizzle": (swizzle, 7),
        "fill": (oob_fill, 2),
    }
    for name, (value, count) in enums.items():
        if not 0 <= value < count:
            yield f"there is no {name} {value}"
    if not (least := 3 if interleave else 1) <= len(dims) <= _MOST_AXES:
        yield f"its rank must be {least} to {_MOST_AXES}, and is {len(dims)}"
    if not len(dims) == len(strides) + 1 == len(box) == len(element_strides):
        yield f"a rank of {len(dims)} takes as many box sizes and element strides, and one stride fewer"
    is_padded = data_type in _SWIZZLES_OF_PADDED
    alignment = 32 if is_padded or interleave == 2 else 16
    if address % alignment:
        yield f"its address must be a multiple of {alignment}, and is {address:#x}"
    for name, values, most in (("dims", dims, 2**32), ("box", box, 256), ("element strides", element_strides, 8)):
        if not all(1 <= value <= most for value in values):
            yield f"its {name} must be 1 to {most} along each axis, and not {list(values)}"
    if any(stride % alignment or not 0 <= stride < 2**40 for stride in strides):
        yield f"its strides must be multiples of {alignment} bytes below 2**40, and are {list(strides)}"
    if dims[0] % (multiple := 128 if is_padded else 2 if data_type == _PACKED_4 else 1):
        yield f"a row of this packed type must have a multiple of {multiple} elements, and has {dims[0]}"
    if is_padded and (box[0] != 128 or swizzle not in _SWIZZLES_OF_PADDED[data_type]):
        yield f"this padded type takes a box 128 wide and a swizzle among {_SWIZZLES_OF_PADDED[data_type]}"
    row_bytes = box[0] * _BITS[data_type] / 8
    if not interleave and row_bytes % 16:
        yield f"a row of its box must be a multiple of 16 bytes, and is {row_bytes:g}"
    if not interleave and swizzle and row_bytes > (span := 16 << min(swizzle, 3)):
        yield f"a row of its box must fit the swizzle's {span} bytes, and is {row_bytes:g}"
    if oob_fill and data_type not in _FLOATS:
        yield "only floats can be filled with NaN"
