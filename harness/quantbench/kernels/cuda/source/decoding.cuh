// From a tile of 4-bit weights, as packing.py lays it out, to the left operand of mma.m16n8k16.
//
// A tile is 16 rows by 128 k. Lane (g, t) = (lane / 4, lane % 4) owns rows g and g + 8 and the 32 k from 32 t on,
// so it needs one scale for each row (two for NVFP4).
// Defined by the build: FORMAT, and GROUP, the number of k that share a scale.
#pragma once
#include "instructions.cuh"

enum { INT4, MXFP4, NVFP4 };

constexpr int CODE_BYTES = 1024;
constexpr int SCALE_BYTES = 16 * (128 / GROUP) * (FORMAT == INT4 ? 4 : 1);
constexpr int TILE_BYTES = CODE_BYTES + SCALE_BYTES;
constexpr u32 ONE = 0x3F803F80, MINUS_ZERO = 0x80008000;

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
