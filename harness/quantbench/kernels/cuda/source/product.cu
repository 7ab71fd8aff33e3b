// out [M, N] = x [M, K] @ W.T for quantized W: the skeleton of all our products.
//
// A block takes ROWS rows of W, one split of K, and up to 64 tokens. Weights are the left operand of the mma, so
// tokens pad to a multiple of 8. Even a harmless edit can change the machine code that was timed:
// experiments/timed_code.py says whether it has.
// Defined by the build: OPERANDS, TOKENS, TOKEN_TILES (of 8), ROW_TILES (of 16, for each warp), ROW_WARPS, K_WARPS,
// STAGES.

// What the tensor cores are given. Each header has TOKEN_BYTES, those of a token's 128 k, and `Sums`.
#define BFLOAT16 0
#define FLOAT16 1
#define CODES 2  // of both sides, as they are
#if OPERANDS == BFLOAT16
#include "bfloat16_sums.cuh"
#elif OPERANDS == FLOAT16
#include "float16_sums.cuh"
#else
#include "code_sums.cuh"
#endif
#include "copies.cuh"

#define ONE_BLOCK 0    // all tokens fit one block
#define MANY_BLOCKS 1  // each block takes the next 8 * TOKEN_TILES
#define ROUTED 2       // each block takes some tokens of one expert, and W is that expert's
#if TOKENS == ROUTED
#include "routed_tokens.cuh"
#endif

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS, ROWS = 16 * ROW_TILES * ROW_WARPS;
constexpr int WEIGHT_STAGE = ROW_WARPS * K_WARPS * ROW_TILES * TILE_BYTES;
constexpr int SUM_STRIDE = ROWS + 4;  // floats; the padding keeps stores off each other's banks

// A lane's 16-byte copies for one step.
constexpr int TILE_COPIES = CODE_BYTES / 512 + 1, WEIGHT_COPIES = ROW_TILES * TILE_COPIES;
constexpr int X_PIECES = 8 * TOKEN_TILES * (OPERANDS == CODES ? TOKEN_BYTES / 16 : 16);
constexpr int X_COPIES = (X_PIECES + 32 * ROW_WARPS - 1) / (32 * ROW_WARPS);

// Left to itself, the compiler may spill a little to fit one more block on a processor, and each release does so in
// other launches. So it is told how many to fit: 16 warps, if a thread has few sums. Only the timed code is left alone.
constexpr bool WAS_TIMED = __CUDA_ARCH__ == 900 && TOKENS == ONE_BLOCK && (TOKEN_TILES <= 2 || TOKEN_TILES == 8);
constexpr int LEAST_BLOCKS =
    OPERANDS != BFLOAT16 ? 1 : WAS_TIMED ? 0 : ROW_TILES * TOKEN_TILES <= 4 ? 512 / THREADS : 1;

__device__ inline void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void sync_splits() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.y > 1) {
        asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
        return;
    }
#endif
    __syncthreads();
}

__device__ inline float4 read_from_split(const float* own, int split) {
#if __CUDA_ARCH__ >= 900
    if (gridDim.y > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(split));
#endif
    return *(const float4*)own;
}

