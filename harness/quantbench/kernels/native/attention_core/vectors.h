// Vectors as wide as this CPU has, and the one product that attention needs.
//
// With AVX-512 BF16, a lane holds two bfloat16 terms and one instruction adds both products. Otherwise a lane holds one
// float32 term.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512BF16__) && defined(__AVX512VBMI__) && defined(__AVX512BW__)
#define HAS_PAIRS 1
#define ISA_NAME "avx512-bf16"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAS_AVX2 1
#define ISA_NAME "avx2"
#else
#define ISA_NAME "portable"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if HAS_PAIRS
#include <immintrin.h>
constexpr int LANES = 16, TERMS_A_STEP = 2, MOST_HEADS = 8;  // the sums of so many heads stay in registers
#elif HAS_AVX2
#include <immintrin.h>
constexpr int LANES = 8, TERMS_A_STEP = 1, MOST_HEADS = 6;
#else
constexpr int LANES = 4, TERMS_A_STEP = 1, MOST_HEADS = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

template <class T>
INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    memcpy(to, &value, sizeof value);
}

INLINE float from_bfloat16(uint16_t bits) {
    const uint32_t wide = uint32_t(bits) << 16;
    return load<float>(&wide);
}

INLINE uint16_t to_bfloat16(float value) {
    const uint32_t bits = load<uint32_t>(&value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// For x <= 0, to 4e-6. It gives 0 for what is too small to count, so no product is ever subnormal.
INLINE Floats power_of_two(Floats x) {
    constexpr float LEAST = -60, ROUNDER = 0x1.8p23f;
    const Floats held = larger(x, Floats{} + LEAST), whole = held + ROUNDER, f = held - (whole - ROUNDER);
    const Floats power = 1 + f * (0.693124193f + f * (0.240240986f + f * (0.0559064247f + f * 0.00958285308f)));
    return x <= LEAST ? Floats{} : (Floats)((Words)power + ((Words)whole << 23));
}

// A Factor is what multiplies a whole vector: a term of q, or a token's weight.
#if HAS_PAIRS
using Factor = uint16_t;
using Operand = Words;

INLINE Factor to_factor(uint16_t bfloat16) { return bfloat16; }
INLINE void store_factors(Factor* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }
INLINE Floats multiply_add(Floats sum, Operand terms, const Factor* pair) {
    // Broadcast by the instruction itself. A broadcast of its own takes the units that decoding needs.
    asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(terms), "m"(*reinterpret_cast<const Factor(*)[2]>(pair)));
    return sum;
}
INLINE float largest_lane(Floats values) { return _mm512_reduce_max_ps(values); }
#else
using Factor = float;
using Operand = Floats;

INLINE Factor to_factor(uint16_t bfloat16) { return from_bfloat16(bfloat16); }
INLINE void store_factors(Factor* to, Floats values) { store(to, values); }
INLINE Floats multiply_add(Floats sum, Operand terms, const Factor* factor) { return sum + terms * *factor; }
INLINE float largest_lane(Floats values) {
    float top = values[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) top = values[lane] > top ? values[lane] : top;
    return top;
}
#endif
