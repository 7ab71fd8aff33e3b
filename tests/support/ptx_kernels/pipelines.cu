// Pipelines of mbarriers, bulk copies and wgmma. Each is a template, whose instances have one fault or none.
using Word = unsigned;
using Barrier = unsigned long long;

#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")
#define AT(pointer) "r"(Word(__cvta_generic_to_shared(pointer)))
#define INIT(barrier, count) PTX("mbarrier.init.shared.b64 [%0], %1", AT(barrier), "r"(count))
#define ARRIVE(barrier) PTX("mbarrier.arrive.shared.b64 _, [%0]", AT(barrier))
#define EXPECT(barrier, bytes) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1", AT(barrier), "r"(bytes))
#define WAIT(barrier, parity) \
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::AT(barrier), "r"(parity) : "memory")
#define LOAD(to, from, bytes, barrier) \
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]", AT(to), "l"(from), "r"(bytes), AT(barrier))
#define CLUSTER_SYNC() PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait")
#define KERNEL(name, call) extern "C" __global__ void name(const Word* in, Word* out) { call(in, out); }

enum Fault { NONE, NO_WAIT, NO_RELEASE, EARLY_RELEASE, FEW_BYTES, MANY_BYTES, NO_SYNC, NO_INIT, FEW_ARRIVALS, OWN_RELEASE, ASKS_ONCE };
constexpr int STEPS = 8;

__device__ Word in_block(const void* pointer, int rank) {
    Word address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : AT(pointer), "r"(rank));
    return address;
}

// Warp 0 loads rows of 128 words, and the next warpgroup adds them up.
template <Fault FAULT> __device__ void add_rows(const Word* in, Word* out) {
    __shared__ alignas(16) Word rows[2][128];
    __shared__ Barrier full[2], empty[2];
    if (threadIdx.x < 2 && FAULT != NO_INIT) {
        INIT(full + threadIdx.x, 1);  // init
        INIT(empty + threadIdx.x, FAULT == FEW_ARRIVALS ? 129 : 128);
        PTX("fence.mbarrier_init.release.cluster");
    }
    if (FAULT != NO_SYNC) __syncthreads();
    if (threadIdx.x < 128) {
        PTX("setmaxnreg.dec.sync.aligned.u32 40");
        for (int step = 0; step < STEPS && threadIdx.x == 0; step++) {
            if (FAULT != NO_RELEASE) WAIT(empty + step % 2, (step / 2 + 1) % 2);  // wait for room
            EXPECT(full + step % 2, FAULT == FEW_BYTES ? 256 : FAULT == MANY_BYTES ? 528 : 512);
            LOAD(rows[step % 2], in + 128 * step, 256, full + step % 2);  // load
            LOAD(rows[step % 2] + 64, in + 128 * step + 64, 256, full + step % 2);  // load
        }
        return;
    }
    Word sum = 0;
    for (int step = 0; step < STEPS; step++) {
        if (FAULT == ASKS_ONCE) asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%0], %1;}" ::AT(full + step % 2), "r"(step / 2 % 2) : "memory");
        else if (FAULT != NO_WAIT) WAIT(full + step % 2, step / 2 % 2);  // wait for data
        if (FAULT == EARLY_RELEASE) ARRIVE(empty + step % 2);
        sum += rows[step % 2][threadIdx.x - 128];  // read
        if (FAULT != EARLY_RELEASE) ARRIVE(empty + step % 2);
    }
    out[threadIdx.x - 128] = sum;
}
KERNEL(specialized, add_rows<NONE>)
KERNEL(no_wait, add_rows<NO_WAIT>)
KERNEL(asks_once, add_rows<ASKS_ONCE>)
KERNEL(no_release, add_rows<NO_RELEASE>)
KERNEL(early_release, add_rows<EARLY_RELEASE>)
KERNEL(few_bytes, add_rows<FEW_BYTES>)
KERNEL(many_bytes, add_rows<MANY_BYTES>)
KERNEL(few_arrivals, add_rows<FEW_ARRIVALS>)
KERNEL(no_sync, add_rows<NO_SYNC>)
KERNEL(no_init, add_rows<NO_INIT>)

