"""The element types that formats share, and how 4-bit codes are packed.

byte j:  | bits 7..4: k = 2j + 1 | bits 3..0: k = 2j |
E2M1:    | sign | index into 0, 0.5, 1, 1.5, 2, 3, 4, 6 |
"""

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E8M0_BIAS = 127
FP16_RANGE = (2.0**-24, 65504.0)
EVERY_BYTE = range(256)

_E2M1_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_E2M1_VALUES = torch.cat([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
_E8M0_VALUES = torch.tensor([2.0 ** (byte - E8M0_BIAS) for byte in range(255)] + [torch.nan])
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def pack_nibbles(codes: Tensor) -> Tensor:
    """[..., K] in 0..15 -> uint8 [..., K/2]"""
    codes = codes.to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., K/2] -> uint8 [..., K]"""
    # Spreading each byte over a little-endian int16 is several times faster than interleaving two tensors.
    wide = packed.contiguous().to(torch.int16)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.to(codes.device).index_select(0, codes.reshape(-1).int()).view(codes.shape)


# Both values of a byte as one 64-bit entry, which halves the look-ups.
_E2M1_PAIRS = _E2M1_VALUES[unpack_nibbles(torch.arange(256, dtype=torch.uint8)).long()].view(torch.int64)


def decode_e2m1(packed: Tensor) -> Tensor:
    """uint8 [..., K/2] -> float32 [..., K]"""
    return _look_up(_E2M1_PAIRS, packed).view(torch.float32)


def decode_e4m3(codes: Tensor) -> Tensor:
    return _look_up(_E4M3_VALUES, codes.view(torch.uint8))


def decode_e8m0(exponents: Tensor) -> Tensor:
    return _look_up(_E8M0_VALUES, exponents)


def _round_to_float_grid(values: Tensor, mantissa_bits: int, least_exponent: int, largest: float) -> Tensor:
    # Rounds once, from any precision: torch's own cast takes float64 through float32 first.
    values = values.clamp(-largest, largest)
    exponent = (torch.frexp(values).exponent - 1).clamp(min=least_exponent)
    step = torch.exp2((exponent - mantissa_bits).to(values.dtype))
    return (values / step).round() * step


def round_to_e2m1(values: Tensor) -> Tensor:
    """The nearest E2M1 value: ties to even, saturating."""
    return _round_to_float_grid(values, mantissa_bits=1, least_exponent=0, largest=E2M1_MAX)


def round_to_e4m3(values: Tensor) -> Tensor:
    """The nearest E4M3 value: ties to even, saturating."""
    return _round_to_float_grid(values, mantissa_bits=3, least_exponent=-6, largest=E4M3_MAX)


def encode_e2m1(values: Tensor) -> Tensor:
    """float32 [..., K] -> uint8 [..., K/2]"""
    magnitudes = torch.bucketize(round_to_e2m1(values).abs(), _E2M1_MAGNITUDES, out_int32=True)
    return pack_nibbles(magnitudes + 8 * values.signbit())
