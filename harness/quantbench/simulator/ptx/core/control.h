// Branches, barriers, and the instructions that the lanes of a warp do together.
#pragma once

#include "memory.h"

HANDLER(branch) {
    s.send(s.lanes, s.in.mode);
    if (s.in.mode > s.pc) return;
    if (s.cluster().instructions > s.run.launch.patience || s.run.has_stalled()) throw s.finding("endless", s.first_lane());
    // A loop that polls may be waiting for someone else, who must get a turn.
    s.warp.spinning |= s.warp.polled & s.lanes;
    s.warp.polled &= ~s.lanes;
}

HANDLER(sleep) { s.poll(); }

HANDLER(clock) { FOR_LANES(lane, s.lanes) s[0][lane] = s.run.instructions; }

// The Python side knows why: a trap, a failed assert, or an instruction that it could not translate.
HANDLER(stop) { throw s.finding("stop", s.first_lane()); }

inline void open_barrier_if_full(Block& block, int id) {
    Barrier& barrier = block.barriers[id];
    const bool is_for_all = !barrier.threads || barrier.threads == 32 * int(block.warps.size());
    if (!barrier.warps || 32 * barrier.warps < (is_for_all ? 32 * block.live_warps : barrier.threads)) return;
    join(barrier.clock, block.exited);
    for (Warp& warp : block.warps) {
        if (!warp.has_arrived || warp.barrier != id) continue;
        warp.at_barrier = 0, warp.has_arrived = false, warp.votes = barrier.votes;
        join(warp.clock, barrier.clock);
    }
    barrier.warps = barrier.votes = 0;
}

// A barrier counts whole warps, and a warp arrives when all its living lanes have.
inline void arrive_if_whole(Warp& warp) {
    if (!warp.live || warp.at_barrier != warp.live || warp.has_arrived) return;
    Barrier& barrier = warp.block->barriers[warp.barrier];
    barrier.warps++, barrier.threads = warp.barrier_threads, barrier.votes += warp.votes;
    warp.release(barrier.clock);
    if (warp.only_arrives) warp.at_barrier = 0;
    else warp.has_arrived = true;
    open_barrier_if_full(*warp.block, warp.barrier);
}

// Its number, its count of threads or 0 for all, and the lane's vote. With a mode it does not wait.
HANDLER(barrier) {
    Warp& warp = s.warp;
    const u32 id = s[0][s.first_lane()], threads = s[1][s.first_lane()];
    if (id >= 16 || threads % 32) throw s.finding("operand", s.first_lane());
    if (warp.at_barrier && warp.barrier != int(id)) throw s.finding("deadlock", s.first_lane());
    if (!warp.at_barrier) warp.votes = 0;
    FOR_LANES(lane, s.lanes) warp.votes += s[2][lane] & 1;
    warp.barrier = id, warp.barrier_threads = threads, warp.only_arrives = s.in.mode;
    warp.at_barrier |= s.lanes;
    s.send(s.lanes, s.pc + 1);
    arrive_if_whole(warp);
}

HANDLER(barrier_votes) { FOR_LANES(lane, s.lanes) s[0][lane] = s.warp.votes; }

inline void open_cluster_barrier_if_full(Cluster& cluster) {
    for (Block& block : cluster.blocks)
        for (Warp& warp : block.warps)
            if (warp.live & ~warp.arrived_in_cluster) return;
    cluster.passed = cluster.arriving;
    for (Block& block : cluster.blocks) {
        join(cluster.passed, block.exited);
        for (Warp& warp : block.warps) {
            warp.passed_in_cluster |= warp.arrived_in_cluster;
            warp.arrived_in_cluster = warp.at_cluster_barrier = 0;
        }
    }
}

HANDLER(cluster_arrive) {
    s.warp.arrived_in_cluster |= s.lanes;
    s.warp.release(s.cluster().arriving);
    open_cluster_barrier_if_full(s.cluster());
}

HANDLER(cluster_wait) {
    const u32 waiting = s.lanes & ~s.warp.passed_in_cluster;
    s.warp.passed_in_cluster &= ~s.lanes, s.warp.at_cluster_barrier |= waiting;
    s.send(waiting, s.pc);
    join(s.warp.clock, s.cluster().passed);
}

