// Eight-lane vectors, and the few operations on them that differ between CPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

constexpr int LANES = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using WideHalves = uint16_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(32)));

template <class T>
INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// The address may lie past the end of the data, so it is never formed as a pointer into it.
INLINE void prefetch(const void* base, size_t ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead));
}

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats from_fp16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Words widen_bytes(const void* from) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
INLINE Halves widen_signed_bytes(const void* from) {
    return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
}
INLINE WideHalves widen_16_signed_bytes(const void* from) {
    return (WideHalves)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
INLINE Words widen_halves(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}

INLINE Ints splat_word(const void* from) {
    Floats word = splat(load<float>(from));
    asm("" : "+x"(word));  // keeps it a float broadcast, which AMD cores do without an arithmetic unit
    return (Ints)word;
}

// Dot::add gives each lane the sum of its four unsigned bytes times its four signed bytes.
#if defined(__AVXVNNI__) || (defined(__AVX512VNNI__) && defined(__AVX512VL__)) || defined(DPBUSD)
#if !defined(DPBUSD) && defined(__AVXVNNI__)
#define DPBUSD _mm256_dpbusd_avx_epi32
#elif !defined(DPBUSD)
#define DPBUSD _mm256_dpbusd_epi32
#endif
#define ISA_NAME "vnni"
struct Dot {
    static constexpr int CHAINS = 4;  // for one token, to cover the instruction's latency
    static INLINE Ints start(Ints first_pair, Ints second_pair) { return first_pair + second_pair; }
    static INLINE Ints add(Ints sum, Bytes u, Ints s) { return (Ints)DPBUSD((__m256i)sum, (__m256i)u, (__m256i)s); }
    static INLINE Ints finish(Ints sum) { return sum; }
};
#else
#define ISA_NAME "avx2"
// Each lane is two 16-bit sums. They may wrap on the way, as long as what they end at fits.
struct Dot {
    static constexpr int CHAINS = 1;
    static INLINE Ints start(Ints first_pair, Ints second_pair) {
        return (Ints)(((Words)first_pair & 0xFFFF) | (Words)second_pair << 16);
    }
    static INLINE Ints add(Ints sum, Bytes u, Ints s) {
        __m256i next = _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)u, (__m256i)s));
        asm("" : "+x"(next));  // or the compiler regroups the additions into a tree, which spills
        return (Ints)next;
    }
    static INLINE Ints finish(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
};
#endif

#else
#define ISA_NAME "portable"

INLINE Floats splat(float value) { return Floats{} + value; }
INLINE Ints splat_word(const void* from) { return Ints{} + load<int32_t>(from); }
INLINE Words widen_halves(Halves halves) { return __builtin_convertvector(halves, Words); }

INLINE Words widen_bytes(const void* from) {
    using Eight = uint8_t __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Eight>(from), Words);
}

INLINE Halves widen_signed_bytes(const void* from) {
    using Eight = int8_t __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Eight>(from), Halves);
}

INLINE WideHalves widen_16_signed_bytes(const void* from) {
    using Sixteen = int8_t __attribute__((vector_size(16)));
    return __builtin_convertvector(load<Sixteen>(from), WideHalves);
}

// Finite values only. Subnormals come out right because the exponent is rebased by multiplying.
INLINE Floats from_fp16(Halves bits) {
    const Words wide = widen_halves(bits);
    return (Floats)((wide & 0x8000) << 16 | (wide & 0x7FFF) << 13) * 0x1p112f;
}

INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    Bytes found;
    for (int i = 0; i < 32; i++) found[i] = table[nibbles[i]];
    return found;
}

struct Dot {
    static constexpr int CHAINS = 1;
    static INLINE Ints start(Ints first_pair, Ints second_pair) { return first_pair + second_pair; }
    static INLINE Ints add(Ints sum, Bytes u, Ints s) {
        for (int shift = 0; shift < 32; shift += 8)
            sum += ((Ints)u >> shift & 0xFF) * ((Ints)((Words)s << (24 - shift)) >> 24);
        return sum;
    }
    static INLINE Ints finish(Ints sum) { return sum; }
};
#endif
