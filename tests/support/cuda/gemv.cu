// y [M, N] = x [M, K] @ w [N, K].T, with a warp for each output. The macros plant faults.
#include <cuda_fp16.h>
#include <cstdint>
#include "sums.cuh"

template <typename Sum, int WARPS> __global__ void gemv(const half* x, const half* w, half* y, int32_t n, int32_t k) {
    const int row = blockIdx.x * WARPS + threadIdx.x / 32, token = blockIdx.y;
#ifndef UNMASKED
    if (row >= n) return;
#endif
    Sum sum = 0.0f;
    for (int i = threadIdx.x % 32; i < k; i += 32) sum += Sum(x[token * k + i]) * Sum(w[row * k + i]);
#ifdef TYPO
    sum += missing;
#endif
#ifdef UNKNOWN
    asm volatile("pmevent 1;");
#endif
    sum = sum_of_warp(sum);
    if (threadIdx.x % 32 == 0) y[token * n + row] = half(sum);
}
