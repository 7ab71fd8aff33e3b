// d = 2 (a @ b + c) for one tile, through mma.h. Every matrix has lines of 48 elements, and a goes by shared memory.
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;

template <int M, int N, int K, class Element, class Stored, class Sum, class OfA, class OfB, layout_t OF_SUMS>
__device__ void product(const void* a, const void* b, const void* c, void* d) {
    __shared__ __align__(32) Stored staged[48 * 48];
    for (int i = threadIdx.x; i < 48 * 48; i += 32) staged[i] = ((const Stored*)a)[i];
    __syncwarp();
    fragment<matrix_a, M, N, K, Element, OfA> left;
    fragment<matrix_b, M, N, K, Element, OfB> right;
    fragment<accumulator, M, N, K, Sum> sums;
    load_matrix_sync(left, staged, 48);
    load_matrix_sync(right, (const Stored*)b, 48);
    load_matrix_sync(sums, (const Sum*)c, 48, OF_SUMS);
    mma_sync(sums, left, right, sums);
    for (int i = 0; i < sums.num_elements; i++) sums.x[i] = sums.x[i] + sums.x[i];
    store_matrix_sync((Sum*)d, sums, 48, OF_SUMS);
}

#define KERNEL(name, ...) \
    extern "C" __global__ void name(const void* a, const void* b, const void* c, void* d) { product<__VA_ARGS__>(a, b, c, d); }

KERNEL(square, 16, 16, 16, half, half, float, row_major, col_major, mem_row_major)
KERNEL(tall, 32, 8, 16, half, half, half, col_major, row_major, mem_col_major)
KERNEL(wide, 8, 32, 16, half, half, float, row_major, row_major, mem_row_major)
#if __CUDA_ARCH__ >= 800
KERNEL(brain, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float, col_major, col_major, mem_row_major)
KERNEL(bytes, 32, 8, 16, signed char, signed char, int, row_major, row_major, mem_col_major)
KERNEL(tensor_floats, 16, 16, 8, precision::tf32, float, float, row_major, col_major, mem_row_major)
#endif