// Grid: [blocks of rows, splits of K, blocks of tokens].
// The splits of a block of rows are one cluster, so more than one needs sm90 or later.
extern "C" __global__ __launch_bounds__(THREADS, LEAST_BLOCKS) void product(
    const char* codes,        // [N / 16, K / 128, CODE_BYTES]; if ROUTED, these three have the experts in front
    const char* scales,       // [N / 16, K / 128, SCALE_BYTES]
    const float* row_scales,  // [N]
    const char* x,            // [inputs, M, K], or for CODES [inputs, K / 128, M, TOKEN_BYTES]
#if TOKENS == ROUTED
    const float* biases,      // [experts, N], or null
    char* out, int n, int k, int k_tiles,
    const int4* blocks, const int* pairs  // from `route`
) {
    const int4 block = blocks[blockIdx.z];
    const int expert = block.x, m = block.z, overlaps = 0;
    if (m == 0) return;
    const size_t earlier_tiles = (size_t)expert * (n / 16) * k_tiles;
    codes += earlier_tiles * CODE_BYTES, scales += earlier_tiles * SCALE_BYTES, row_scales += (size_t)expert * n;
    const RoutedTokens routed = {x, out, biases ? biases + (size_t)expert * n : nullptr, pairs + block.y, n, k};
#else
    const float* x_scales,    // [inputs, M], or null
    char* out, int all_tokens, int n, int k_tiles,
    int second_input, int third_input,  // the first rows that read them
    int overlaps                        // launched before the earlier kernel has ended
) {
    const int first_token = TOKENS == MANY_BLOCKS ? blockIdx.z * 8 * TOKEN_TILES : 0;
    const int m = TOKENS == MANY_BLOCKS ? min(all_tokens - first_token, 8 * TOKEN_TILES) : all_tokens;
#endif
    extern __shared__ __align__(128) char shared[];  // the rows' scales, and then the ring of stages
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row_warp = warp % ROW_WARPS, k_warp = warp / ROW_WARPS;
    const int first_row = blockIdx.x * ROWS;
#if TOKENS != ROUTED
    const int input = (first_row >= second_input) + (first_row >= third_input);
#endif
    const int first = blockIdx.y * k_tiles / gridDim.y, end = (blockIdx.y + 1) * k_tiles / gridDim.y;
    const int steps = (end - first - k_warp + K_WARPS - 1) / K_WARPS;

    char* const ring = shared + ROWS * 4;
    const u32 ring_address = __cvta_generic_to_shared(ring);
    const int stage_bytes = WEIGHT_STAGE + K_WARPS * m * TOKEN_BYTES;
    const int own_weights = warp * ROW_TILES * TILE_BYTES, own_x = WEIGHT_STAGE + k_warp * m * TOKEN_BYTES;
#if OPERANDS == CODES
    x += (((size_t)input * k_tiles + first + k_warp) * all_tokens + first_token) * TOKEN_BYTES;
#elif TOKENS != ROUTED
    x += (((size_t)input * all_tokens + first_token) * k_tiles + first + k_warp) * 256;
#endif

    int first_tile[ROW_TILES];  // a warp past the last row repeats it, and its sums are not stored
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++)
        first_tile[r] = min(first_row / 16 + row_warp * ROW_TILES + r, n / 16 - 1) * k_tiles + first + k_warp;

    Copies<WEIGHT_COPIES + X_COPIES> copies;
    auto fetch_weights = [&](int step, int slot, Leg leg = LEAVING) {
        if (step >= steps) return;
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
            const size_t tile = first_tile[r] + step * K_WARPS;
            const u32 to = ring_address + slot * stage_bytes + own_weights + r * TILE_BYTES + lane * 16;
#pragma unroll
            for (int i = 0; i < CODE_BYTES / 512; i++)
                copies.move(leg, r * TILE_COPIES + i, to + 512 * i, codes + tile * CODE_BYTES + lane * 16 + 512 * i);
            if (lane < SCALE_BYTES / 16)
                copies.move(leg, (r + 1) * TILE_COPIES - 1, to + CODE_BYTES, scales + tile * SCALE_BYTES + lane * 16);
        }
    };
    auto fetch_x = [&](int step, int slot, Leg leg = LEAVING) {
        if (step >= steps) return;
#pragma unroll
        for (int i = 0; i < X_COPIES; i++) {
#if OPERANDS == CODES  // the quantizer has laid them out
            const int byte = i * ROW_WARPS * 512 + (row_warp * 32 + lane) * 16;
            if (byte < m * TOKEN_BYTES)
                copies.move(leg, WEIGHT_COPIES + i, ring_address + slot * stage_bytes + own_x + byte,
                            x + (size_t)step * (K_WARPS * TOKEN_BYTES) * all_tokens + byte);
#else
            const int token = (i * ROW_WARPS + row_warp) * 2 + lane / 16, piece = lane % 16;
            if (token < m)
                copies.move(leg, WEIGHT_COPIES + i, ring_address + slot * stage_bytes + own_x + place_of(piece, token),
#if TOKENS == ROUTED
                            routed.piece(token, (first + k_warp + step * K_WARPS) * 16 + piece));
#else
                            x + (token * k_tiles + step * K_WARPS) * 256 + piece * 16);
#endif
#endif
        }
    };

    // Weights do not depend on the earlier kernel, so they are fetched while it ends. x is not touched until it has.
    if (threadIdx.x < ROWS / 4 && first_row + 4 * threadIdx.x < n)
        copy16(ring_address - ROWS * 4 + 16 * threadIdx.x, row_scales + first_row + 4 * threadIdx.x);
    if (overlaps)
        for (int step = 0; step < STAGES - 1; step++) fetch_weights(step, step);
    await_earlier_kernel();
    for (int step = 0; step < STAGES - 1; step++) {
        if (!overlaps) fetch_weights(step, step);
        fetch_x(step, step);
        commit_copies();
    }

    Sums sums;
    for (int step = 0, slot = 0, free_slot = STAGES - 1; step < steps; step++) {
        await_copies<STAGES - 2>();
        if (COPIES_STOP_IN_REGISTERS) fetch_weights(step, slot, ARRIVING), fetch_x(step, slot, ARRIVING);
        // Only the warps that share a tile of x wait for each other.
        if (ROW_WARPS == 1) __syncwarp();
        else asm volatile("bar.sync %0, %1;" ::"r"(1 + k_warp), "n"(32 * ROW_WARPS) : "memory");
        fetch_weights(step + STAGES - 1, free_slot);
        fetch_x(step + STAGES - 1, free_slot);
        commit_copies();

        const char* const stage = ring + slot * stage_bytes;
#if OPERANDS != BFLOAT16
        sums.add(stage + own_weights, stage + own_x, lane, m);
#else  // written out, since as a function it compiles to other code than was timed
        u32 words[ROW_TILES][8];
        Scales factors[ROW_TILES];
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
            const char* const tile = stage + own_weights + r * TILE_BYTES;
            *(uint4*)words[r] = *(const uint4*)(tile + lane * 16);
            *(uint4*)(words[r] + 4) = *(const uint4*)(tile + lane * 16 + 512);
            factors[r].read(tile + CODE_BYTES, lane);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            uint4 b[TOKEN_TILES];
#pragma unroll
            for (int t = 0; t < TOKEN_TILES; t++)
                b[t] = *(const uint4*)(stage + own_x + place_of(lane % 4 * 4 + j, min(8 * t + lane / 4, m - 1)));
#pragma unroll
            for (int half = 0; half < 2; half++)
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++) {
                    u32 a[4];
                    factors[r].decode(words[r][2 * j + half], j / 2, a);
#pragma unroll
                    for (int t = 0; t < TOKEN_TILES; t++)
                        mma(sums.totals[r][t], a, half ? b[t].z : b[t].x, half ? b[t].w : b[t].y);
                }
        }
