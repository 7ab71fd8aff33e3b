#pragma once

template <typename T> __device__ T sum_of_warp(T value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}