__device__ bool has_ended(const Barrier* barrier) {
    Word answer;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}" : "=r"(answer) : AT(barrier) : "memory");
    return answer;
}

// One loop asks two barriers, until both say yes in the same round.
extern "C" __global__ void polls_two(const Word* in, Word* out) {
    __shared__ alignas(16) Word rows[STEPS][128];
    __shared__ Barrier full[2];
    if (threadIdx.x < 2) INIT(full + threadIdx.x, 1);
    __syncthreads();
    if (threadIdx.x < 2) {
        EXPECT(full + threadIdx.x, 256 * STEPS);
        LOAD(rows[STEPS / 2 * threadIdx.x], in + 64 * STEPS * threadIdx.x, 256 * STEPS, full + threadIdx.x);
    }
    if (threadIdx.x < 128) return;
    while (!(has_ended(full) & has_ended(full + 1))) {}
    for (int step = 0; step < STEPS; step++) out[threadIdx.x - 128] += rows[step][threadIdx.x - 128];
}

// Each of two blocks loads half of a row for both.
template <Fault FAULT> __device__ void share_rows(const Word* in, Word* out) {
    __shared__ alignas(16) Word row[128];
    __shared__ Barrier full, empty;
    if (threadIdx.x == 0) {
        INIT(&full, 1);
        INIT(&empty, FAULT == OWN_RELEASE ? 1 : 2);
    }
    CLUSTER_SYNC();
    Word sum = 0;
    for (int step = 0; step < STEPS; step++) {
        if (threadIdx.x == 0) {
            EXPECT(&full, 512);
            WAIT(&empty, (step + 1) % 2);
            const Word *to = row + 64 * blockIdx.x, *from = in + 128 * step + 64 * blockIdx.x;
            PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 256, [%2], 3", AT(to), "l"(from), AT(&full));  // multicast
        }
        WAIT(&full, step % 2);
        sum += row[threadIdx.x % 128];  // read of multicast
        __syncthreads();
        if (FAULT == OWN_RELEASE ? threadIdx.x == blockIdx.x : threadIdx.x < 2)
            PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0]", "r"(in_block(&empty, threadIdx.x)));
    }
    CLUSTER_SYNC();
    out[threadIdx.x % 128] = sum;
}
KERNEL(multicast, share_rows<NONE>)
KERNEL(own_release, share_rows<OWN_RELEASE>)

// Each thread reads what it copied itself, and what another did.
template <Fault FAULT, bool ADDS_ARRIVAL> __device__ void copy_rows(const Word* in, Word* out) {
    __shared__ Word rows[STEPS][256];
    __shared__ Barrier full;
    if (threadIdx.x == 0) INIT(&full, 256);
    __syncthreads();
    Word sum = 0;
    for (int step = 0; step < STEPS; step++) {
        PTX("cp.async.ca.shared.global [%0], [%1], 4", AT(&rows[step][threadIdx.x]), "l"(in + 128 * step + threadIdx.x % 128));  // copy
        if (ADDS_ARRIVAL) PTX("cp.async.mbarrier.arrive.shared.b64 [%0]; mbarrier.arrive.shared.b64 _, [%0]", AT(&full));
        else PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0]", AT(&full));
        if (FAULT == NO_WAIT) __syncthreads();
        else WAIT(&full, step % 2);
        sum += rows[step][threadIdx.x ^ 128];  // read of copy
    }
    out[threadIdx.x % 128] = sum;
}
KERNEL(tracked, (copy_rows<NONE, false>))
KERNEL(tracked_with_arrival, (copy_rows<NONE, true>))
KERNEL(barrier_for_a_wait, (copy_rows<NO_WAIT, false>))

