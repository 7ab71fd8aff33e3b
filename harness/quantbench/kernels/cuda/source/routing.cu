// Before and after the grouped products: sorting the pairs by expert, and adding up each token's experts.
//
// A pair is a token with one of its experts, and is numbered token * top_k + slot. An id of -1 is another rank's.
#include "instructions.cuh"

// One block. Atomics decide the order of the pairs, which changes no result.
extern "C" __global__ __launch_bounds__(1024) void route(
    const int* ids,  // [pair_count]
    int* pairs,      // [pair_count], each expert's together
    int4* blocks,    // [block_count] of (expert, its first place in `pairs`, tokens). The spare ones have no token
    int pair_count, int experts, int block_count, int block_tokens
) {
    extern __shared__ int next[];  // [experts]: first each one's count, and then its next place in `pairs`
    __shared__ int places_taken, blocks_taken;
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) next[expert] = 0;
    if (threadIdx.x == 0) places_taken = blocks_taken = 0;
    __syncthreads();

    for (int pair = threadIdx.x; pair < pair_count; pair += blockDim.x)
        if (ids[pair] >= 0) atomicAdd(next + ids[pair], 1);
    __syncthreads();

    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        const int count = next[expert];
        if (count == 0) continue;
        const int first = next[expert] = atomicAdd(&places_taken, count);
        int block = atomicAdd(&blocks_taken, (count + block_tokens - 1) / block_tokens);
        for (int done = 0; done < count; done += block_tokens)
            blocks[block++] = {expert, first + done, min(count - done, block_tokens), 0};
    }
    __syncthreads();

    for (int pair = threadIdx.x; pair < pair_count; pair += blockDim.x)
        if (ids[pair] >= 0) pairs[atomicAdd(next + ids[pair], 1)] = pair;
    for (int block = blocks_taken + threadIdx.x; block < block_count; block += blockDim.x) blocks[block] = {};
}

// Grid: [M, blocks along H]. A thread takes four channels of a token.
extern "C" __global__ void combine(
    const uint2* outputs,  // bfloat16 [M, top_k, H]
    const int* ids,        // [M, top_k]
    const float* weights,  // [M, top_k]
    uint2* out,            // bfloat16 [M, H]
    int top_k, int quadruples
) {
    const int place = blockIdx.y * blockDim.x + threadIdx.x;
    if (place >= quadruples) return;
    float4 sum = {};
#pragma unroll 4
    for (int slot = 0; slot < top_k; slot++) {
        const size_t pair = (size_t)blockIdx.x * top_k + slot;
        const bool is_here = ids[pair] >= 0;  // or its output was never written
        const uint2 values = is_here ? outputs[pair * quadruples + place] : uint2{};
        const float weight = is_here ? weights[pair] : 0;
        sum.x += weight * low(values.x), sum.y += weight * high(values.x);
        sum.z += weight * low(values.y), sum.w += weight * high(values.y);
    }
    out[(size_t)blockIdx.x * quadruples + place] = {to_bf16(sum.x, sum.y), to_bf16(sum.z, sum.w)};
}
