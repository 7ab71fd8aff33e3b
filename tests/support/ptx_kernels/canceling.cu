// Clusters along x, of one thread to a block, that take over the tiles of clusters that have not started.
#define SHARED(variable) "r"(unsigned(__cvta_generic_to_shared(&variable)))

// tiles [z, y, x, 2] counts each tile's visits, and those by a block that was not launched for it.
extern "C" __global__ void canceling(int* tiles, int waits) {
    __shared__ ulonglong2 answer;
    __shared__ unsigned long long barrier;
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::SHARED(barrier));
    unsigned rank, x = blockIdx.x, y = blockIdx.y, z = blockIdx.z, is_canceled = 1;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    for (int round = 0; is_canceled; round++) {
        int* const counts = tiles + 2 * (x + gridDim.x * (y + gridDim.y * z));
        counts[0]++, counts[1] += round > 0;
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16; barrier.cluster.arrive; barrier.cluster.wait;" ::SHARED(barrier) : "memory");
        if (!rank)
            asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128 [%0], [%1];"
                         ::SHARED(answer), SHARED(barrier) : "memory");
        if (waits)
            asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                         ::SHARED(barrier), "r"(round % 2) : "memory");
        asm volatile("{ .reg .pred p; .reg .b128 loaded, joined; ld.shared.b128 loaded, [%4]; mov.b128 joined, {%5, %6};"
                     "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, loaded; selp.u32 %0, 1, 0, p;"
                     "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%1, %2, _, _}, loaded;"
                     "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::z.b32.b128 %3, joined; }"
                     : "=r"(is_canceled), "+r"(x), "+r"(y), "+r"(z) : SHARED(answer), "l"(answer.x), "l"(answer.y) : "memory");
        x += rank;
    }
}
