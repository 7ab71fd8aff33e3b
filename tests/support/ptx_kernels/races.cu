// Ways for blocks to add up y[t] = the sum over blocks b of (b + 1) (t + 1). A comment names each line that a test expects.
#define KERNEL(name) extern "C" __global__ void name(int* y, int* pieces, int* flags)
#define T threadIdx.x
#define B blockIdx.x
#define OWN int((B + 1) * (T + 1))
#define PTX(text, ...) asm volatile(text ";" __VA_ARGS__ : "memory")

__device__ int acquire(int* flag) {
    int value;
    PTX("ld.acquire.gpu.b32 %0, [%1]", : "=r"(value) : "l"(flag));
    return value;
}

KERNEL(atomics) { atomicAdd(y + T, OWN); }
KERNEL(load_and_store) { y[T] += OWN; }  // adds
KERNEL(block_atomics) { atomicAdd_block(y + T, OWN); }  // adds in its block

KERNEL(swaps) {
    for (int old = y[T], assumed = ~old; old != assumed;) assumed = old, old = atomicCAS(y + T, assumed, assumed + OWN);
}

template <int CLEARER> __device__ void clear_and_add(int* y) {
    if (B == CLEARER) y[T] = 0;  // clears
    atomicAdd(y + T, OWN);       // adds after clearing
}
KERNEL(first_clears) { clear_and_add<0>(y); }
KERNEL(last_clears) { clear_and_add<3>(y); }

KERNEL(same_value) {
    pieces[T] = T + 1;
    atomicAdd(y + T, (B + 1) * ((volatile int*)pieces)[T]);
}

KERNEL(other_values) { y[T] = OWN; }  // stores

KERNEL(discarded_race) {
    if (OWN > pieces[0]) atomicMax(pieces, OWN);
    atomicAdd(y + T, OWN);
}

// The last block to take a ticket adds up.
enum Fence { NONE, BY_ALL, BY_ONE, OF_THE_BLOCK, WITH_NO_BARRIER };
enum Read { PLAIN, FENCED, VOLATILE, LDCG, COPY_CA, COPY_CG };

template <Read READ> __device__ int read(int* from) {
    __shared__ __align__(16) int held[64][4];
    const unsigned to = __cvta_generic_to_shared(held[T]);
    if (READ == COPY_CA) PTX("cp.async.ca.shared.global [%0], [%1], 16; cp.async.wait_all", :: "r"(to), "l"(from - T % 4));  // copies
    if (READ == COPY_CG) PTX("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all", :: "r"(to), "l"(from - T % 4));
    return READ >= COPY_CA ? held[T][T % 4] : READ == VOLATILE ? *(volatile int*)from : READ == LDCG ? __ldcg(from) : *from;  // reads a piece
}

