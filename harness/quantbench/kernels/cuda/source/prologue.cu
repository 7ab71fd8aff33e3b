// What happens to x before the product: ParoQuant's rotation, quantizing tokens to E4M3, or both in one launch.
//
// A warp takes one group of 128 channels of TOKENS tokens. A token's scale needs its whole row, so when quantizing,
// the blocks along K are one cluster (sm90 or later). Codes are written widened to bfloat16, which holds them exactly.
// Defined by the build: ROTATES, QUANTIZES, TOKENS, and FOR_QUANTIZER, which writes bfloat16 whatever x's type is.
#include "rotation.cuh"

constexpr int MOST_WARPS = 16;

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

    Rotation rotation;
    if (ROTATES) rotation.read(turns, channel_scales, part * groups + group, lane);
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
        rotation.apply(values, held[warp], lane);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            const float4 rotated = *(const float4*)(held[warp][t] + 4 * lane);
            if (FOR_QUANTIZER) values[t] = {to_bf16(rotated.x, rotated.y), to_bf16(rotated.z, rotated.w)};
            else values[t] = {to_pair(rotated.x, rotated.y), to_pair(rotated.z, rotated.w)};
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
