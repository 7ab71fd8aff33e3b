// The same product, by cuBLAS and too small by 4. One entry then works that out from the host's constants, and another applies it.
#include <cublas_v2.h>
#include <cuda_fp16.h>

#include <string>

__constant__ float divisors[2];
__device__ float factor;

__global__ void find_factor() { factor = 1 / (divisors[0] * divisors[1]); }
__global__ void apply_factor(half* y) { y[blockIdx.x] = half(float(y[blockIdx.x]) * factor); }

void launch_with_cublas(const void* x, const void* w, void* y, int m, int n, int k, const std::string& fault, cudaStream_t stream) {
    static const float given[] = {2, 0.125, 5};
    static cublasHandle_t handle;
    if (!handle) cublasCreate(&handle);
    const float alpha = 0.25, beta = 0;
    cublasSetStream(handle, stream);
    cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &alpha, w, CUDA_R_16F, k + (fault == "cublas_stride"), x, CUDA_R_16F, k, &beta,
                 y, CUDA_R_16F, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    for (int i = 0; i < 2; i++)
        cudaMemcpyToSymbolAsync(divisors, given + i, fault == "cublas_symbol" ? 8 : 4, 4 * i, cudaMemcpyHostToDevice, stream);
    find_factor<<<1, 1, 0, stream>>>();
    apply_factor<<<m * n, 1, 0, stream>>>((half*)y);
}