// Nothing waits for a thread that has exited.
HANDLER(exit) {
    Warp& warp = s.warp;
    warp.live &= ~s.lanes, warp.parked = warp.at_syncwarp = 0;
    s.send(s.lanes, s.pc);
    s.run.progress();
    arrive_if_whole(warp);
    if (!warp.live) {
        s.block().live_warps--;
        warp.release(s.block().exited);
        for (int id = 0; id < 16; id++) open_barrier_if_full(s.block(), id);
    }
    open_cluster_barrier_if_full(s.cluster());
}

// Parks the lanes whose members are not all here. Whether any are left to go on.
inline bool gather(Step& s, const u64* members, u32 elsewhere = 0) {
    const u32 absent = s.warp.live & ~(s.lanes | elsewhere);
    u32 waiting = 0;
    FOR_LANES(lane, s.lanes) {
        if (members && !(members[lane] >> lane & 1)) throw s.finding("not a member", lane);
        if ((members ? members[lane] : ALL_LANES) & absent) waiting |= 1u << lane;
    }
    s.send(waiting, s.pc);
    s.warp.parked |= waiting, s.lanes &= ~waiting;
    if (s.lanes) s.warp.synchronize();
    return s.lanes;
}

// Unlike the instructions below, it also meets lanes that are at another __syncwarp.
HANDLER(syncwarp) {
    Warp& warp = s.warp;
    warp.at_syncwarp &= ~s.lanes;
    gather(s, s[0], warp.at_syncwarp);
    u32 met = 0;
    FOR_LANES(lane, s.lanes) met |= s[0][lane] & warp.at_syncwarp;
    FOR_LANES(lane, met) warp.pcs[lane]++;
    warp.parked &= ~met, warp.at_syncwarp = (warp.at_syncwarp & ~met) | s.diverted;
    if (met) s.send(s.lanes, s.pc + 1);
}

HANDLER(active_mask) { FOR_LANES(lane, s.lanes) s[0][lane] = s.lanes; }

enum Shuffle { FROM_BELOW, FROM_ABOVE, BUTTERFLY, INDEXED };

// d, whether the source was in range, a, b, c, members. What an absent lane gives is undefined: here, a NaN.
HANDLER(shuffle) {
    if (!gather(s, s[5])) return;
    Register values;
    memcpy(values.lanes, s[2], sizeof values);
    FOR_LANES(each, s.lanes) {
        const int lane = each, b = s[3][lane] & 31, clamp = s[4][lane] & 31, segment = s[4][lane] >> 8 & 31;
        const int first = lane & segment, bound = first | (clamp & ~segment);
        const int choices[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)};
        const bool is_in_range = s.in.mode == FROM_BELOW ? choices[FROM_BELOW] >= bound : choices[s.in.mode] <= bound;
        const int source = is_in_range ? choices[s.in.mode] : lane;
        s[0][lane] = s.lanes >> source & 1 ? values.lanes[source] : ~0ull, s[1][lane] = is_in_range;
    }
}

// d, a, members. `fold` gives a lane its result from the values of its members.
template <class F> void across_members(Step& s, F fold) {
    if (!gather(s, s[2])) return;
    Register results;
    const u64 *values = s[1], *members = s[2];
    FOR_LANES(lane, s.lanes) results.lanes[lane] = fold(values, u32(members[lane]) & s.lanes, lane);
    FOR_LANES(lane, s.lanes) s[0][lane] = results.lanes[lane];
}

HANDLER(ballot) {
    across_members(s, [](const u64* values, u32 members, int) {
        u64 votes = 0;
        FOR_LANES(other, members) votes |= (values[other] & 1) << other;
        return votes;
    });
}

// With a mode, the members if all agree and otherwise none.
HANDLER(match) {
    across_members(s, [&](const u64* values, u32 members, int lane) {
        u32 alike = 0;
        FOR_LANES(other, members) alike |= u32(!s.type().extend(values[other] ^ values[lane])) << other;
        return s.in.mode && alike != members ? 0 : alike;
    });
}

#define REDUCTION(name, result)                                                      \
    HANDLER(reduce_##name) {                                                         \
        across_members(s, [type = s.type()](const u64* values, u32 members, int) {   \
            u64 a = type.extend(values[__builtin_ctz(members)]);                     \
            FOR_LANES(other, members & (members - 1)) {                              \
                const u64 b = type.extend(values[other]);                            \
                a = (result);                                                        \
            }                                                                        \
            return a;                                                                \
        });                                                                          \
    }

REDUCTION(add, a + b)
REDUCTION(min, type.less(a, b) ? a : b)
REDUCTION(max, type.less(a, b) ? b : a)
REDUCTION(and, a & b)
REDUCTION(or, a | b)
REDUCTION(xor, a ^ b)
