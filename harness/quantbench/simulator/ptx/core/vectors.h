// The lanes of a warp as the CPU's vectors. Whatever uses AVX2 has a portable form beside it.
#pragma once

#include "numbers.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define HAS_AVX2 1
#else
#define HAS_AVX2 0
#endif

#define INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE inline __attribute__((noinline))

constexpr u32 ALL_LANES = ~0u;
constexpr int WIDTH = HAS_AVX2 ? 8 : 4, PARTS = 32 / WIDTH;

#define FOR_LANES(lane, mask) for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)
#define UNROLLED _Pragma("GCC unroll 8")
#define FOR_PARTS(part) UNROLLED for (int part = 0; part < PARTS; part++)

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

template <class Element, int COUNT> struct VectorOf { typedef Element Type __attribute__((vector_size(COUNT * sizeof(Element)))); };

using Words = u32 __attribute__((vector_size(4 * WIDTH)));
using Ints = int __attribute__((vector_size(4 * WIDTH)));  // or what a comparison gives: -1 where it holds
using Floats = float __attribute__((vector_size(4 * WIDTH)));

#if HAS_AVX2
using FourDoubles = double __attribute__((vector_size(32)));
#else
// GCC keeps a vector in memory if it is wider than the CPU's.
struct __attribute__((may_alias)) FourDoubles {
    using Two = double __attribute__((vector_size(16)));
    Two left, right;

    FourDoubles() = default;
    INLINE FourDoubles(Two left, Two right) : left(left), right(right) {}
    INLINE FourDoubles(double a, double b, double c, double d) : left{a, b}, right{c, d} {}
    INLINE FourDoubles operator+(FourDoubles other) const { return {left + other.left, right + other.right}; }
    INLINE void operator*=(FourDoubles other) { left *= other.left, right *= other.right; }
};
#endif

// 32 bits of each lane.
union alignas(64) Lanes {
    u32 words[32];
    float floats[32];
    Words parts[PARTS];

    u32& operator[](int lane) { return words[lane]; }
    u32 operator[](int lane) const { return words[lane]; }
};

constexpr Lanes LANE_NUMBERS = {{0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31}};

template <class Value> INLINE Value load_as(const void* from) {
    Value value;
    memcpy(&value, from, sizeof value);
    return value;
}

// The usual sizes are spelled out, since a call costs more than the bytes.
inline void copy_bytes(void* to, const void* from, int size) {
    size == 4 ? memcpy(to, from, 4) : size == 16 ? memcpy(to, from, 16) : size == 2 ? memcpy(to, from, 2) : memcpy(to, from, size);
}

inline bool are_equal(const void* a, const void* b, int size) {
    return !(size == 4 ? memcmp(a, b, 4) : size == 16 ? memcmp(a, b, 16) : size == 2 ? memcmp(a, b, 2) : memcmp(a, b, size));
}

INLINE Words splat(u32 word) { return Words{} + word; }

INLINE u32 bits_of(Ints holds) {
#if HAS_AVX2
    return _mm256_movemask_ps(__m256(holds));
#else
    return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
#endif
}

// The mask of the lanes for which `holds(part)` does.
template <class F> INLINE u32 lanes_where(F holds) {
    u32 lanes = 0;
    FOR_PARTS(part) lanes |= bits_of(holds(part)) << WIDTH * part;
    return lanes;
}

INLINE u32 true_lanes(const Lanes& predicate) {
    return lanes_where([&](int part) { return Ints(predicate.parts[part] << 31) >> 31; });
}

INLINE Ints is_among(u32 lanes, int part) { return Ints(splat(lanes >> WIDTH * part) << (31 - LANE_NUMBERS.parts[0])) < 0; }

// Sets those lanes to `value(part)`.
template <class F> INLINE void assign(Lanes& to, u32 lanes, F value) {
    if (lanes == ALL_LANES) FOR_PARTS(part) to.parts[part] = value(part);
    else FOR_PARTS(part) to.parts[part] = is_among(lanes, part) ? value(part) : to.parts[part];
}