// Rows are added to the output by bulk stores, from two buffers.
template <int PENDING, bool FENCES = true> __device__ void store_rows(const Word* in, Word* out) {
    __shared__ alignas(16) Word rows[2][128];
    for (int step = 0; step < STEPS; step++) {
        PTX("cp.async.bulk.wait_group.read %0", "n"(PENDING));
        __syncthreads();
        if (threadIdx.x < 128) rows[step % 2][threadIdx.x] = in[128 * step + threadIdx.x];  // refill
        if (FENCES) PTX("fence.proxy.async.shared::cta");
        __syncthreads();
        if (threadIdx.x == 0) PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%0], [%1], 512", "l"(out), AT(rows[step % 2]));  // store
        PTX("cp.async.bulk.commit_group");
    }
    PTX("cp.async.bulk.wait_group 0");
}
KERNEL(stores, store_rows<1>)
KERNEL(no_proxy_fence, (store_rows<1, false>))
KERNEL(store_not_awaited, store_rows<2>)

// Block 1 sends block 0 the first row by st.async, and then the others as sums.
extern "C" __global__ void sends(const Word* in, Word* out) {
    __shared__ alignas(16) Word sum[128], rows[STEPS][128];
    __shared__ Barrier first, others;
    if (threadIdx.x == 0) {
        INIT(&first, 1);
        INIT(&others, 1);
    }
    for (int i = threadIdx.x; i < 128 * STEPS; i += 256) rows[i / 128][i % 128] = in[i];
    CLUSTER_SYNC();
    if (blockIdx.x == 1 && threadIdx.x < 128)
        PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2]", "r"(in_block(sum + threadIdx.x, 0)), "r"(in[threadIdx.x]), "r"(in_block(&first, 0)));
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        EXPECT(&first, 512);
        EXPECT(&others, 512 * (STEPS - 1));
        WAIT(&first, 0);
    }
    CLUSTER_SYNC();
    if (blockIdx.x == 1 && threadIdx.x > 0 && threadIdx.x < STEPS)
        PTX("cp.reduce.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes.add.u32 [%0], [%1], 512, [%2]", "r"(in_block(sum, 0)), AT(rows[threadIdx.x]), "r"(in_block(&others, 0)));
    if (blockIdx.x == 0) {
        WAIT(&others, 0);
        out[threadIdx.x % 128] = sum[threadIdx.x % 128];
    }
    CLUSTER_SYNC();
}

// Ones [64, 32] times the bytes of each row, as B [8, 32]. One thread gives a stage back for its whole warpgroup.
template <Fault FAULT> __device__ void multiply_rows(const Word* in, Word* out) {
    __shared__ alignas(128) Word rows[2][64];
    __shared__ Barrier full[2], empty[2];
    if (threadIdx.x < 2) {
        INIT(full + threadIdx.x, 1);
        INIT(empty + threadIdx.x, 1);
    }
    __syncthreads();
    for (int step = 0; step < STEPS && threadIdx.x == 0; step++) {
        WAIT(empty + step % 2, (step / 2 + 1) % 2);
        EXPECT(full + step % 2, 256);
        LOAD(rows[step % 2], in + 64 * step, 256, full + step % 2);  // load of B
    }
    if (threadIdx.x < 128) return;
    Word d[4] = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
        if (FAULT != NO_WAIT || threadIdx.x < 224) WAIT(full + step % 2, step / 2 % 2);
        const Barrier b = __cvta_generic_to_shared(rows[step % 2]) / 16 | 8 << 16;
        PTX("wgmma.fence.sync.aligned");
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1;" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(0x01010101), "l"(b));  // product
        PTX("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0", "n"(FAULT == EARLY_RELEASE ? 2 : 1));
        if (step && threadIdx.x == 128) ARRIVE(empty + (step - 1) % 2);
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]));
    out[threadIdx.x % 4 * 2] = d[0], out[threadIdx.x % 4 * 2 + 1] = d[3];
}
KERNEL(products, multiply_rows<NONE>)
KERNEL(one_warp_does_not_wait, multiply_rows<NO_WAIT>)
KERNEL(released_while_multiplying, multiply_rows<EARLY_RELEASE>)
