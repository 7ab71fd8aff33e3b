// Quantizing x with one scale for each token. A block takes one token, and goes over it twice. It needs no cluster.
//
// For a W8A8 product it writes FORMAT's codes. For ParoQuant it does the quantizing of prologue.cu, on cards that
// have no clusters: x is rotated first if ROTATES, is held as bfloat16, and ends as E4M3 numbers in x's type.
// Defined by the build: FORMAT and GROUP, FOR_PAROQUANT, ROTATES, WARPS.
#include "largest.cuh"
#include "quantized_x.cuh"
#include "rotation.cuh"

__device__ inline u32 to_codes(float4 four) {
    if constexpr (FORMAT == INT8) {
        // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
        auto code = [](float value) { return __float_as_uint(__fadd_rn(value, 0x1.8p23f)); };
        auto two_codes = [&](float first, float second) { return __byte_perm(code(first), code(second), 0x40); };
        return __byte_perm(two_codes(four.x, four.y), two_codes(four.z, four.w), 0x5410);
    }
#if __CUDA_ARCH__ >= 890
    return to_e4m3(four.x, four.y) | (u32)to_e4m3(four.z, four.w) << 16;
#endif
    __builtin_unreachable();
}

// Grid: [M, parts].
extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void quantize_tokens(
    const uint4* turns, const float4* channel_scales,  // as in prologue.cu, if ROTATES
    const uint2* x,       // [M, K] if ROTATES, else [parts, M, K]
    char* out,            // [parts, M, K] if FOR_PAROQUANT, else as quantized_x.cuh says
    float* token_scales,  // [parts, M]
    int groups            // of 128 channels
) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, token = blockIdx.x, part = blockIdx.y;
    const size_t m = gridDim.x, row = part * m + token;
    x += (ROTATES ? token : row) * groups * 32 + lane;
    uint2* const widened = (uint2*)out + row * groups * 32 + lane;  // rotated values wait here for their scale
    auto read = [&](int group) {
        const uint2 four = ROTATES ? widened[group * 32] : x[group * 32];
        return FOR_PAROQUANT ? from_bf16(four) : from_pairs(four);
    };

    float amax = 0;
#pragma unroll(ROTATES ? 1 : 4)
    for (int group = warp; group < groups; group += WARPS) {
        if constexpr (ROTATES) {
            __shared__ __align__(16) float held[WARPS][1][128];
            Rotation rotation;
            rotation.read(turns, channel_scales, part * groups + group, lane);
            rotation.apply<1>({x[group * 32]}, held[warp], lane);
            const float4 rotated = *(const float4*)(held[warp][0] + 4 * lane);
            widened[group * 32] = {to_bf16(rotated.x, rotated.y), to_bf16(rotated.z, rotated.w)};
        }
        amax = fmaxf(amax, largest_of(read(group)));
    }
    amax = largest_of_block(amax);
    const float scale = amax > 0 ? amax / (FORMAT == INT8 ? 127 : 448) : 1;
    if (threadIdx.x == 0) token_scales[row] = scale;

    for (int group = warp; group < groups; group += WARPS) {
        const float4 four = read(group), scaled = {four.x / scale, four.y / scale, four.z / scale, four.w / scale};
        if constexpr (FOR_PAROQUANT) {
            widened[group * 32] = {through_e4m3(scaled.x, scaled.y), through_e4m3(scaled.z, scaled.w)};
        } else {
            char* const pair_of_tokens = out + (group * m + (token & ~1)) * TOKEN_BYTES;
            *(u32*)(pair_of_tokens + place_of_codes(lane / 4, token & 1) + lane % 4 * 4) = to_codes(scaled);
        }
    }
}
