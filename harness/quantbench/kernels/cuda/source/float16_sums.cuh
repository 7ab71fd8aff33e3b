// Weights decoded to float16, for sm70's mma.m8n8k4.
//
// That instruction is four products of 8 rows, 8 tokens and 4 k. Product t takes the 32 k of a tile's places (g, t):
//
//   lane   0..3   4..7   8..11  12..15  16..19  20..23  24..27  28..31
//   g      0..3   0..3   0..3   0..3    4..7    4..7    4..7    4..7
//   t      0      1      2      3       0       1       2       3
//
// float16 has too little range for scales, so the weights stay exact and their sums are scaled, in float32.
// Only NVFP4's go into the weights, since float16 holds each of its codes times each of its scales.
#pragma once
#include "tile.cuh"

constexpr int TOKEN_BYTES = 256 + 16;
constexpr bool SCALES_SUMS = GROUP && FORMAT != NVFP4;

// Where the 16-byte piece of a token's 128 k lies. The gap in its middle keeps reads off each other's banks.
__device__ inline int place_of(int piece, int token) { return token * TOKEN_BYTES + (piece + (piece >> 3)) * 16; }

// On two float16 at once.
__device__ inline u32 add2(u32 a, u32 b) {
    u32 d;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    return d;
}
__device__ inline u32 multiply2(u32 a, u32 b) {
    u32 d;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    return d;
}
// As __byte_perm, but a selector with 8 added gives that byte's sign.
__device__ inline u32 permute(u32 word, u32 selectors) {
    u32 d;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(d) : "r"(word), "r"(selectors));
    return d;
}
// Sum i is of row (g & 5) + (i & 2), and of token (i & 5) + (g & 2).
__device__ inline void mma(float (&c)[8], u32 a0, u32 a1, const u32* b) {
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
        "{%0,%1,%2,%3,%4,%5,%6,%7};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
        : "r"(a0), "r"(a1), "r"(b[0]), "r"(b[1]));
}

// One lane's share of a tile. `half` is 0 for row g, and 1 for row g + 8.
struct Share {
    u32 words[CODE_BYTES / 128];
    float of_sums[2][2];   // [half][(i & 2) / 2]
    u32 of_weights[2][2];  // [half][which 16 of the 32 k]: NVFP4's scales, or int4's offsets, as pairs

    __device__ void read(const char* tile, int lane, int g, int t) {
#pragma unroll
        for (int i = 0; i < CODE_BYTES / 512; i++)
            *(uint4*)(words + 4 * i) = *(const uint4*)(tile + lane * 16 + 512 * i);
        const char* const stored = tile + CODE_BYTES;
        if constexpr (FORMAT == NVFP4) {
            const u32 all = *(const u32*)(stored + (4 * g + t) * 4);
#pragma unroll
            for (int i = 0; i < 4; i++) of_weights[i % 2][i / 2] = __byte_perm(all, 0, 0x4440 + i) * 0x00800080;
        } else if constexpr (SCALES_SUMS) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int place = 4 * ((g & 5) + 2 * i) + t;
                if constexpr (FORMAT == MXFP4) {  // byte 0 gives zero. 2^-127 would leave no trace in a float16 either
                    const u32 both = *(const unsigned short*)(stored + place * 2);
                    of_sums[0][i] = __uint_as_float((both & 0xFF) << 23);
                    of_sums[1][i] = __uint_as_float(both >> 8 << 23);
                } else {
                    const float2 both = *(const float2*)(stored + place * SCALE_BYTES / 256 * 8);
                    of_sums[0][i] = both.x, of_sums[1][i] = both.y;
                }
            }
        }
        if constexpr (FORMAT == INT4) {  // a zero point is in its scale's last four bits
            auto zero = [&](int half) { return __float_as_uint(g & 2 ? of_sums[half][1] : of_sums[half][0]) & 15; };
            of_weights[0][0] = zero(0) * 0x00010001 + 0xE400E400;  // -(1024 + zero)
            of_weights[1][0] = zero(1) * 0x00100010 + 0xD400D400;  // -(64 + zero)
        }
    }

    // The four k from 4 w on, as [pair of k][half].
    __device__ void decode(int w, u32 (&a)[4]) const {
        if constexpr (FORMAT == INT4) {
            // Under the bits of 1024, a code is 1024 + code. Four bits higher, under those of 64, it is 64 + code.
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const u32 word = words[w] >> q / 2 * 8;
                const u32 lifted = q % 2 ? and_or(word, 0x00F000F0, 0x54005400) : and_or(word, 0x000F000F, 0x64006400);
                a[q] = add2(lifted, of_weights[q % 2][0]);
            }
        } else if constexpr (IS_FP4) {
            // In bits 15 and 11..9 of a float16, a code is its value times 2^-14.
            const u32 word = words[w];
            a[0] = word & 0x8E008E00;
            a[1] = word << 3 & 0x8E008E00;
            a[2] = and_or(word << 1, 0x80008000, word << 6 & 0x0E000E00);
            a[3] = and_or(word << 2, 0x80008000, word << 9 & 0x0E000E00);
            if constexpr (FORMAT == NVFP4)
#pragma unroll
                for (int q = 0; q < 4; q++) a[q] = multiply2(a[q], of_weights[q % 2][w / 4]);
        } else {
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const u32 word = words[2 * w + q % 2];
                // In bits 15 and 13..7, an E4M3 code is its value times 2^-8.
                if (FORMAT == FP8) a[q] = permute(word, q / 2 ? 0xB3A2 : 0x9180) << 7 & 0xBF80BF80;
                // (1024 + 128 + code) - 1152
                else a[q] = add2(__byte_perm(word ^ 0x80808080, 0x64, q / 2 ? 0x4342 : 0x4140), 0xE480E480);
            }
        }
    }
};

