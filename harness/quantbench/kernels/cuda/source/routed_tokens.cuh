// Where a block of the grouped product finds its tokens, and where their sums go.
//
// A pair is a token with one of its experts, and is numbered token * TOP_K + slot.
// Defined by the build: TOP_K, and GATING, which is NO_GATING for the down projection.
#pragma once
#include "instructions.cuh"

enum { NO_GATING, SILU, GELU_TANH, GPT_OSS };

__device__ inline float times_sigmoid(float value, float of) { return value / (1 + __expf(-of)); }

__device__ inline float gated(float gate, float up) {
    if (GATING == SILU) return times_sigmoid(gate, gate) * up;
    // (1 + tanh z) / 2 is the sigmoid of 2 z.
    if (GATING == GELU_TANH) return times_sigmoid(gate, 1.5957691216f * (gate + 0.044715f * gate * gate * gate)) * up;
    gate = fminf(gate, 7);
    return times_sigmoid(gate, 1.702f * gate) * (fmaxf(fminf(up, 7), -7) + 1);
}

struct RoutedTokens {
    const char* x;        // gate and up: [M, K]. Down: [pairs, K]
    char* out;            // gate and up: [pairs, N / 2]. Down: [pairs, N]
    const float* biases;  // this expert's [N], or null
    const int* pairs;     // this block's
    int n, k;

    // The address of 8 k. Past the end of K the weights are zero, so any finite x will do.
    __device__ const char* piece(int token, int piece) const {
        const size_t row = __ldg(pairs + token) / (GATING == NO_GATING ? 1 : TOP_K);
        return x + row * k * 2 + min(piece, k / 8 - 1) * 16;
    }

    // Four rows' sums. Gate's and up's rows take turns, so those are two channels.
    __device__ void store(int token, int row, float4 sums) const {
        if (biases) {
            const float4 bias = *(const float4*)(biases + row);
            sums = {sums.x + bias.x, sums.y + bias.y, sums.z + bias.z, sums.w + bias.w};
        }
        const size_t place = (size_t)__ldg(pairs + token) * n + row;
        if (GATING == NO_GATING) *(uint2*)(out + place * 2) = {to_bf16(sums.x, sums.y), to_bf16(sums.z, sums.w)};
        else *(u32*)(out + place) = to_bf16(gated(sums.x, sums.y), gated(sums.z, sums.w));
    }
};
