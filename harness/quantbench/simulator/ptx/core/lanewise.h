// The common arithmetic, on all lanes at once. Each gives the bits that its namesake in arithmetic.h gives, or returns
// false and leaves the instruction to that. lanewise.py chooses among them.
#pragma once

#include "machine.h"

#define LANEWISE(name)                                                                       \
    static bool lanewise_##name(const Lanewise&, const Instruction&, Lanes*, Lanes*);        \
    static const Named<LanewiseHandler> named_lanewise_##name(#name, lanewise_##name);       \
    static bool lanewise_##name(const Lanewise& step, const Instruction& in, Lanes* low, Lanes* high)

// The low half of the result, from those of a, b and c.
template <class F> INLINE bool on_words(const Lanewise& step, Lanes* low, F result) {
    Lanes &d = low[step.d], &a = low[step.a], &b = low[step.b], &c = low[step.c];
    FOR_PARTS(part) d.parts[part] = Words(result(a.parts[part], b.parts[part], c.parts[part]));
    return true;
}

// For 32 bits or more, and under a second name for fewer.
#define WORD(name, result)                                                                                  \
    LANEWISE(name) {                                                                                        \
        return on_words(step, low, [&](Words a, Words b, Words c) { [[maybe_unused]] Words raw_b = b; return result; });  \
    }                                                                                                       \
    LANEWISE(short_##name) {                                                                                \
        return on_words(step, low, [&, extend = Extension(in.types[0])](Words a, Words raw_b, Words c) {    \
            [[maybe_unused]] const Words b = extend(raw_b);                                                 \
            return a = extend(a), result;                                                                   \
        });                                                                                                 \
    }

INLINE Words shifted_left(Words a, Words by) { return by < 32 ? a << (by & 31) : 0; }
INLINE Words shifted_right(Words a, Words by) { return by < 32 ? a >> (by & 31) : 0; }
INLINE Words shifted_with_sign(Words a, Words by) { return Words(Ints(a) >> Ints(by < 31 ? by : 31)); }
INLINE Ints is_less(Type type, Words a, Words b) { return Ints(a ^ u32(!type.is_signed) << 31) < Ints(b ^ u32(!type.is_signed) << 31); }
INLINE Ints is_true(Words predicate) { return Ints(predicate << 31) < 0; }

INLINE Ints compared(int mode, Ints is_less, Ints is_equal, Ints is_greater) {
    return (is_less & (mode & 1)) | (is_equal & (mode >> 1 & 1)) | (is_greater & (mode >> 2 & 1));
}

WORD(move, a)
WORD(add, a + b)
WORD(sub, a - b)
WORD(mad, a * b + c)
WORD(and, a & b)
WORD(or, a | b)
WORD(xor, a ^ b)
WORD(shl, shifted_left(a, raw_b))
WORD(shr, shifted_right(a, raw_b))
WORD(signed_shr, shifted_with_sign(a, raw_b))
WORD(select, is_true(c) ? a : b)
WORD(min, is_less(in.types[0], a, b) ? a : b)
WORD(max, is_less(in.types[0], a, b) ? b : a)
WORD(compare, compared(in.mode, is_less(in.types[0], a, b), a == b, is_less(in.types[0], b, a)))

LANEWISE(short_concatenate) {
    return on_words(step, low, [bits = in.types[0].bits](Words a, Words b, Words) { return (a & ((1u << bits) - 1)) | b << bits; });
}

LANEWISE(lop3) {
    if (in.mode == 0xEA) return on_words(step, low, [](Words a, Words b, Words c) { return (a & b) | c; });  // the usual one
    return on_words(step, low, [table = in.mode](Words a, Words b, Words c) {
        auto row = [=](int index) { return -u32(table >> index & 1); };
        auto by_c = [=](int index) { return row(index) ^ (c & (row(index) ^ row(index + 1))); };
        auto by_b = [=](int index) { return by_c(index) ^ (b & (by_c(index) ^ by_c(index + 2))); };
        return by_b(0) ^ (a & (by_b(0) ^ by_b(4)));
    });
}

