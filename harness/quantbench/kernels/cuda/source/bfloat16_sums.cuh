// 4-bit weights, decoded to bfloat16 for mma.m16n8k16. sm80 and later.
//
// A lane's 32 k need one scale for each of its rows, or two for NVFP4.
#pragma once
#include "tile.cuh"

constexpr int TOKEN_BYTES = 256;
constexpr u32 ONE = 0x3F803F80, MINUS_ZERO = 0x80008000;

// Where the 16-byte piece of a token's 128 k lies, so that neither copying nor reading it meets a bank conflict.
__device__ inline int place_of(int piece, int token) {
    return token * 256 + (piece ^ piece >> 3 ^ (token & 1) << 1) * 16;
}

// On two bfloat16 at once.
__device__ inline u32 fma2(u32 a, u32 b, u32 c) {
    u32 d;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}
__device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// One lane's factors for a tile, as bfloat16 pairs.
struct Scales {
    u32 scale[2][2];  // [which 16 of the lane's 32 k][row g, row g + 8]
    u32 offset[2];    // int4: -(128 + zero)

    __device__ void read(const char* stored, int lane) {
        if constexpr (FORMAT == INT4) {
            const uint2 both = *(const uint2*)(stored + lane / (GROUP / 32) * 8);
            scale[0][0] = scale[1][0] = __byte_perm(both.x, 0, 0x1010), offset[0] = __byte_perm(both.x, 0, 0x3232);
            scale[0][1] = scale[1][1] = __byte_perm(both.y, 0, 0x1010), offset[1] = __byte_perm(both.y, 0, 0x3232);
        } else if constexpr (FORMAT == MXFP4) {
            const u32 both = *(const unsigned short*)(stored + lane * 2);
            scale[0][0] = scale[1][0] = (both & 0xFF) * 0x00800080;
            scale[0][1] = scale[1][1] = (both >> 8) * 0x00800080;
        } else {
            const u32 all = *(const u32*)(stored + lane * 4);
#pragma unroll
            for (int i = 0; i < 4; i++) scale[i / 2][i % 2] = __byte_perm(all, 0, 0x4440 + i) * 0x00100010 + 0x70007000;
        }
    }

    // Eight codes -> the left operand of one mma.
    __device__ void decode(u32 word, int block, u32 (&a)[4]) const {
        if constexpr (FORMAT == INT4) {
            // Under the bits of 128, a code is 128 + code.
#pragma unroll
            for (int q = 0; q < 4; q++) a[q] = fma2(and_or(word >> 4 * q, 0x000F000F, 0x43004300), ONE, offset[q % 2]);
        } else {
            // In bits 15 and 8..6 of a bfloat16, a code is its value times 2^-126. The scales make up for that.
            a[0] = word & 0x81C081C0;
            a[1] = word << 3 & 0x81C081C0;
            a[2] = word << 6 & 0x81C081C0;
            a[3] = and_or(word << 1, 0x80008000, and_or(word >> 3, 0x01800180, word >> 7 & 0x00400040));
        }
#pragma unroll
        for (int q = 0; q < 4; q++) a[q] = fma2(a[q], scale[block][q % 2], MINUS_ZERO);
    }
};

struct Sums {  // product.cu adds to them
    float totals[ROW_TILES][TOKEN_TILES][4] = {};

    __device__ int finish(int lane) { return lane; }
};