INLINE void fill(Lanes& to, u32 lanes, u32 word) { assign(to, lanes, [=](int) { return splat(word); }); }
INLINE void copy(Lanes& to, u32 lanes, const Lanes& from) { assign(to, lanes, [&](int part) { return from.parts[part]; }); }
INLINE void count_up(Lanes& counts, u32 lanes) { assign(counts, lanes, [&](int part) { return counts.parts[part] + 1; }); }

// Type::extend, for a type of up to 32 bits.
struct Extension {
    u32 kept, sign;

    explicit Extension(Type type) : kept(low_bits(type.bits)), sign(u64(type.is_signed) << (type.bits - 1)) {}
    INLINE Words operator()(Words value) const { return ((value & kept) ^ sign) - sign; }
};

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if HAS_AVX2
    return _mm256_fmadd_ps(a, b, c);
#else
    return Floats{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1]), std::fma(a[2], b[2], c[2]), std::fma(a[3], b[3], c[3])};
#endif
}

// For a product that is exact, so that it does not matter whether the CPU fuses.
INLINE FourDoubles add_product(FourDoubles sum, double a, FourDoubles b) {
#if HAS_AVX2
    return _mm256_fmadd_pd(_mm256_set1_pd(a), b, sum);
#else
    return {sum.left + a * b.left, sum.right + a * b.right};
#endif
}

INLINE Floats add_product(Floats sum, float a, Floats b) {
#if HAS_AVX2
    return _mm256_fmadd_ps(_mm256_set1_ps(a), b, sum);
#else
    return sum + a * b;
#endif
}

// Or GCC may load it again for each use.
template <class Vector> INLINE Vector held_in_a_register(Vector value) {
#if HAS_AVX2
    asm("" : "+x"(value));
#endif
    return value;
}

INLINE Floats floats_of(const FourDoubles* from) {
#if HAS_AVX2
    return _mm256_set_m128(_mm256_cvtpd_ps(from[1]), _mm256_cvtpd_ps(from[0]));
#else
    return Floats{float(from->left[0]), float(from->left[1]), float(from->right[0]), float(from->right[1])};
#endif
}

INLINE FourDoubles doubles_at(const float* from) {
#if HAS_AVX2
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return FourDoubles{from[0], from[1], from[2], from[3]};
#endif
}