#endif
        free_slot = slot;
        slot = slot + 1 == STAGES ? 0 : slot + 1;
    }

    // The pieces of K are added in a fixed order, through shared memory: [k warp, token, row].
    await_copies<0>();
    __syncthreads();
    float* const partials = (float*)ring;
    const int place = sums.finish(lane);
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; t++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int token = 8 * t + place % 4 * 2 + i % 2;
                const int row = (row_warp * ROW_TILES + r) * 16 + place / 4 + i / 2 * 8;
                if (token < m) partials[(k_warp * m + token) * SUM_STRIDE + row] = sums.totals[r][t][i];
            }
    sync_splits();
    const int share = (m * (ROWS / 4) + gridDim.y - 1) / gridDim.y;
    for (int i = blockIdx.y * share + threadIdx.x; i < min((blockIdx.y + 1) * share, m * (ROWS / 4)); i += THREADS) {
        const int token = i / (ROWS / 4), row = i % (ROWS / 4) * 4;
        if (first_row + row >= n) continue;
#if TOKENS != ROUTED
        const float by_token = x_scales ? x_scales[input * all_tokens + first_token + token] : 1.0f;
#endif
        float4 sum = {};
#pragma unroll 4
        for (int split = 0; split < gridDim.y; split++)
#pragma unroll
            for (int w = 0; w < K_WARPS; w++) {
                const float4 piece = read_from_split(partials + (w * m + token) * SUM_STRIDE + row, split);
                sum.x += piece.x, sum.y += piece.y, sum.z += piece.z, sum.w += piece.w;
            }
        const float4 by_row = *(const float4*)(shared + row * 4);
#if TOKENS == ROUTED
        routed.store(token, first_row + row, {sum.x * by_row.x, sum.y * by_row.y, sum.z * by_row.z, sum.w * by_row.w});
#else
        uint2 rounded;  // the order of these products is that of the timed code
        const float y = sum.y * by_row.y * by_token;
        rounded.x = to_pair(sum.x * by_row.x * by_token, y);
        const float w = sum.w * by_row.w * by_token;
        rounded.y = to_pair(sum.z * by_row.z * by_token, w);
        *(uint2*)(out + ((size_t)(first_token + token) * n + first_row + row) * 2) = rounded;
#endif
    }
    if (gridDim.y > 1) sync_splits();  // a block's shared memory must outlast its readers
}
