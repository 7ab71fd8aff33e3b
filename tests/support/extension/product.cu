// y [M, N] = x [M, K] @ w [N, K].T, with a warp for each output. `fault` plants one in the kernel or in its host code.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

struct Operands {
    const half *x, *w;
    half* y;
    int n, k, overrun;
};

__global__ void product(Operands of) {
    const int row = blockIdx.x, token = blockIdx.y;
    float sum = 0;
    for (int i = threadIdx.x; i < of.k; i += 32) sum += float(of.x[token * of.k + i + of.overrun]) * float(of.w[row * of.k + i]);
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (!threadIdx.x) of.y[token * of.n + row] = half(sum);
}

// Only looks at y.
__global__ void epilogue(half* y, bool waits) {
#if __CUDA_ARCH__ >= 900
    if (waits) cudaGridDependencySynchronize();
#endif
    const half value = y[blockIdx.x];
    if (__hisnan(value)) __trap();
}

void launch_epilogue(half* y, int blocks, const std::string& fault, cudaStream_t stream) {
    cudaStreamCaptureStatus is_captured;
    cudaStreamIsCapturing(stream, &is_captured);
    cudaLaunchAttribute attribute{fault == "cooperative" ? cudaLaunchAttributeCooperative : cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.cooperative = 1;  // as programmaticStreamSerializationAllowed, which lies in the same place
    const cudaLaunchConfig_t config{dim3(blocks), dim3(1), 0, stream, &attribute, 1};
    cudaLaunchKernelEx(&config, epilogue, y, !(fault == "no_wait" || (fault == "no_wait_in_a_graph" && is_captured)));
}

void launch(const void* x, const void* w, void* y, int m, int n, int k, const std::string& fault, cudaStream_t stream) {
    if (fault == "default_stream") stream = nullptr;
    cudaMemsetAsync(y, 0, (m * n + (fault == "long_memset")) * sizeof(half), stream);
    const Operands operands{(const half*)x, (const half*)w, (half*)y, n, k, fault == "overrun"};
    product<<<dim3(n, fault == "empty_grid" ? m / 64 : m), 32, fault == "no_opt_in" ? 64 * 1024 : 0, stream>>>(operands);
    if (fault == "synchronizes" && cudaStreamSynchronize(stream)) throw std::runtime_error(cudaGetErrorString(cudaGetLastError()));
    if (fault == "none" || fault.find("no_wait") == 0) launch_epilogue((half*)y, 1, fault, stream);
    if (fault == "cooperative") launch_epilogue((half*)y, 1 << 20, fault, stream);
    if (fault == "unknown") cudaDeviceReset();
}
