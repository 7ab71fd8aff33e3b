// Instructions that each lane does alone, on registers. Operand 0 is the result. lanewise.h has faster forms.
#pragma once

#include <cfenv>

#include "machine.h"

// a and b are extended by the type. raw_b, c and e are as their registers hold them.
#define INTEGER(name, result)                                                                       \
    HANDLER(name) {                                                                                 \
        const Type type = s.type();                                                                 \
        const Register d = s[0], as = s[1], bs = s[2], cs = s[3], es = s[4];                        \
        [[maybe_unused]] const int mode = s.in.mode;                                                \
        FOR_LANES(lane, s.lanes) {                                                                  \
            [[maybe_unused]] const u64 a = type.extend(as[lane]), raw_b = bs[lane];                 \
            [[maybe_unused]] const u64 b = type.extend(raw_b), c = cs[lane], e = es[lane];          \
            d[lane] = u64(result);                                                                  \
        }                                                                                           \
    }

using u128 = unsigned __int128;

inline u64 high_product(Type type, u64 a, u64 b) {
    return (type.is_signed ? u128(__int128(i64(a)) * i64(b)) : u128(a) * b) >> type.bits;
}

inline u64 quotient(Type type, u64 a, u64 b) {
    if (!b) return ~0ull;
    return !type.is_signed ? a / b : i64(b) == -1 ? -a : i64(a) / i64(b);
}

inline u64 shift_right(Type type, u64 a, u32 by) {
    return type.is_signed ? i64(a) >> std::min(by, 63u) : by < 64 ? a >> by : 0;
}

inline u64 look_up(int table, u64 a, u64 b, u64 c) {
    auto row = [=](int index) { return -u64(table >> index & 1); };
    auto by_c = [=](int index) { return (c & row(index + 1)) | (~c & row(index)); };
    return (a & ((b & by_c(6)) | (~b & by_c(4)))) | (~a & ((b & by_c(2)) | (~b & by_c(0))));
}

