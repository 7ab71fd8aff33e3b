// ParoQuant's rotation of one group of 128 channels, by one warp. turns.py lays its tables out.
#pragma once
#include "instructions.cuh"

constexpr int ROUNDS = 8;

struct Rotation {
    u32 turn[2 * ROUNDS];  // a lane's two pairs in each round: byte i, byte j, float16 angle
    float4 by_channel;

    __device__ void read(const uint4* turns, const float4* channel_scales, int group, int lane) {
#pragma unroll
        for (int i = 0; i < ROUNDS / 2; i++) *(uint4*)(turn + 4 * i) = turns[(group * (ROUNDS / 2) + i) * 32 + lane];
        by_channel = channel_scales[group * 32 + lane];
    }

    // Each lane brings four channels of each token. The results are left in `held`, the warp's own shared memory.
    template <int COUNT> __device__ void apply(const uint2 (&values)[COUNT], float (*held)[128], int lane) const {
#pragma unroll
        for (int t = 0; t < COUNT; t++) {
            const float4 four = from_pairs(values[t]);
            *(float4*)(held[t] + 4 * lane) = {four.x * by_channel.x, four.y * by_channel.y, four.z * by_channel.z,
                                              four.w * by_channel.w};
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            __syncwarp();
            float a[2][COUNT], b[2][COUNT];
#pragma unroll
            for (int p = 0; p < 2; p++)
#pragma unroll
                for (int t = 0; t < COUNT; t++) {
                    a[p][t] = held[t][turn[2 * round + p] & 0xFF];
                    b[p][t] = held[t][turn[2 * round + p] >> 8 & 0xFF];
                }
#pragma unroll
            for (int p = 0; p < 2; p++) {
                float sin, cos;
                __sincosf(from_fp16(turn[2 * round + p] >> 16), &sin, &cos);
#pragma unroll
                for (int t = 0; t < COUNT; t++) {
                    held[t][turn[2 * round + p] & 0xFF] = fmaf(cos, a[p][t], sin * b[p][t]);
                    held[t][turn[2 * round + p] >> 8 & 0xFF] = fmaf(cos, b[p][t], -sin * a[p][t]);
                }
            }
        }
        __syncwarp();
    }
};
