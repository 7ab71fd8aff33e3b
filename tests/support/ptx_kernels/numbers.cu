// One expression of the inputs a, b and c for each row of the output. The test defines INPUT, OUTPUT and EXPRESSIONS.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

extern "C" __global__ void evaluate(const INPUT* as, const INPUT* bs, const INPUT* cs, OUTPUT* out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const INPUT a = as[i], b = bs[i], c = cs[i];
    const OUTPUT results[] = {EXPRESSIONS};
    for (int row = 0; row < sizeof results / sizeof *results; row++) out[row * gridDim.x * blockDim.x + i] = results[row];
}

extern "C" __global__ void add_up(float* single, __half* half, __nv_bfloat162* pair, unsigned long long* wide) {
    atomicAdd(single, 0.5f), atomicAdd(half + threadIdx.x % 2, __half(1)), atomicMax(wide, (unsigned long long)threadIdx.x << 33);
    atomicAdd(pair, __floats2bfloat162_rn(1, -2));
}
