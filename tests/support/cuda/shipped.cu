// The device code of shipped_bugs.py: y [M, N] = x [M, K] @ (codes [N, K] * scales [N]).T

__device__ float dot(const float* x, const signed char* codes, int first, int step, int k) {
    float sum = 0;
    for (int i = first; i < k; i += step) sum += x[i] * codes[i];
    return sum;
}

// A thread for each output. The tokens are on the grid's x or y. A block stores STORED columns, of which it owns TILE.
__global__ void by_threads(const float* x, const signed char* codes, const float* scales, float* y, int n, int k) {
    const size_t token = TOKENS_ON_Y ? blockIdx.y : blockIdx.x;
    const int row = (TOKENS_ON_Y ? blockIdx.x : blockIdx.y) * TILE + threadIdx.x;
    const bool is_own = threadIdx.x < TILE;
    if (is_own && row >= n) return;
    const float sum = is_own ? dot(x + token * k, codes + row * k, 0, 1, k) * scales[row] : 0;
    if (threadIdx.x < STORED) y[token * n + row] = sum;
}

// A lane for each output. WARPS warps share K.
__global__ void by_warps(const float* x, const signed char* codes, const float* scales, float* y, int n, int k) {
    __shared__ float pieces[WARPS][32];
    const size_t token = blockIdx.x;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.y * 32 + lane;
    pieces[warp][lane] = row < n ? dot(x + token * k, codes + row * k, warp, WARPS, k) : 0;
    __syncthreads();
    float sum = 0;
    for (int other = 0; other < WARPS; other++) sum += pieces[other][lane];
    if (warp == 0 && row < n) y[token * n + row] = sum * scales[row];
}
