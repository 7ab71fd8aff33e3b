// Vectors of 8 or 16 lanes, and the few operations on them that differ between CPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#ifndef UNROLL  // tests build faster without
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#ifdef __AVX2__
#define UNROLL_DOTS UNROLL
#else
#define UNROLL_DOTS ROLLED  // portable ones are long: unrolled, they only take longer to compile
#endif
#define FOR_SUMS(t, p) UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int p = 0; p < PANELS; p++)

#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define HAS_512_BIT_VNNI
constexpr int LANES = 16;
#elif defined(PORTABLE_LANES)  // so that any CPU can test the wide layout
constexpr int LANES = PORTABLE_LANES;
#else
constexpr int LANES = 8;
#endif

// AMD's cores multiply subnormal floats at full speed. Intel's call on microcode.
#if defined(__znver3__) || defined(__znver4__) || defined(__znver5__) || defined(FAST_SUBNORMALS)
constexpr bool HAS_FAST_SUBNORMALS = true;
#else
constexpr bool HAS_FAST_SUBNORMALS = false;
#endif

// The product has one output row in each lane.
constexpr int VECTOR_BYTES = 4 * LANES;
using Floats = float __attribute__((vector_size(VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(VECTOR_BYTES)));
using Shorts = int16_t __attribute__((vector_size(VECTOR_BYTES)));
using WideHalves = uint16_t __attribute__((vector_size(VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(VECTOR_BYTES / 2)));
using Bytes = uint8_t __attribute__((vector_size(VECTOR_BYTES)));

// The prologue has one token of a tile in each lane.
constexpr int TILE_TOKENS = 8;
using TileFloats = float __attribute__((vector_size(4 * TILE_TOKENS)));
using TileInts = int32_t __attribute__((vector_size(4 * TILE_TOKENS)));
using TileWords = uint32_t __attribute__((vector_size(4 * TILE_TOKENS)));

template <class T>
INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

// Has a value ready in a register, here. Or compilers regroup sums until they spill, and load a weight for each use.
template <class Vector>
INLINE Vector pinned(Vector value) {
#if defined(HAS_512_BIT_VNNI) || (defined(__AVX2__) && !defined(PORTABLE_LANES))
    asm volatile("" : "+v"(value));
#endif
    return value;
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// The address may lie past the end of the data, so it is never formed as a pointer into it.
enum Cache { L2 = 2, L1 = 3 };  // as __builtin_prefetch numbers them
template <Cache INTO = L1>
INLINE void prefetch(const void* base, size_t ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead), 0, INTO);
}

// Dot::add gives each lane the sum of its four unsigned bytes times its four signed bytes.
// add_product rounds alike wherever it stands. A compiler would fuse only some.
// look_up takes a table of 16 bytes, repeated to fill the vector.
#if defined(HAS_512_BIT_VNNI)
#include <immintrin.h>
#define ISA_NAME "vnni512"

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Ints splat_word(const void* from) { return (Ints)_mm512_set1_epi32(load<int32_t>(from)); }
INLINE Floats from_fp16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE Words widen_bytes(const void* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE Halves widen_signed_bytes(const void* from) { return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
INLINE WideHalves widen_signed_byte_pairs(const void* from) {
    return (WideHalves)_mm512_cvtepi8_epi16(load<__m256i>(from));
}
INLINE Words widen_halves(Halves halves) { return (Words)_mm512_cvtepu16_epi32((__m256i)halves); }
INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

struct Dot {
    static constexpr bool IS_ONE_INSTRUCTION = true;
    static constexpr int CHAINS = 4;  // for one token, to cover the instruction's latency
    static INLINE TileInts start(TileInts first_pair, TileInts second_pair) { return first_pair + second_pair; }
    static INLINE Ints add(Ints sum, Bytes u, const int32_t* s) {
        // Compilers broadcast in an instruction of its own, which doubles the loop.
        asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(u), "m"(*s));
        return sum;
    }
    static INLINE Ints finish(Ints sum) { return sum; }
};

#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats from_fp16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Words widen_bytes(const void* from) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
INLINE Halves widen_signed_bytes(const void* from) {
    return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
}
INLINE WideHalves widen_signed_byte_pairs(const void* from) {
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

#if defined(__AVXVNNI__) || defined(DPBUSD)
#ifndef DPBUSD
#define DPBUSD _mm256_dpbusd_avx_epi32
#endif
#define ISA_NAME "vnni"
struct Dot {
    static constexpr bool IS_ONE_INSTRUCTION = true;
    static constexpr int CHAINS = 4;  // for one token, to cover the instruction's latency
    static INLINE TileInts start(TileInts first_pair, TileInts second_pair) { return first_pair + second_pair; }
    static INLINE Ints add(Ints sum, Bytes u, const int32_t* s) {
        return (Ints)DPBUSD((__m256i)sum, (__m256i)u, (__m256i)splat_word(s));
    }
    static INLINE Ints finish(Ints sum) { return sum; }
};
#else
#define ISA_NAME "avx2"
#define HAS_ONLY_AVX2
// Each lane is two 16-bit sums. They may wrap on the way, as long as what they end at fits.
struct Dot {
    using Sums = WideHalves;
    static constexpr bool IS_ONE_INSTRUCTION = false;
    static constexpr int CHAINS = 1;
    static INLINE TileInts start(TileInts first_pair, TileInts second_pair) {
        return (TileInts)(((TileWords)first_pair & 0xFFFF) | (TileWords)second_pair << 16);
    }
    static INLINE Ints add(Ints sum, Bytes u, const int32_t* s) {
        return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)u, (__m256i)splat_word(s)));
    }
    // The factor stands in both halves of each lane.
    static INLINE Ints finish(Ints sum, Ints factor = Ints{} + 0x00010001) {
        return (Ints)_mm256_madd_epi16((__m256i)sum, (__m256i)factor);
    }
};
#endif

