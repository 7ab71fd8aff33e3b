// Every integer and float type of PTX, to and from the 64 bits that a register holds.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

enum Rounding : u8 { NEAREST, TO_ZERO, DOWN, UP, NEAREST_AWAY };
enum Specials : u8 { ALL_FINITE, ONE_NAN, IEEE };

template <class To, class From> To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline u64 choose(bool condition, u64 a, u64 b) { return (a & -u64(condition)) | (b & (u64(condition) - 1)); }

inline double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }

inline double round_to_integer(double value, Rounding rounding) {
    switch (rounding) {
        case TO_ZERO: return std::trunc(value);
        case DOWN: return std::floor(value);
        case UP: return std::ceil(value);
        case NEAREST_AWAY: return std::round(value);
        default: return std::nearbyint(value);
    }
}

// Laid out as types.py packs it.
struct Type {
    u8 bits, is_signed, exponent, mantissa;
    Specials specials;
    u8 padding;  // unused low bits, as tf32 has

    int bytes() const { return bits / 8; }
    int bias() const { return (1 << (exponent - 1)) - 1; }

    // A register's bits above its type are arbitrary, so every reader extends.
    u64 extend(u64 value) const {
        const u64 sign = u64(is_signed) << (bits - 1);
        return ((value & ~0ull >> (64 - bits)) ^ sign) - sign;
    }

    bool less(u64 a, u64 b) const { return is_signed ? i64(a) < i64(b) : a < b; }

    u64 all_ones() const { return (1ull << (exponent + mantissa)) - 1; }

    u64 largest_code() const {
        return all_ones() - (u64(specials == IEEE) << mantissa) - (specials == ONE_NAN);
    }

    // These two have no branch on the value, so that a loop over lanes becomes vector code. Neither is for a double.
    double decode_narrow(u64 value) const {
        const u64 code = value >> padding & all_ones(), largest = largest_code();
        const u64 normal = (code << (52 - mantissa)) + (u64(1023 - bias()) << 52);
        const double subnormal = bit_cast<double>(normal + (1ull << 52)) - power_of_two(1 - bias());
        u64 magnitude = choose(i64(code) >= i64(mantissa > 0) << mantissa, normal, bit_cast<u64>(subnormal));
        magnitude = choose(i64(code) > i64(largest), 0x7FFull << 52, magnitude);
        magnitude |= u64(i64(code) > i64(largest + (specials == IEEE))) << 51;  // a NaN
        return bit_cast<double>(magnitude | (value >> (padding + exponent + mantissa) & is_signed) << 63);
    }

    // For the IEEE types. Adding a large power of two makes the CPU round at the wanted place.
    u64 encode_nearest(double value) const {
        const i64 magnitude = bit_cast<u64>(value) & ~0ull >> 1;
        const i64 scale = std::min<i64>(std::max<i64>((magnitude >> 52) - 1023, 1 - bias()), 200);
        const u64 large = u64(scale - mantissa + 52 + 1023) << 52;
        const u64 steps = bit_cast<u64>(bit_cast<double>(magnitude) + bit_cast<double>(large)) - large;
        const i64 code = std::min<i64>(((scale + bias() - 1) << mantissa) + steps, largest_code() + 1);
        const u64 sign = bit_cast<u64>(value) >> 63 << (exponent + mantissa);
        return choose(magnitude > 0x7FFll << 52, all_ones(), code | sign);
    }

    double decode(u64 value) const {
        return mantissa == 23 ? bit_cast<float>(u32(value)) : mantissa == 52 ? bit_cast<double>(value) : decode_narrow(value);
    }

    u64 encode(double value, Rounding rounding = NEAREST, bool stays_finite = false) const {
        if (mantissa == 52) return bit_cast<u64>(value);
        if (std::isnan(value)) return all_ones() << padding;
        if (mantissa == 23 && rounding == NEAREST && !stays_finite) return bit_cast<u32>(float(value));
        const bool is_negative = is_signed && std::signbit(value);
        if (rounding == (is_negative ? UP : DOWN)) rounding = TO_ZERO;
        else if (rounding == DOWN) rounding = UP;  // of the magnitude
        u64 code = ~0ull;
        if (std::isfinite(value)) {
            const int least = (mantissa > 0) - bias();  // e8m0 has no subnormals
            const int scale = std::max(int(bit_cast<u64>(value) >> 52 & 0x7FF) - 1023, least);
            const i64 steps = round_to_integer(std::abs(value) * power_of_two(mantissa - scale), rounding);
            code = std::max<i64>(i64(scale + bias() - 1) * (1ll << mantissa) + steps, 0);
            stays_finite |= rounding == TO_ZERO;
        }
        code = std::min(code, largest_code() + !stays_finite);
        return (code | u64(is_negative) << (exponent + mantissa)) << padding;
    }

    double flush_subnormal(double value) const {
        const double least = mantissa == 52 ? 0x1p-1022 : power_of_two(1 - bias());
        return std::abs(value) < least ? std::copysign(0.0, value) : value;
    }
};

// a + b, with the last bit set if it is inexact. Rounding that to a narrower type is as good as rounding once.
inline double add_to_odd(double a, double b) {
    const double sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
    const u64 code = bit_cast<u64>(sum);
    const u64 away = 1 - 2 * ((bit_cast<u64>(error) ^ code) >> 63);
    return bit_cast<double>(code + choose(std::abs(error) > 0, away & ((code & 1) - 1), 0));  // not if it is a NaN
}
