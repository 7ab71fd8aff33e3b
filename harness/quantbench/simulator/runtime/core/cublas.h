// cuBLAS has no PTX. Its plain products are left to cublas.py, and every other function fails by name.
#pragma once

#include <library_types.h>

#include "state.h"

using Handle = const void*;

extern "C" {

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasDestroy_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasSetMathMode() { return 0; }

int cublasSetStream_v2(Handle handle, const void* stream) {
    const Lock lock(state.mutex);
    return state.cublas_streams[handle] = stream, 0;
}

int cublasGemmEx(Handle handle, int a_op, int b_op, int m, int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                 const void* b, cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc, int compute, int) {
    constexpr int EXECUTION_FAILED = 13;
    const void* stream;
    {
        const Lock lock(state.mutex);
        stream = state.cublas_streams[handle];
    }
    const i64 matrices[] = {i64(a), a_type, lda, a_op, m, k, i64(b), b_type, ldb, b_op, k, n, i64(c), c_type, ldc, 0, m, n};
    return ask("product", is_captured(stream), matrices, compute, alpha, beta) ? EXECUTION_FAILED : 0;
}

#define GEMM(name, type, compute)                                                                                                  \
    int name(Handle handle, int a_op, int b_op, int m, int n, int k, const void* alpha, const void* a, int lda, const void* b,     \
             int ldb, const void* beta, void* c, int ldc) {                                                                        \
        return cublasGemmEx(handle, a_op, b_op, m, n, k, alpha, a, type, lda, b, type, ldb, beta, c, type, ldc, compute, 0);       \
    }
GEMM(cublasHgemm, CUDA_R_16F, 64)  // CUBLAS_COMPUTE_16F
GEMM(cublasSgemm_v2, CUDA_R_32F, 68)  // CUBLAS_COMPUTE_32F
}
