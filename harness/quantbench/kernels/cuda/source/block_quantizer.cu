// Quantizing x to MXFP4 or NVFP4, for sm120's block-scaled product. A thread takes eight channels at a time.
//
// With FINDS_SCALE, NVFP4's global scale comes from the largest value of all x. Each cluster finds that for itself,
// which saves a launch.
// Defined by the build: FORMAT and GROUP, FINDS_SCALE, WARPS, CLUSTER.
#include "largest.cuh"
#include "quantized_x.cuh"

constexpr int THREADS = 32 * WARPS;

__device__ inline float largest_of(uint4 eight) {
    return fmaxf(largest_of(from_bf16({eight.x, eight.y})), largest_of(from_bf16({eight.z, eight.w})));
}

__device__ inline u32 to_e2m1(u32 pair, float scale) {
    u32 codes;
    asm("{ .reg .b8 c; cvt.rn.satfinite.e2m1x2.f32 c, %1, %2; cvt.u32.u8 %0, c; }"
        : "=r"(codes) : "f"(high(pair) / scale), "f"(low(pair) / scale));
    return codes;
}

__device__ inline float largest_of_all(const uint4* x, size_t count) {
    __shared__ float of_blocks[CLUSTER];  // each fills in only its own
    float amax = 0;
#pragma unroll 4
    for (size_t i = blockIdx.x % CLUSTER * THREADS + threadIdx.x; i < count; i += CLUSTER * THREADS)
        amax = fmaxf(amax, largest_of(x[i]));
    amax = largest_of_block(amax);
    if (threadIdx.x == 0) of_blocks[blockIdx.x % CLUSTER] = amax;
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
    const float* in_other_block = of_blocks + threadIdx.x % CLUSTER;
    asm("mapa.u64 %0, %0, %1;" : "+l"(in_other_block) : "r"(threadIdx.x % CLUSTER));
    amax = largest_of_lanes<CLUSTER>(*in_other_block);
    // A block's shared memory must outlast its readers.
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
    return amax;
}

// Grid: [any number of blocks, inputs].
extern "C" __global__ __launch_bounds__(THREADS, 1) void quantize_blocks(
    const uint4* x,             // [M, K]
    const float* input_scales,  // [inputs], NVFP4's global ones, unless FINDS_SCALE
    char* out,                  // as quantized_x.cuh says
    float* token_scales,        // [inputs, M]: for NVFP4, the global scale again and again
    int m, int k_tiles
) {
    const size_t input = blockIdx.y, tiles = (size_t)m * k_tiles;
    float global_scale = 1;
    if constexpr (FINDS_SCALE) {
        const float amax = largest_of_all(x, tiles * 16);
        global_scale = amax > 0 ? amax / (6 * 448) : 1;
    } else if constexpr (FORMAT == NVFP4) {
        global_scale = input_scales[input];
    }

    // Half a warp takes a token's 128 k. After an odd number of them, the other half repeats the last one.
    const int eighth = threadIdx.x % 16;
    for (u32 first = (blockIdx.x * WARPS + threadIdx.x / 32) * 2; first < tiles; first += gridDim.x * WARPS * 2) {
        const u32 own = first + threadIdx.x / 16 % 2, tile = min(own, (u32)tiles - 1);
        const u32 token = tile / k_tiles, k_tile = tile % k_tiles;
        const uint4 values = x[(size_t)tile * 16 + eighth];
        const float amax = largest_of_lanes<GROUP / 8>(largest_of(values));
        unsigned char stored;
        float scale;
        if constexpr (FORMAT == NVFP4) {
            stored = to_e4m3(fmaxf(amax / (6 * global_scale), 0x1p-9f), 0);
            scale = from_fp16(e4m3_to_fp16(stored)) * global_scale;
        } else {
            stored = max((__float_as_int(amax) >> 23) - 2, 0);
            scale = __int_as_float(max(stored << 23, 0x00400000));  // byte 0 is the subnormal 2^-127
        }
        if (own >= tiles) continue;
        char* const pair_of_tokens = out + ((input * k_tiles + k_tile) * m + (token & ~1)) * TOKEN_BYTES;
        *(u32*)(pair_of_tokens + place_of_codes(eighth % 4, token & 1) + eighth / 4 * 4) =
            to_e2m1(values.x, scale) | to_e2m1(values.y, scale) << 8 | to_e2m1(values.z, scale) << 16 |
            to_e2m1(values.w, scale) << 24;
        if (eighth % (GROUP / 8) == 0) pair_of_tokens[place_of_scales(token & 1) + eighth / (GROUP / 8)] = stored;
        if (FORMAT == NVFP4 && k_tile == 0 && eighth == 0) token_scales[input * m + token] = global_scale;
    }
}
