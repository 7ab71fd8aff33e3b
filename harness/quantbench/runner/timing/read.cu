// Reads `count` 16-byte pieces and does nothing with them: the least time that a kernel of that size can take.
extern "C" __global__ __launch_bounds__(512) void read(const uint4* data, unsigned* never, int count) {
    constexpr int IN_FLIGHT = 4;
    unsigned mixed = 0;
    for (int i = blockIdx.x * blockDim.x * IN_FLIGHT + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x * IN_FLIGHT) {
        uint4 pieces[IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) pieces[j] = __ldcs(data + min(i + j * (int)blockDim.x, count - 1));
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) mixed ^= pieces[j].x ^ pieces[j].y ^ pieces[j].z ^ pieces[j].w;
    }
    if (mixed == 0x5EED5EED) *never = mixed;  // so that the compiler keeps the loads
}