template <Fence FENCE, Read READ, class Piece = int> __device__ void last_block(int* y, int* pieces, int* flags) {
    __shared__ bool is_last;
    ((Piece*)pieces)[B * 64 + T] = OWN;  // writes a piece
    if (FENCE == BY_ALL || FENCE == WITH_NO_BARRIER) __threadfence();
    if (FENCE != WITH_NO_BARRIER) __syncthreads();
    if (T == 63) {
        if (FENCE == BY_ONE) __threadfence();
        if (FENCE == OF_THE_BLOCK) __threadfence_block();
        is_last = atomicAdd(flags, 1) == gridDim.x - 1;
        if (READ == FENCED) __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    int sum = 0;
    for (int block = 0; block < gridDim.x; block++) sum += read<READ>(pieces + block * 64 + T);
    y[T] = sum;
    if (T == 0) *flags = 0;
}
KERNEL(ticket) { last_block<BY_ONE, FENCED>(y, pieces, flags); }
KERNEL(ticket_volatile) { last_block<BY_ALL, VOLATILE, volatile int>(y, pieces, flags); }
KERNEL(ticket_ldcg) { last_block<BY_ALL, LDCG>(y, pieces, flags); }
KERNEL(ticket_copy_cg) { last_block<BY_ONE, COPY_CG>(y, pieces, flags); }
KERNEL(ticket_no_release) { last_block<NONE, FENCED>(y, pieces, flags); }
KERNEL(ticket_volatile_no_release) { last_block<NONE, VOLATILE, volatile int>(y, pieces, flags); }
KERNEL(ticket_block_fence) { last_block<OF_THE_BLOCK, FENCED>(y, pieces, flags); }
KERNEL(ticket_no_barrier) { last_block<WITH_NO_BARRIER, FENCED>(y, pieces, flags); }
KERNEL(ticket_no_acquire) { last_block<BY_ONE, PLAIN>(y, pieces, flags); }
KERNEL(ticket_copy_ca) { last_block<BY_ONE, COPY_CA>(y, pieces, flags); }

// Blocks take turns at y.
enum Lock { COUNTER, SEMAPHORE, MUTEX, PLAIN_UNLOCK, VOLATILE_FLAG };

template <Lock LOCK, bool RELEASES = true, bool ACQUIRES = true> __device__ void in_turn(int* y, int* flags) {
    const int turn = gridDim.x - 1 - B;
    if (LOCK == SEMAPHORE) {
        for (int state = -1; __syncthreads_and(state != turn);)
            if (T == 0) state = acquire(flags);
    } else if (T == 0) {
        if (LOCK == COUNTER) while (acquire(flags) != turn) {}
        else if (LOCK == VOLATILE_FLAG) while (*(volatile int*)flags != turn) __nanosleep(20);
        else while (atomicCAS(flags, 0, 1)) {}
        if (LOCK != COUNTER && ACQUIRES) __threadfence();
    }
    __syncthreads();
    y[T] += OWN;  // adds in turn
    __syncthreads();
    if (T) return;
    if (LOCK != SEMAPHORE && RELEASES) __threadfence();
    if (LOCK == COUNTER && B == 0) *flags = 0;
    else if (LOCK == COUNTER) PTX("red.relaxed.gpu.global.add.s32 [%0], 1", :: "l"(flags));
    else if (LOCK == SEMAPHORE) PTX("st.release.gpu.b32 [%0], %1", :: "l"(flags), "r"(turn + 1));
    else if (LOCK == MUTEX) atomicExch(flags, 0);
    else *flags = LOCK == PLAIN_UNLOCK ? 0 : turn + 1;
}
KERNEL(counter) { in_turn<COUNTER>(y, flags); }
KERNEL(semaphore) { in_turn<SEMAPHORE>(y, flags); }
KERNEL(mutex) { in_turn<MUTEX>(y, flags); }
KERNEL(plain_unlock) { in_turn<PLAIN_UNLOCK>(y, flags); }
KERNEL(volatile_flag) { in_turn<VOLATILE_FLAG>(y, flags); }
KERNEL(counter_no_release) { in_turn<COUNTER, false>(y, flags); }
KERNEL(mutex_no_acquire) { in_turn<MUTEX, true, false>(y, flags); }

// Block READER adds up, once so many have arrived.
template <int READER, int AWAITED> __device__ void gather(int* y, int* pieces, int* flags) {
    pieces[B * 64 + T] = OWN;  // leaves a piece
    __syncthreads();
    if (T == 0) PTX("red.release.gpu.global.add.s32 [%0], 1", :: "l"(flags));
    if (B != READER) return;
    while (acquire(flags) < AWAITED) {}
    for (int block = 0; block < 4; block++) y[T] += pieces[block * 64 + T];  // gathers
}
KERNEL(first_awaits_all) { gather<0, 4>(y, pieces, flags); }
KERNEL(last_awaits_all) { gather<3, 4>(y, pieces, flags); }
KERNEL(first_awaits_too_few) { gather<0, 3>(y, pieces, flags); }
KERNEL(last_awaits_too_few) { gather<3, 3>(y, pieces, flags); }

// Each block hears only from the one before, and the last reads from all.
KERNEL(relay) {
    pieces[B * 64 + T] = OWN;
    if (B) while (!acquire(flags + B - 1)) {}
    __syncthreads();
    if (T == 0) PTX("st.release.gpu.b32 [%0], 1", :: "l"(flags + B));
    for (int block = 0; block < 4 && B == 3; block++) y[T] += pieces[block * 64 + T];
}

template <bool WAITS> __device__ void in_a_cluster(int* y, int* pieces) {
    pieces[B * 64 + T] = OWN;  // hands to the cluster
    if (WAITS) PTX("barrier.cluster.arrive; barrier.cluster.wait", ::);
    for (int block = 0; block < 4 && B == 3; block++) y[T] += pieces[block * 64 + T];  // takes from the cluster
}
KERNEL(cluster_barrier) { in_a_cluster<true>(y, pieces); }
KERNEL(cluster_no_barrier) { in_a_cluster<false>(y, pieces); }

template <bool WAITS, int WRITER> __device__ void between_warps(int* y, int* pieces) {
    if (T / 32 == WRITER) for (int t = T % 32; t < 64; t += 32) pieces[B * 64 + t] = (B + 1) * (t + 1);  // hands to a warp
    WAITS ? __syncthreads() : __threadfence();
    atomicAdd(y + T, pieces[B * 64 + T]);  // takes from a warp
}
KERNEL(warps_barrier) { between_warps<true, 0>(y, pieces); }
KERNEL(first_warp_no_barrier) { between_warps<false, 0>(y, pieces); }
KERNEL(last_warp_no_barrier) { between_warps<false, 1>(y, pieces); }

// Pieces go by bulk copies.
template <bool AWAITS_STORE, bool REDUCES = false> __device__ void in_bulk(int* y, int* pieces, int* flags) {
    __shared__ __align__(128) int tile[4][64];
    __shared__ unsigned long long barrier;
    const unsigned at = __cvta_generic_to_shared(tile), barrier_at = __cvta_generic_to_shared(&barrier);
    tile[0][T] = OWN;
    PTX("fence.proxy.async", ::);
    __syncthreads();
    if (T) return;
    if (REDUCES) PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 256", :: "l"(y), "r"(at));
    else PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256", :: "l"(pieces + B * 64), "r"(at));  // stores in bulk
    if (AWAITS_STORE) PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0", ::);
    __threadfence();
    if (REDUCES || atomicAdd(flags, 1) != 3) return;
    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; fence.acq_rel.gpu; fence.proxy.async", ::);
    PTX("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024", :: "r"(barrier_at));
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 1024, [%2]", :: "r"(at), "l"(pieces), "r"(barrier_at));  // loads in bulk
    PTX("{ .reg .pred p; wait: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra wait; } //", :: "r"(barrier_at));
    for (int t = 0; t < 64; t++) y[t] = tile[0][t] + tile[1][t] + tile[2][t] + tile[3][t];
}
KERNEL(bulk) { in_bulk<true>(y, pieces, flags); }
KERNEL(bulk_reduction) { in_bulk<true, true>(y, pieces, flags); }
KERNEL(bulk_no_wait) { in_bulk<false>(y, pieces, flags); }