LANEWISE(prmt) {
    return on_words(step, low, [](Words a, Words b, Words c) {
#if HAS_AVX2
        const Words pairs = (c & 0xFF) | (c & 0xFF00) << 8, selectors = pairs | pairs << 4;  // one in each byte's low bits
        const __m256i places = __m256i((selectors & 0x03030303) + LANE_NUMBERS.parts[0] % 4 * 0x04040404);
        const __m256i of_a = _mm256_shuffle_epi8(__m256i(a), places), of_b = _mm256_shuffle_epi8(__m256i(b), places);
        const __m256i bytes = _mm256_blendv_epi8(of_a, of_b, __m256i(selectors << 5));
        return _mm256_blendv_epi8(bytes, _mm256_cmpgt_epi8(__m256i{}, bytes), __m256i(selectors << 4));
#else
        Words result{};
        for (int i = 0; i < 4; i++, c >>= 4) {
            const Words byte = (c & 4 ? b : a) >> 8 * (c & 3) & 0xFF;
            result |= (c & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
        }
        return result;
#endif
    });
}

LANEWISE(bfe) {
    return on_words(step, low, [is_signed = in.types[0].is_signed](Words a, Words b, Words c) {
        const Words kept = shifted_left(splat(1), c & 0xFF) - 1, sign = is_signed ? kept ^ kept >> 1 : Words{};
        return (((is_signed ? shifted_with_sign(a, b & 0xFF) : shifted_right(a, b & 0xFF)) & kept) ^ sign) - sign;
    });
}

LANEWISE(dot) {
    const Extension left(in.types[0]), right(in.types[1]);
    return on_words(step, low, [&](Words a, Words b, Words sum) {
        for (int i = 0; i < in.count; i++) sum += left(a >> i * in.types[0].bits) * right(b >> i * in.types[1].bits);
        return sum;
    });
}

// By way of doubles, for indices: nothing may be negative.
template <class F> INLINE bool with_quotients(const Lanewise& step, Lanes* low, F result) {
    using Doubles = double __attribute__((vector_size(8 * WIDTH)));
    if (lanes_where([&](int part) { return (Ints(low[step.a].parts[part]) < 0) | (Ints(low[step.b].parts[part]) <= 0); })) return false;
    return on_words(step, low, [=](Words a, Words b, Words) {
        const Doubles quotients = __builtin_convertvector(Ints(a), Doubles) / __builtin_convertvector(Ints(b), Doubles);
        return result(a, b, Words(__builtin_convertvector(quotients, Ints)));
    });
}

LANEWISE(div) { return with_quotients(step, low, [](Words, Words, Words quotient) { return quotient; }); }
LANEWISE(rem) { return with_quotients(step, low, [](Words a, Words b, Words quotient) { return a - quotient * b; }); }

struct Wide { Words low, high; };

template <class F> INLINE bool on_wide(const Lanewise& step, Lanes* low, Lanes* high, F result) {
    const u64 d = step.d, a = step.a, b = step.b, c = step.c;
    FOR_PARTS(part) {
        auto source = [=](u64 index) { return Wide{low[index].parts[part], high[index].parts[part]}; };
        const Wide found = result(source(a), source(b), source(c));
        low[d].parts[part] = found.low, high[d].parts[part] = found.high;
    }
    return true;
}

#define WIDE(name, ...) \
    LANEWISE(name) { return on_wide(step, low, high, [&, type = in.types[0]](Wide a, Wide b, Wide c) -> Wide { return __VA_ARGS__; }); }

INLINE Wide operator+(Wide a, Wide b) { return {a.low + b.low, a.high + b.high - Words(a.low + b.low < b.low)}; }
INLINE Words sign_of(Type type, Words word) { return Words(Ints(word) >> 31) & -u32(type.is_signed); }
INLINE Wide widened(Type type, Words word) { return {word, sign_of(type, word)}; }

INLINE Wide unsigned_product(Words a, Words b) {
#if HAS_AVX2
    const __m256i even = _mm256_mul_epu32(__m256i(a), __m256i(b));
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), _mm256_srli_epi64(__m256i(b), 32));
    return {a * b, Words(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA))};
#else
    using Longs = u64 __attribute__((vector_size(8 * WIDTH)));
    return {a * b, __builtin_convertvector(__builtin_convertvector(a, Longs) * __builtin_convertvector(b, Longs) >> 32, Words)};
#endif
}

INLINE Wide word_product(Type type, Words a, Words b) {
    const Wide product = unsigned_product(a, b);
    return {product.low, product.high - (sign_of(type, a) & b) - (sign_of(type, b) & a)};
}

INLINE Wide shifted_left(Wide a, Words by) {
    return {shifted_left(a.low, by), shifted_left(a.high, by) | shifted_right(a.low, 32 - by) | shifted_left(a.low, by - 32)};
}

// A negative number is shifted as its complement.
INLINE Wide shifted_right(Type type, Wide a, Words by) {
    const Words sign = sign_of(type, a.high), low = a.low ^ sign, high = a.high ^ sign;
    return {(shifted_right(low, by) | shifted_left(high, 32 - by) | shifted_right(high, by - 32)) ^ sign, shifted_right(high, by) ^ sign};
}

INLINE Ints is_less(Type type, Wide a, Wide b) { return a.high == b.high ? a.low < b.low : is_less(type, a.high, b.high); }

