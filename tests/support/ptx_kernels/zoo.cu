// One planted fault each. A comment marks the line that must be named. Each takes 256 ints, and runs 2 blocks of 64.
#include <cassert>
#include <mma.h>
#define KERNEL(name) extern "C" __global__ void name(const int* in, int* out)
#define T threadIdx.x

__device__ __forceinline__ void copy4(int* to, const int* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}
__device__ __noinline__ int element(const int* of, int index) { return of[index]; }
extern __shared__ int dynamic[];

KERNEL(past_the_end) { out[T] = in[T + 194]; }  // past_the_end
KERNEL(before_the_start) { out[int(T) - 3] = 1; }  // before_the_start
KERNEL(in_a_call) { out[T] = element(in, T + 193); }  // in_a_call
KERNEL(misaligned) { out[T] = ((const int4*)(in + 1))[T % 8].x * ((const int4*)(in + 1))[T % 8].y; }  // misaligned
KERNEL(null) { *(int*)(size_t)in[0] = 1; }  // null
KERNEL(stray_copy) { copy4(dynamic + T, in + 193 + T); }  // stray_copy
KERNEL(past_dynamic) { dynamic[T + 1] = 1; }  // past_dynamic
KERNEL(past_local) {
    int own[8];
    for (int i = 0; i < 8; i++) own[in[i]] = i;
    out[T] = own[in[T]];  // past_local
}
KERNEL(past_shared) {
    __shared__ int tile[63];
    tile[T] = in[T];  // past_shared
    __syncthreads();
    out[T] = tile[T / 2];
}
KERNEL(unwritten) {
    if (T < 60) dynamic[T] = in[T];
    __syncthreads();
    out[T] = dynamic[63 - T];  // unwritten
}
KERNEL(unwritten_in_a_maximum) {
    if (T < 63) dynamic[T] = __float_as_int(1 + T);
    __syncthreads();
    out[T] = fmaxf(__int_as_float(dynamic[T]), 1);  // unwritten_in_a_maximum
}
KERNEL(unwritten_sum) { atomicAdd(dynamic, 1), __syncthreads(), out[T] = dynamic[0]; }  // unwritten_sum
KERNEL(read_too_early) {
    dynamic[T] = in[T];
    out[T] = dynamic[(T + 32) % 64];  // read_too_early
}
// Here the warps happen to run in the order that gives the right answer.
KERNEL(lucky_order) {
    if (T < 32) dynamic[T] = in[T];
    else out[T] = dynamic[T - 32];  // lucky_order
}
KERNEL(overwritten_too_early) {
    dynamic[T] = in[T];
    __syncthreads();
    out[T] = dynamic[T | 32];  // overwritten_too_early
    dynamic[T] = -1;
}
KERNEL(no_syncwarp) {
    dynamic[T] = in[T];
    out[T] = dynamic[T ^ 1];  // no_syncwarp
}
KERNEL(two_writers) {
    if (T == 0) dynamic[0] = in[1];
    asm volatile("" ::: "memory");
    if (T == 32) dynamic[0] = in[2];
    __syncthreads();
    out[T] = dynamic[0];  // two_writers
}
KERNEL(no_wait) {
    copy4(dynamic + T, in + T);
    asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    out[T] = dynamic[T];  // no_wait
}
KERNEL(wait_but_no_barrier) {
    __syncthreads();
    copy4(dynamic + T, in + T);
    asm volatile("cp.async.wait_all;" ::: "memory");
    out[T] = dynamic[T % 32];  // wait_but_no_barrier
}
// A __syncwarp would mend only the first race that is met, so the message must not ask for one.
KERNEL(race_within_and_between_warps) {
    dynamic[T] = in[T] + 1;
    out[T] = dynamic[(T + 1) % 64];  // race_within_and_between_warps
}
using Sums = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, int>;
KERNEL(wmma_too_early) {
    __shared__ __align__(32) int tile[256];
    Sums sums;
    for (int i = T; i < 256; i += 64) tile[i] = in[i];
    load_matrix_sync(sums, tile, 16, nvcuda::wmma::mem_row_major);  // wmma_too_early
    store_matrix_sync(out, sums, 16, nvcuda::wmma::mem_row_major);
}
KERNEL(wmma_past_the_end) {
    Sums sums;
    load_matrix_sync(sums, in, 24, nvcuda::wmma::mem_row_major);  // wmma_past_the_end
    store_matrix_sync(out, sums, 16, nvcuda::wmma::mem_row_major);
}
KERNEL(owner_exits) {
    int* theirs = dynamic + T;
    *theirs = T;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait; mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(1 - blockIdx.x) : "memory");
    out[T] = *theirs;  // owner_exits
}
KERNEL(barrier_counts_too_many) { asm volatile("bar.sync 1, 96;"); }  // barrier_counts_too_many
KERNEL(shuffle_in_a_branch) {
    if (T % 32 < 16) out[T] = __shfl_xor_sync(~0u, in[T], 1);  // shuffle_in_a_branch
    __syncthreads();
    out[T + 64] = 1;
}
KERNEL(lock_never_freed) { while (atomicCAS(out, 0, 1)) {} }  // lock_never_freed
KERNEL(endless) { for (unsigned i = in[0]; i != 7; i += 2 + in[0]) out[T] = i; }  // endless
KERNEL(asserts) { assert(in[T] < 40); }  // asserts
KERNEL(traps) { if (in[T] == 5) __trap(); }  // traps