// Word i of the WORDS at `from + offsets[lane]` goes to that lane of `to[i]`.
template <int WORDS> INLINE void gather_words(const u8* from, const Lanes& offsets, Lanes* const* to) {
#if HAS_AVX2
    FOR_PARTS(part) {
        const u32* const at = offsets.words + 8 * part;
        auto row = [&](int lane) {
            if (WORDS == 4) return load_as<__m128>(from + at[lane]);
            if (WORDS == 2) return __m128(_mm_loadl_epi64((const __m128i*)(from + at[lane])));
            return __m128(_mm_cvtsi32_si128(load_as<int>(from + at[lane])));
        };
        __m256 rows[4];
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = _mm256_set_m128(row(i + 4), row(i));
        const __m256 left[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
        const __m256 right[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
        const __m256 columns[] = {_mm256_shuffle_ps(left[0], left[1], 0x44), _mm256_shuffle_ps(left[0], left[1], 0xEE),
                                  _mm256_shuffle_ps(right[0], right[1], 0x44), _mm256_shuffle_ps(right[0], right[1], 0xEE)};
        UNROLLED for (int i = 0; i < WORDS; i++) to[i]->parts[part] = Words(columns[i]);
    }
#else
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < WORDS; i++) to[i]->words[lane] = load_as<u32>(from + offsets[lane] + 4 * i);
#endif
}

// Narrow floats. A float holds each exactly. The bits above a code are arbitrary.
struct Brain {
    static constexpr u32 BELOW_A_TIE = 0x7FFF;  // these bits of a float are zero if it lies between two codes

    INLINE Floats decode(Words codes) const { return Floats(codes << 16); }
    INLINE Words encode_number(Floats values) const { return (Words(values) + 0x7FFF + (Words(values) >> 16 & 1)) >> 16; }
    INLINE Words encode(Floats values) const { return values == values ? encode_number(values) : 0x7FFF; }
};

struct Single {
    u32 kept = ~0u;  // fewer for tf32, which this only decodes

    INLINE Floats decode(Words codes) const { return Floats(codes & kept); }
    INLINE Words encode(Floats values) const { return values == values ? Words(values) : 0x7FFFFFFF; }
};

// Any with a mantissa, and fewer than 8 bits of exponent.
class SmallFloat {
    int padding, mantissa, magnitude_bits, bias, largest, infinity, ceiling;
    u32 sign;

public:
    explicit SmallFloat(Type type, bool stays_finite = false)
        : padding(type.padding), mantissa(type.mantissa), magnitude_bits(type.exponent + type.mantissa), bias(type.bias()),
          largest(type.largest_code()), infinity(largest + (type.specials == IEEE)), ceiling(largest + !stays_finite),
          sign(u32(type.is_signed) << 31) {}

    INLINE Floats decode(Words codes) const {
        const Ints magnitude = Ints(codes >> padding) & ((1 << magnitude_bits) - 1);
        const Floats subnormal = __builtin_convertvector(magnitude, Floats) * bit_cast<float>((128 - bias - mantissa) << 23);
        const Ints number = magnitude >= 1 << mantissa ? (magnitude << (23 - mantissa)) + ((127 - bias) << 23) : Ints(subnormal);
        const Ints bits = magnitude > largest ? ((magnitude > infinity) & 0x400000) | 0x7F800000 : number;
        return Floats(Words(bits) | (codes << (31 - padding - magnitude_bits) & sign));
    }

    // To nearest, as Type::encode_nearest does it.
    INLINE Words encode(Floats values) const {
        const Ints magnitude = Ints(values) & 0x7FFFFFFF, exponent = magnitude >> 23;
        const Ints scale = exponent < 128 - bias ? 128 - bias : exponent > 200 ? 200 : exponent, large = (scale + 23 - mantissa) << 23;
        const Ints code = ((scale - 128 + bias) << mantissa) + (Ints(Floats(magnitude) + Floats(large)) - large);
        const Words number = Words(code > ceiling ? ceiling : code) | (Words(values) & sign) >> (31 - magnitude_bits);
        return (values == values ? number : (1u << magnitude_bits) - 1) << padding;
    }
};

struct Half {
    static constexpr u32 BELOW_A_TIE = 0xFFF;

#if HAS_AVX2
    INLINE Floats decode(Words codes) const {
        const __m256i low = __m256i(codes & 0xFFFF);
        return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
    }
    INLINE Words encode_number(Floats values) const { return Words(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT))); }
#else
    INLINE Floats decode(Words codes) const { return SmallFloat({16, 1, 5, 10, IEEE}).decode(codes); }
    INLINE Words encode_number(Floats values) const { return SmallFloat({16, 1, 5, 10, IEEE}).encode(values); }
#endif
    INLINE Words encode(Floats values) const { return values == values ? encode_number(values) : 0x7FFF; }
};

struct SmallInteger {
    Extension extend;

    INLINE Floats decode(Words codes) const { return __builtin_convertvector(Ints(extend(codes)), Floats); }
};

// `body(format)`. Not for a double or e8m0. An integer of more than 24 bits is rounded, and taken as signed.
template <class F> INLINE void with_decoder(Type type, F body) {
    if (type.exponent == 8 && type.bits == 16) body(Brain());
    else if (type.exponent == 8) body(Single{~0u << type.padding});
    else if (!type.exponent) body(SmallInteger{Extension(type)});
    else if (type.bits == 16) body(Half());
    else body(SmallFloat(type));
}