struct Sums {
    float of_product[ROW_TILES][TOKEN_TILES][2][8] = {};  // [row tile, token tile, half, i]
    float totals[ROW_TILES][TOKEN_TILES][4];

    __device__ void add(const char* tiles, const char* x, int lane, int m) {
        const int g = lane / 16 * 4 + lane % 4, t = lane / 4 % 4;
        auto read_x = [&](int token_tile, u32 (&b)[16]) {
            const uint4* const pieces = (const uint4*)(x + place_of(4 * t, min(8 * token_tile + g, m - 1)));
#pragma unroll
            for (int j = 0; j < 4; j++) *(uint4*)(b + 4 * j) = pieces[j];
        };
        u32 b[TOKEN_TILES][16];
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
            Share share;
            share.read(tiles + r * TILE_BYTES, lane, g, t);
            u32 a[8][4];
#pragma unroll
            for (int w = 0; w < 8; w++) share.decode(w, a[w]);
#pragma unroll
            for (int token_tile = 0; token_tile < TOKEN_TILES; token_tile++) {
                if (r == 0) read_x(token_tile, b[token_tile]);
                float unscaled[2][8] = {};
                auto& own = of_product[r][token_tile];
#pragma unroll
                for (int w = 0; w < 8; w++)
#pragma unroll
                    for (int half = 0; half < 2; half++)
                        mma((SCALES_SUMS ? unscaled : own)[half], a[w][half], a[w][2 + half], b[token_tile] + 2 * w);
                if constexpr (SCALES_SUMS)
#pragma unroll
                    for (int i = 0; i < 16; i++)
                        own[i / 8][i % 8] += unscaled[i / 8][i % 8] * share.of_sums[i / 8][i / 2 % 2];
            }
        }
    }

    // Adds the four products. Each keeps a quarter of the sums: those whose i & 4 and i & 2 are the two bits of its t.
    __device__ int finish(int lane) {
        auto kept = [&](int bit, float if_clear, float if_set) {
            return (lane & bit ? if_set : if_clear) + __shfl_xor_sync(~0u, lane & bit ? if_clear : if_set, bit);
        };
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
            for (int token_tile = 0; token_tile < TOKEN_TILES; token_tile++)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float* const own = of_product[r][token_tile][i / 2] + i % 2;
                    const float upper = kept(4, own[0], own[4]), lower = kept(4, own[2], own[6]);
                    totals[r][token_tile][i] = kept(8, upper, lower);
                }
        const int row = lane / 16 * 4 + lane / 8 % 2 * 2 + lane % 2;
        return 4 * row + lane / 2 % 4;
    }
};
