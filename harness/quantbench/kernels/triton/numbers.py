"""Small floats by integer arithmetic, since sm70 and sm80 have no fp8 type, and sm70 no bfloat16."""

import triton
import triton.language as tl


@triton.jit
def _encode_small_float(
    values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """float32 -> the bits of the nearest magnitude: ties to even, saturating"""
    size = tl.minimum(tl.abs(values), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - MANTISSA
    normal = ((bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Added to a number whose last place is the subnormal step, it is rounded to a count of such steps.
    subnormal = (size + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    return tl.where(size >= 2.0 ** (1 - BIAS), normal, subnormal)


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    return (_encode_small_float(values, 3, 7, 448.0) | tl.where(values < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def encode_e2m1(values: tl.tensor) -> tl.tensor:
    return (_encode_small_float(values, 1, 1, 6.0) | tl.where(values < 0, 8, 0)).to(tl.uint8)


@triton.jit
def encode_int8(values: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
    return (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def encode_bf16(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def decode_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """uint8 -> float32. Moved into place, the bits are the fp16 of the value over 256."""
    wide = codes.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def decode_e8m0(exponents: tl.tensor) -> tl.tensor:
    # Byte 0 is the subnormal 2^-127, not zero.
    return tl.maximum(exponents.to(tl.int32) << 23, 0x00400000).to(tl.float32, bitcast=True)


@triton.jit
def decode_e2m1(nibbles: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Placed across the end of a 16-bit float's exponent, the bits are the value times a power of two."""
    wide = nibbles.to(tl.uint16)
    if tl.bfloat16 == DTYPE:
        tiny = (((wide & 8) << 12) | ((wide & 7) << 6)).to(tl.bfloat16, bitcast=True)
        return tiny * tl.full((), 0x7E80, tl.uint16).to(tl.bfloat16, bitcast=True)  # 2^126
    else:
        return (((wide & 8) << 12) | ((wide & 7) << 9)).to(tl.float16, bitcast=True).to(DTYPE) * 16384.0


@triton.jit
def lift_nibbles(nibbles: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The nibble plus a power of two, with no conversion instruction. The difference of two such is exact."""
    if tl.bfloat16 == DTYPE:
        return (nibbles.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True)
    else:
        return (nibbles.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def centre_nibbles(fours: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """int16 -> one of its four nibbles less the zero point, in bfloat16. In PTX of sm90 on, two at a time."""
    return tl.inline_asm_elementwise(
        f"""{{ .reg .b32 lifted;
        shr.b32 lifted, $1, {4 * NIBBLE};
        lop3.b32 lifted, lifted, 0x000F000F, 0x43004300, 0xEA;
        sub.bf16x2 $0, lifted, $2; }}""",
        "=r,r,r",
        [fours, lift_nibbles(zeros, tl.bfloat16)],
        dtype=tl.bfloat16,
        is_pure=True,
        pack=2,
    )
