// Right kernels that look like those of the zoo, and ordinary CUDA. Each takes 256 ints, and runs 2 blocks of 64.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include <cstdio>
#define KERNEL(name) extern "C" __global__ void name(const int* __restrict__ in, int* out)
#define T threadIdx.x

extern __shared__ int dynamic[];
__constant__ int primes[4] = {2, 3, 5, 7};
__device__ int squares[4] = {0, 1, 4, 9};

KERNEL(padding_is_discarded) {
    if (T < 60) dynamic[T] = in[T];
    __syncthreads();
    out[T] = ((volatile int*)dynamic)[T] * (in[T] < 60);
}
KERNEL(all_write_the_same) { dynamic[T % 2] = in[5], __syncwarp(), out[T] = dynamic[1 - T % 2]; }
KERNEL(syncwarp_in_both_branches) {
    if (T % 2) dynamic[T] = in[T], __syncwarp(), out[T] = dynamic[T - 1];
    else {
        dynamic[T] = __ldg(in + T);
        asm volatile("bar.warp.sync -1;" ::: "memory");
        out[T] = dynamic[T + 1];
    }
}
KERNEL(histogram) {
    dynamic[T] = 0;
    __syncthreads();
    for (int i = T; i < 256; i += 64) atomicAdd(dynamic + in[i] % 3, 1);
    __syncthreads();
    out[T] = dynamic[T];
}
KERNEL(producer_and_consumer) {
    if (T >= 32) {
        dynamic[T - 32] = in[T];
        asm volatile("bar.arrive 3, 64;" ::: "memory");
    } else {
        asm volatile("bar.sync 3, 64;" ::: "memory");
        out[T] = out[T + 32] = dynamic[T];
    }
}
KERNEL(exits_before_the_barrier) {
    if (T >= 40) return;
    dynamic[T] = in[T];
    out[T] = __syncthreads_count(T % 4 == 0) + dynamic[39 - T];
}
// Block 0 waits for block 1, as Marlin's do, and then every thread takes a lock.
KERNEL(locks) {
    if (blockIdx.x == 0) while (!((volatile int*)out)[255]) {}
    while (atomicCAS(out + 254, 0, 1)) {}
    for (int i = 0; i < 64; i++) ((volatile int*)out)[i] += 1;
    __threadfence();
    atomicExch(out + 254, 0);
    atomicOr(out + 255, 1);
}
KERNEL(neighbours) {
    int* theirs = dynamic + T;
    *theirs = in[T + 64 * blockIdx.x];
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait; mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(1 - blockIdx.x) : "memory");
    out[T + 64 * blockIdx.x] = *theirs;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// Each turn reads one stage while the next is in flight.
KERNEL(two_stages) {
    __shared__ int stages[2][64];
    int sum = 0;
    for (int turn = 0; turn <= 4; turn++) {
        if (turn < 4) __pipeline_memcpy_async(&stages[turn % 2][T], in + 64 * turn + T, 4);
        __pipeline_commit(), __pipeline_wait_prior(1), __syncthreads();
        if (turn) sum += stages[1 - turn % 2][63 - T];
        __syncthreads();
    }
    out[T] = sum;
}
KERNEL(cooperative_tiles) {
    const auto block = cooperative_groups::this_thread_block();
    const auto tile = cooperative_groups::tiled_partition<8>(block);
    dynamic[T] = tile.shfl(in[T], 7);
    block.sync();
    out[T] = dynamic[63 - T];
}
KERNEL(scan) {
    int sum = in[T];
    for (int by = 1; by < 8; by *= 2)
        if (int lower = __shfl_up_sync(~0u, sum, by, 8); T % 8 >= by) sum += lower;
    out[T] = sum;
}
KERNEL(votes) {
    out[T] = __popc(__ballot_sync(~0u, in[T] % 3 == 0)) + 100 * __any_sync(~0u, in[T] == 40) + 1000 * __reduce_max_sync(~0u, in[T]);
}
__device__ __noinline__ int2 collatz(long long n, int* visits) {
    int steps = 0;
    for (; n > 1; steps++) visits[n % 4]++, n = n % 2 ? 3 * n + 1 : n / 2;
    return {steps, visits[1]};
}
KERNEL(calls) {
    int visits[4] = {};
    const int2 found = collatz(in[T] + 1, visits);
    if (in[T] == 3) printf("%d\n", found.x);
    out[T] = found.x + 1000 * found.y;
}
KERNEL(variables) { out[T] = primes[in[T] % 4] + squares[in[T] / 16]; }