#else
#define ISA_NAME "portable"

INLINE Floats splat(float value) { return Floats{} + value; }
INLINE Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }
INLINE Ints splat_word(const void* from) { return Ints{} + load<int32_t>(from); }
INLINE Words widen_halves(Halves halves) { return __builtin_convertvector(halves, Words); }

INLINE Words widen_bytes(const void* from) {
    using Narrow = uint8_t __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Narrow>(from), Words);
}

INLINE Halves widen_signed_bytes(const void* from) {
    using Narrow = int8_t __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Narrow>(from), Halves);
}

INLINE WideHalves widen_signed_byte_pairs(const void* from) {
    using Narrow = int8_t __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector(load<Narrow>(from), WideHalves);
}

// Finite values only. Subnormals come out right because the exponent is rebased by multiplying.
INLINE Floats from_fp16(Halves bits) {
    const Words wide = widen_halves(bits);
    return (Floats)((wide & 0x8000) << 16 | (wide & 0x7FFF) << 13) * 0x1p112f;
}

INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    Bytes found;
    for (int i = 0; i < VECTOR_BYTES; i++) found[i] = table[nibbles[i]];
    return found;
}

struct Dot {
    static constexpr bool IS_ONE_INSTRUCTION = false;
    static constexpr int CHAINS = 1;
    static INLINE TileInts start(TileInts first_pair, TileInts second_pair) { return first_pair + second_pair; }
    static INLINE Ints add(Ints sum, Bytes u, const int32_t* s) {
        for (int shift = 0; shift < 32; shift += 8)
            sum += ((Ints)u >> shift & 0xFF) * ((Ints)((Words)splat_word(s) << (24 - shift)) >> 24);
        return sum;
    }
    static INLINE Ints finish(Ints sum) { return sum; }
};
#endif

// PairDot::add gives each lane the sum of its two 16-bit products. low_bytes_times takes its bytes as signed.
#ifdef HAS_ONLY_AVX2
constexpr bool IS_PLAIN_AVX2 = true;

struct PairDot {
    using Sums = Ints;
    static INLINE Ints add(Ints sum, Bytes pairs, const int32_t* s) {
        return sum + (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)splat_word(s));
    }
};

template <int FACTOR>
INLINE Shorts low_bytes_times(WideHalves pairs) {
    return (Shorts)_mm256_maddubs_epi16(_mm256_set1_epi16(FACTOR), (__m256i)pairs);
}
#else
constexpr bool IS_PLAIN_AVX2 = false;

struct PairDot {
    static INLINE Ints add(Ints sum, Bytes pairs, const int32_t* s) {
        return sum + ((Ints)pairs >> 16) * (*s >> 16) + ((Ints)((Words)pairs << 16) >> 16) * (int16_t)*s;
    }
};

template <int FACTOR>
INLINE Shorts low_bytes_times(WideHalves pairs) {
    return (Shorts)(pairs << 8) >> (8 - __builtin_ctz(FACTOR));
}
#endif

// While one lives, this thread keeps subnormal floats, even if some library has told it to take them as zero.
struct KeepSubnormals {
#ifdef __SSE__
    static constexpr unsigned FLUSHING = 0x8040;
    const unsigned before = __builtin_ia32_stmxcsr();
    KeepSubnormals() {
        if (before & FLUSHING) __builtin_ia32_ldmxcsr(before & ~FLUSHING);
    }
    ~KeepSubnormals() {
        if (before & FLUSHING) __builtin_ia32_ldmxcsr(before);
    }
#endif
};