inline u64 permute(u64 bytes, u64 selectors) {
    u64 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        const u64 byte = bytes >> 8 * (selectors & 7) & 0xFF;
        result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

inline u64 extract_field(Type type, u64 a, u8 position, u8 length) {
    const u64 field = shift_right(type, a, position) & low_bits(length);
    return type.is_signed && length && length < 64 && field >> (length - 1) ? field | ~low_bits(length) : field;
}

inline u64 insert_field(u64 field, u64 into, u8 position, u8 length) {
    if (position >= 64) return into;
    const u64 mask = low_bits(length) << position;
    return (into & ~mask) | (field << position & mask);
}

inline u64 reverse_bits(u64 a, int bits) {
    u64 result = 0;
    for (int i = 0; i < bits; i++) result = result << 1 | (a >> i & 1);
    return result;
}

enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

INTEGER(move, a)
INTEGER(add, a + b)
INTEGER(sub, a - b)
INTEGER(mad, a * b + c)
INTEGER(mad_high, high_product(type, a, b) + c)
INTEGER(div, quotient(type, a, b))
INTEGER(rem, a - quotient(type, a, b) * b)
INTEGER(min, type.less(a, b) ? a : b)
INTEGER(max, type.less(a, b) ? b : a)
INTEGER(abs, i64(a) < 0 ? -a : a)
INTEGER(and, a & b)
INTEGER(or, a | b)
INTEGER(xor, a ^ b)
INTEGER(shl, u32(raw_b) < 64 ? a << u32(raw_b) : 0)
INTEGER(shr, shift_right(type, a, raw_b))
INTEGER(lop3, look_up(mode, a, b, c))
INTEGER(prmt, permute(a | b << 32, c))
INTEGER(bfe, extract_field(type, a, raw_b, c))
INTEGER(bfi, insert_field(a, b, c, e))
INTEGER(concatenate, a | raw_b << type.bits)
INTEGER(popc, __builtin_popcountll(a))
INTEGER(clz, a ? __builtin_clzll(a) - (64 - type.bits) : type.bits)
INTEGER(brev, reverse_bits(a, type.bits))
INTEGER(select, c & 1 ? a : b)
INTEGER(compare, (mode & (a == b ? EQUAL : type.less(a, b) ? LESS : GREATER)) != 0)

// d, carry out, a, b, carry in. With a mode it subtracts and borrows.
HANDLER(add_with_carry) {
    FOR_LANES(lane, s.lanes) {
        const u64 mask = low_bits(s.type().bits);
        const u128 a = s[2][lane] & mask, b = u128(s[3][lane] & mask) + (s[4][lane] & 1);
        const u128 result = s.in.mode ? a - b : a + b;
        s[0][lane] = result, s[1][lane] = result >> s.type().bits & 1;
    }
}

// c plus the products of `count` elements of a and of b.
HANDLER(dot) {
    const Type left = s.type(0), right = s.type(1);
    FOR_LANES(lane, s.lanes) {
        u64 sum = s[3][lane];
        for (int i = 0; i < s.in.count; i++)
            sum += left.extend(s[1][lane] >> i * left.bits) * right.extend(s[2][lane] >> i * right.bits);
        s[0][lane] = sum;
    }
}

// A double has no wider type to be rounded from, so the CPU is told how to round it.
struct HostRounding {
    const bool is_set;
    explicit HostRounding(const Step& s) : is_set(s.type().mantissa == 52 && s.in.rounding && !s.has(TO_INTEGER)) {
        if (is_set) fesetround(s.in.rounding == TO_ZERO ? FE_TOWARDZERO : s.in.rounding == DOWN ? FE_DOWNWARD : FE_UPWARD);
    }
    ~HostRounding() { if (is_set) fesetround(FE_TONEAREST); }
};

inline double read_float(const Step& s, Type type, u64 value) {
    return s.has(FLUSHES) ? type.flush_subnormal(type.decode(value)) : type.decode(value);
}

inline u64 write_float(const Step& s, Type type, double value, bool may_flush = true) {
    if (s.has(SATURATES)) value = value > 0 ? std::min(value, 1.0) : 0;
    if (s.has(RELU) && value <= 0) value = 0;
    const u64 code = type.encode(value, s.in.rounding, s.has(STAYS_FINITE));
    return s.has(FLUSHES) && may_flush ? type.encode(type.flush_subnormal(type.decode(code))) : code;
}

// On `count` packed elements, of `inputs` operands.
inline void on_floats(Step& s, int inputs, double (*function)(const Step&, double, double, double)) {
    const Type type = s.type();
    const HostRounding rounding(s);
    const Register d = s[0], sources[] = {s[1], s[2], s[3]};
    FOR_LANES(lane, s.lanes) {
        u64 result = 0;
        for (int shift = 0; shift < s.in.count * type.bits; shift += type.bits) {
            double values[3] = {};
            for (int i = 0; i < inputs; i++) values[i] = read_float(s, type, sources[i][lane] >> shift);
            result |= write_float(s, type, function(s, values[0], values[1], values[2])) << shift;
        }
        d[lane] = result;
    }
}

#define FLOAT(name, inputs, result) \
    HANDLER(name) { on_floats(s, inputs, [](const Step& s, double a, double b, double c) -> double { return result; }); }

inline double fused(const Step& s, double a, double b, double c) {
    if (s.type().mantissa == 52) return std::fma(a, b, c);
    const double sum = add_to_odd(a * b, c);  // the product of narrower types is exact
    return sum == 0 && s.in.rounding == DOWN ? -(-(a * b) - c) : sum;
}

inline double extreme(const Step& s, double a, double b, bool wants_least) {
    if (std::isnan(a) || std::isnan(b)) return s.has(KEEPS_NAN) ? NAN : std::isnan(a) ? b : a;
    return (a == b ? std::signbit(a) : a < b) == wants_least ? a : b;
}

FLOAT(fma, 3, fused(s, a, b, c))
FLOAT(float_div, 2, a / b)
FLOAT(float_min, 2, extreme(s, a, b, true))
FLOAT(float_max, 2, extreme(s, a, b, false))
FLOAT(float_abs, 1, std::abs(a))
FLOAT(float_neg, 1, -a)
FLOAT(rcp, 1, 1 / a)
FLOAT(sqrt, 1, std::sqrt(a))
FLOAT(rsqrt, 1, 1 / std::sqrt(a))
FLOAT(sin, 1, std::sin(a))
FLOAT(cos, 1, std::cos(a))
FLOAT(lg2, 1, std::log2(a))
FLOAT(ex2, 1, std::exp2(a))
FLOAT(tanh, 1, std::tanh(a))

HANDLER(float_compare) {
    FOR_LANES(lane, s.lanes) {
        const double a = read_float(s, s.type(), s[1][lane]), b = read_float(s, s.type(), s[2][lane]);
        s[0][lane] = (s.in.mode & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0;
    }
}

// Conversions are to type 0 from type 1. Their .ftz concerns float32 alone.
inline double read_to_convert(const Step& s, int lane) {
    const Type from = s.type(1);
    const double value = from.mantissa == 23 ? read_float(s, from, s[1][lane]) : from.decode(s[1][lane]);
    return s.has(TO_INTEGER) ? round_to_integer(value, s.in.rounding) : value;
}

HANDLER(float_to_float) {
    FOR_LANES(lane, s.lanes) s[0][lane] = write_float(s, s.type(), read_to_convert(s, lane), s.type().mantissa == 23);
}

HANDLER(float_to_integer) {
    const Type to = s.type();
    const u64 most = low_bits(to.bits - to.is_signed), least = to.is_signed ? ~most : 0;
    const u64 for_nan = to.bits == 64 || s.type(1).bits == 64 ? to.extend(1ull << (to.bits - 1)) : 0;
    FOR_LANES(lane, s.lanes) {
        const double value = read_to_convert(s, lane);
        if (std::isnan(value)) s[0][lane] = for_nan;
        else if (value >= double(most)) s[0][lane] = most;
        else if (value <= double(i64(least))) s[0][lane] = least;
        else s[0][lane] = value < 0 ? u64(i64(value)) : u64(value);
    }
}

HANDLER(integer_to_float) {
    const HostRounding rounding(s);
    const Type from = s.type(1);
    FOR_LANES(lane, s.lanes) {
        const u64 value = from.extend(s[1][lane]);
        const double high = (from.is_signed ? i64(value) >> 32 : i64(value >> 32)) * 0x1p32, low = u32(value);
        s[0][lane] = write_float(s, s.type(), s.type().mantissa == 52 ? high + low : add_to_odd(high, low));
    }
}
