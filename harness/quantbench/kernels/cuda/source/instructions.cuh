// The PTX instructions that CUDA C++ has no word for, and what stands in for them on older cards.
#pragma once

typedef unsigned u32;

__device__ inline u32 and_or(u32 a, u32 mask, u32 c) {
    u32 d;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(c));
    return d;
}
__device__ inline float from_fp16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// A pair of bfloat16 in one register, the first in its low half.
__device__ inline float low(u32 pair) { return __uint_as_float(pair << 16); }
__device__ inline float high(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }
__device__ inline u32 to_bf16(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    auto rounded = [](float value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
    };
    return __byte_perm(rounded(first), rounded(second), 0x7632);
#endif
}
__device__ inline float4 from_bf16(uint2 four) { return {low(four.x), high(four.x), low(four.y), high(four.y)}; }

// The same in the type of x and of the output, which is float16 on sm70.
#if __CUDA_ARCH__ >= 800
__device__ inline u32 to_pair(float first, float second) { return to_bf16(first, second); }
__device__ inline float4 from_pairs(uint2 four) { return from_bf16(four); }
#else
__device__ inline u32 to_pair(float first, float second) {
    u32 pair;
    asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}
__device__ inline float4 from_pairs(uint2 four) {
    return {from_fp16(four.x), from_fp16(four.x >> 16), from_fp16(four.y), from_fp16(four.y >> 16)};
}
#endif

// The nearest E4M3 numbers: as two bytes, and as a pair in x's type.
#if __CUDA_ARCH__ >= 890
__device__ inline unsigned short to_e4m3(float first, float second) {
    unsigned short codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
    return codes;
}
__device__ inline u32 e4m3_to_fp16(unsigned short codes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}
__device__ inline u32 through_e4m3(float first, float second) {
    const u32 pair = e4m3_to_fp16(to_e4m3(first, second));
    return to_pair(from_fp16(pair), from_fp16(pair >> 16));
}
#else
__device__ inline u32 through_e4m3(float first, float second) {
    // Added to a number whose last place is E4M3's step there, a value is rounded to that step. None is past 448.
    auto rounded = [](float value) {
        const float large = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7F800000), 0x1p-6f) * 0x1.8p20f;
        return __fsub_rn(__fadd_rn(value, large), large);
    };
    return to_pair(rounded(first), rounded(second));
}
#endif
