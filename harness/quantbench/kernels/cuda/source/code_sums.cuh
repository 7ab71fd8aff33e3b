// Codes by codes, with nothing to decode: FP8 from sm89 on, INT8 from sm80 on, and FP4 with its scales on sm120.
#pragma once
#include "quantized_x.cuh"

#define A_AND_B "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1)
#define FRAGMENTS " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"

__device__ inline void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" FRAGMENTS ";"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : A_AND_B);
}
__device__ inline void mma(int (&c)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" FRAGMENTS ";"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : A_AND_B);
}

// For the 64 k from 64 HALF on. Of each four lanes, pair HALF has the weights' scales, and lane HALF the token's.
template <int HALF> __device__ inline void scaled_mma(float (&c)[4], uint4 a, u32 b0, u32 b1, u32 of_a, u32 of_b) {
#define SCALED_MMA(BLOCKS, SCALE)                                                                                    \
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::" BLOCKS ".f32.e2m1.e2m1.f32." SCALE \
        FRAGMENTS ", {%10}, {0, %12}, {%11}, {0, %12};"                                                              \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : A_AND_B, "r"(of_a), "r"(of_b), "n"(HALF))
    if constexpr (FORMAT == NVFP4) SCALED_MMA("4X", "ue4m3");
    else SCALED_MMA("2X", "ue8m0");
}

// Those of 64 k, at the `number`-th place.
__device__ inline u32 read_scales(const char* stored, int number) {
    return FORMAT == NVFP4 ? ((const u32*)stored)[number] : ((const unsigned short*)stored)[number];
}

constexpr bool SUMS_ARE_WHOLE = FORMAT == INT8 && !GROUP;

struct Sums {
    float totals[ROW_TILES][TOKEN_TILES][4] = {};
    int whole[ROW_TILES][TOKEN_TILES][4] = {};

    __device__ void add(const char* tiles, const char* x, int lane, int m) {
        uint4 a[ROW_TILES][CODE_BYTES / 512];
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
            for (int j = 0; j < CODE_BYTES / 512; j++)
                a[r][j] = *(const uint4*)(tiles + r * TILE_BYTES + lane * 16 + 512 * j);
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++) {
            const int token = min(8 * t + lane / 4, m - 1);
            if constexpr (IS_FP4) {
                const uint4 b = *(const uint4*)(x + place_of_codes(lane % 4, token));
                const u32 of_b = read_scales(x + place_of_scales(token), lane % 2);
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++) {
                    const u32 of_a = read_scales(tiles + r * TILE_BYTES + CODE_BYTES, lane);
                    scaled_mma<0>(totals[r][t], a[r][0], b.x, b.y, of_a, of_b);
                    scaled_mma<1>(totals[r][t], a[r][1], b.z, b.w, of_a, of_b);
                }
            } else {
                u32 b[8];
#pragma unroll
                for (int i = 0; i < 2; i++)
                    *(uint4*)(b + 4 * i) = *(const uint4*)(x + place_of_codes(lane % 4 * 2 + i, token));
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++) {
                    const float2* const stored = (const float2*)(tiles + r * TILE_BYTES + CODE_BYTES);
                    const float2 scales = GROUP ? stored[lane / 4] : float2{1, 1};
                    if (SUMS_ARE_WHOLE) multiply(whole[r][t], a[r], b);
                    else if (FORMAT == FP8) add_tile<float>(totals[r][t], a[r], b, scales);
                    else add_tile<int>(totals[r][t], a[r], b, scales);
                }
            }
        }
    }

    template <class Sum> __device__ static void multiply(Sum (&sums)[4], const uint4* a, const u32* b) {
#pragma unroll
        for (int j = 0; j < 4; j++) mma(sums, a[j], b[2 * j], b[2 * j + 1]);
    }

    // A tile is summed on its own even if it has no scales, since sm89 keeps only 14 bits of a running FP8 sum.
    template <class Sum> __device__ static void add_tile(float (&to)[4], const uint4* a, const u32* b, float2 scales) {
        Sum sums[4] = {};
        multiply(sums, a, b);
#pragma unroll
        for (int i = 0; i < 4; i++) to[i] += sums[i] * (i < 2 ? scales.x : scales.y);
    }

    __device__ int finish(int lane) {
        if constexpr (SUMS_ARE_WHOLE)
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
                for (int i = 0; i < 4 * TOKEN_TILES; i++) totals[r][i / 4][i % 4] = whole[r][i / 4][i % 4];
        return lane;
    }
};
