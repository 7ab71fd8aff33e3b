// What happens to x before the product: ParoQuant's rotation, quantizing tokens to E4M3, or both in one launch.
//
// A warp takes one group of 128 channels of TOKENS tokens. A token's scale needs its whole row, so when quantizing,
// the blocks along K are one cluster (sm90 or later). Codes are written widened to bfloat16, which holds them exactly.
// Defined by the build: ROTATES, QUANTIZES, TOKENS.
#include "instructions.cuh"

constexpr int ROUNDS = 8, MOST_WARPS = 16;

__device__ inline float from_fp16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
__device__ inline u32 through_e4m3(float first, float second) {
    u32 pair;
    asm("{ .reg .b16 c; cvt.rn.satfinite.e4m3x2.f32 c, %1, %2; cvt.rn.f16x2.e4m3x2 %0, c; }"
        : "=r"(pair) : "f"(second), "f"(first));
    return to_bf16(from_fp16(pair), from_fp16(pair >> 16));
}

// Grid: [blocks along K, ceil(M / TOKENS), parts].
extern "C" __global__ __launch_bounds__(32 * MOST_WARPS) void prologue(
    const uint4* turns,            // [parts, groups, ROUNDS / 2, lanes] of four (byte i, byte j, float16 angle)
    const float4* channel_scales,  // [parts, K]
    const uint2* x,                // [M, K] if ROTATES, else [parts, M, K]
    uint2* out,                    // [parts, M, K]
    float* token_scales,           // [parts, M]
    int m, int groups
) {
    __shared__ __align__(16) float held[ROTATES ? MOST_WARPS : 1][TOKENS][128];
    __shared__ float largest[TOKENS][8 * MOST_WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = blockIdx.z;
    // A warp past the end repeats the last group, and stores nothing.
    const int slot = blockIdx.x * (blockDim.x / 32) + warp, group = min(slot, groups - 1);

    u32 turn[2 * ROUNDS];
    float4 by_channel;
    if (ROTATES) {
#pragma unroll
        for (int i = 0; i < ROUNDS / 2; i++)
            *(uint4*)(turn + 4 * i) = turns[((part * groups + group) * (ROUNDS / 2) + i) * 32 + lane];
        by_channel = channel_scales[(part * groups + group) * 32 + lane];
    }
#if __CUDA_ARCH__ >= 900
    // Every block must have started before it is written to.
    if (QUANTIZES) asm volatile("barrier.cluster.arrive.relaxed;");
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif

    uint2 values[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        const int token = min(blockIdx.y * TOKENS + t, m - 1) + (ROTATES ? 0 : part * m);
        values[t] = x[(token * groups + group) * 32 + lane];
    }
    if (ROTATES) {
#pragma unroll
        for (int t = 0; t < TOKENS; t++)
            *(float4*)(held[warp][t] + 4 * lane) = {low(values[t].x) * by_channel.x, high(values[t].x) * by_channel.y,
                                                    low(values[t].y) * by_channel.z, high(values[t].y) * by_channel.w};
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            __syncwarp();
            float a[2][TOKENS], b[2][TOKENS];
#pragma unroll
            for (int p = 0; p < 2; p++)
#pragma unroll
                for (int t = 0; t < TOKENS; t++) {
                    a[p][t] = held[warp][t][turn[2 * round + p] & 0xFF];
                    b[p][t] = held[warp][t][turn[2 * round + p] >> 8 & 0xFF];
                }
#pragma unroll
            for (int p = 0; p < 2; p++) {
                float sin, cos;
                __sincosf(from_fp16(turn[2 * round + p] >> 16), &sin, &cos);
#pragma unroll
                for (int t = 0; t < TOKENS; t++) {
                    held[warp][t][turn[2 * round + p] & 0xFF] = fmaf(cos, a[p][t], sin * b[p][t]);
                    held[warp][t][turn[2 * round + p] >> 8 & 0xFF] = fmaf(cos, b[p][t], -sin * a[p][t]);
                }
            }
        }
        __syncwarp();
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            const float4 rotated = *(const float4*)(held[warp][t] + 4 * lane);
            values[t] = {to_bf16(rotated.x, rotated.y), to_bf16(rotated.z, rotated.w)};
        }
    }
#if QUANTIZES
    asm volatile("barrier.cluster.wait;");
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        const float own = fmaxf(fmaxf(fabsf(low(values[t].x)), fabsf(high(values[t].x))),
                                fmaxf(fabsf(low(values[t].y)), fabsf(high(values[t].y))));
        const float of_group = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(own)));
        if (lane < gridDim.x) {
            float* in_other_block = &largest[t][slot];
            asm("mapa.u64 %0, %0, %1;" : "+l"(in_other_block) : "r"(lane));
            *in_other_block = of_group;
        }
    }
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float amax = 0;
        for (int i = lane; i < groups; i += 32) amax = fmaxf(amax, largest[t][i]);
        amax = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(amax)));
        const float scale = amax > 0 ? amax / 448 : 1;
        values[t] = {through_e4m3(low(values[t].x) / scale, high(values[t].x) / scale),
                     through_e4m3(low(values[t].y) / scale, high(values[t].y) / scale)};
        if (slot == 0 && lane == 0 && blockIdx.y * TOKENS + t < m)
            token_scales[part * m + blockIdx.y * TOKENS + t] = scale;
    }
#endif
#pragma unroll
    for (int t = 0; t < TOKENS; t++)
        if (slot < groups && blockIdx.y * TOKENS + t < m)
            out[((part * m + blockIdx.y * TOKENS + t) * groups + group) * 32 + lane] = values[t];
}
