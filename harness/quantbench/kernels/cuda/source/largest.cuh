// Finding the magnitude that sets a scale. A NaN is passed over, so one in a padding row spoils no other.
// Defined by the build: WARPS, of a block.
#pragma once
#include "instructions.cuh"

__device__ inline float largest_of(float4 four) {
    return fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
}

// Of each LANES lanes.
template <int LANES> __device__ inline float largest_of_lanes(float own) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) own = fmaxf(own, __shfl_xor_sync(~0u, own, distance));
    return own;
}

// Once in a kernel, by all of its threads.
__device__ inline float largest_of_block(float own) {
    __shared__ float of_warps[WARPS];
    own = largest_of_lanes<32>(own);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return largest_of_lanes<WARPS>(of_warps[threadIdx.x % WARPS]);
}
