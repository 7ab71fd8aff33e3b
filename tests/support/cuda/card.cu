// y [M, N] = x [M, K] @ w [N, K].T, with a block for each token and a thread for each output
extern "C" __global__ void product(const float* x, const float* w, float* y, int k) {
    float sum = 0;
    for (int i = 0; i < k; i++) sum += x[blockIdx.x * k + i] * w[threadIdx.x * k + i];
    y[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}

extern "C" __global__ void store(float* to, int index, float value) { to[index] = value; }