WIDE(wide_move, a)
WIDE(wide_add, a + b)
WIDE(wide_sub, {a.low - b.low, a.high - b.high + Words(a.low < b.low)})
WIDE(wide_mad, unsigned_product(a.low, b.low) + Wide{c.low, c.high + a.low * b.high + a.high * b.low})
WIDE(wide_and, {a.low & b.low, a.high & b.high})
WIDE(wide_or, {a.low | b.low, a.high | b.high})
WIDE(wide_xor, {a.low ^ b.low, a.high ^ b.high})
WIDE(wide_shl, shifted_left(a, b.low))
WIDE(wide_shr, shifted_right(type, a, b.low))
WIDE(wide_select, {is_true(c.low) ? a.low : b.low, is_true(c.low) ? a.high : b.high})
WIDE(wide_compare, {Words(compared(in.mode, is_less(type, a, b), (a.low == b.low) & (a.high == b.high), is_less(type, b, a))), Words{}})
WIDE(widening_move, widened(type, Extension(type)(a.low)))
WIDE(widening_mad, word_product(type, a.low, b.low) + c)
WIDE(widening_concatenate, {a.low, b.low})

LANEWISE(high_half) { return copy(low[step.d], ALL_LANES, high[step.a]), true; }

LANEWISE(mad_high) {
    return on_words(step, low, [type = in.types[0]](Words a, Words b, Words c) { return word_product(type, a, b).high + c; });
}

INLINE Floats flushed(Words bits) { return Floats((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits); }

// Of float32, rounded to nearest.
template <class F> INLINE bool on_singles(const Lanewise& step, const Instruction& in, Lanes* plane, F result) {
    if (!(in.flags & FLUSHES)) return on_words(step, plane, [=](Words a, Words b, Words c) { return Single().encode(result(Floats(a), Floats(b), Floats(c))); });
    return on_words(step, plane, [=](Words a, Words b, Words c) { return flushed(Single().encode(result(flushed(a), flushed(b), flushed(c)))); });
}

#define SINGLE(name, result) \
    LANEWISE(name) { return on_singles(step, in, low, [](Floats a, Floats b, Floats c) -> Floats { return result; }); }

// The least, if `is_a` says where a is less.
INLINE Floats extreme(Floats a, Floats b, Ints is_a, Words of_equals) { return a == b ? Floats(of_equals) : is_a | (b != b) ? a : b; }

SINGLE(fma, multiply_add(a, b, c))
SINGLE(float_div, a / b)
SINGLE(rcp, 1 / a)
SINGLE(float_min, extreme(a, b, a < b, Words(a) | Words(b)))
SINGLE(float_max, extreme(a, b, a > b, Words(a) & Words(b)))

LANEWISE(pair_fma) { return lanewise_fma(step, in, low, nullptr) && lanewise_fma(step, in, high, nullptr); }

LANEWISE(float_compare) {
    return on_words(step, low, [mode = in.mode, flushes = in.flags & FLUSHES](Words left, Words right, Words) {
        const Floats a = flushes ? flushed(left) : Floats(left), b = flushes ? flushed(right) : Floats(right);
        return compared(mode, a < b, a == b, a > b) | (((a != a) | (b != b)) & (mode >> 3 & 1));
    });
}

// The product is exact in a float, but the sum is rounded twice. That matters only if the first rounding ends on a tie.
// The same test turns away an infinity and a NaN.
template <class Format, int COUNT> INLINE bool multiply_add_halves(const Lanewise& step, Lanes* low) {
    const Format format;
    Lanes result;
    Ints is_in_doubt{};
    FOR_PARTS(part) {
        result.parts[part] = Words{};
        UNROLLED for (int shift = 0; shift < 16 * COUNT; shift += 16) {
            auto source = [&](u32 index) { return format.decode(low[index].parts[part] >> shift); };
            const Floats product = source(step.a) * source(step.b), c = source(step.c), sum = product + c;
            is_in_doubt |= ((Words(sum) & Format::BELOW_A_TIE) == 0) & ((sum - product != c) | (sum - c != product));
            result.parts[part] |= format.encode_number(sum) << shift;
        }
    }
    if (bits_of(is_in_doubt)) return false;
    copy(low[step.d], ALL_LANES, result);
    return true;
}

LANEWISE(brain_fma) { return in.count == 2 ? multiply_add_halves<Brain, 2>(step, low) : multiply_add_halves<Brain, 1>(step, low); }
LANEWISE(half_fma) { return in.count == 2 ? multiply_add_halves<Half, 2>(step, low) : multiply_add_halves<Half, 1>(step, low); }

// To nearest, by way of a float. So an integer must have 24 bits at most.
LANEWISE(convert) {
    const Type to = in.types[0], from = in.types[1];
    const Lanes& a = low[step.a];
    if (!from.exponent && from.bits == 32 && lanes_where([&](int part) { return a.parts[part] + (from.is_signed << 23) >= 1 << 24; })) return false;
    Lanes& d = low[step.d];
    with_decoder(from, [&](auto format) { FOR_PARTS(part) d.parts[part] = Words(format.decode(a.parts[part])); });
    auto encode = [&](auto format) { FOR_PARTS(part) d.parts[part] = format.encode(Floats(d.parts[part])); };
    if (to.bits == 32) encode(Single());
    else if (to.exponent == 8) encode(Brain());
    else if (to.bits == 16 && !(in.flags & STAYS_FINITE)) encode(Half());
    else encode(SmallFloat(to, in.flags & STAYS_FINITE));
    return true;
}
