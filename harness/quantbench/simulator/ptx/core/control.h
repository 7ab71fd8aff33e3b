// Branches, barriers, and the instructions that the lanes of a warp do together.
#pragma once

#include "transfers.h"

HANDLER(branch) {
    s.send(s.lanes, s.in.mode);
    if (s.in.mode > s.pc) return;
    if (s.cluster().instructions > s.run.launch.patience || s.run.has_stalled()) throw s.finding("endless", s.first_lane());
    // A loop that polls may be waiting for someone else, who must get a turn.
    s.warp.spinning |= s.warp.polled & s.lanes;
    s.warp.polled &= ~s.lanes;
}

HANDLER(nothing) {}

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
    warp.votes += __builtin_popcount(s.lanes & true_lanes(s[2].low));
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
    s.hold(waiting);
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
inline bool gather(Step& s, const Lanes* members, u32 elsewhere = 0) {
    const u32 absent = s.warp.live & ~(s.lanes | elsewhere);
    u32 waiting = absent ? s.lanes : 0;
    if (members) {
        const u32 strangers = s.lanes & lanes_where([&](int part) { return (members->parts[part] >> LANE_NUMBERS.parts[part] & 1) == 0; });
        if (strangers) throw s.finding("not a member", __builtin_ctz(strangers));
        if (absent) waiting &= lanes_where([&](int part) { return (members->parts[part] & absent) != 0; });
    }
    s.hold(waiting);
    s.warp.parked |= waiting, s.lanes &= ~waiting;
    if (s.lanes) s.warp.synchronize();
    return s.lanes;
}

// Unlike the instructions below, it also meets lanes that are at another __syncwarp.
HANDLER(syncwarp) {
    Warp& warp = s.warp;
    warp.at_syncwarp &= ~s.lanes;
    gather(s, &s[0].low, warp.at_syncwarp);
    u32 met = 0;
    if (warp.at_syncwarp) FOR_LANES(lane, s.lanes) met |= s[0][lane] & warp.at_syncwarp;
    FOR_LANES(lane, met) warp.pcs[lane]++;
    warp.parked &= ~met, warp.at_syncwarp = (warp.at_syncwarp & ~met) | s.diverted;
    if (met) s.send(s.lanes, s.pc + 1);
}

HANDLER(active_mask) { FOR_LANES(lane, s.lanes) s[0][lane] = s.lanes; }

enum Shuffle { FROM_BELOW, FROM_ABOVE, BUTTERFLY, INDEXED };

// d, whether the source was in range, a, b, c, members. What an absent lane gives is undefined: here, a NaN.
HANDLER(shuffle) {
    if (!gather(s, &s[5].low)) return;
    const Lanes &values = s[2].low, &bs = s[3].low, &cs = s[4].low;
    Lanes sources, are_in_range, results;
    FOR_PARTS(part) {
        const Ints lane = Ints(LANE_NUMBERS.parts[part]), b = Ints(bs.parts[part]) & 31, c = Ints(cs.parts[part]);
        const Ints segment = c >> 8 & 31, first = lane & segment, bound = first | (c & 31 & ~segment);
        const Ints choices[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)}, choice = choices[s.in.mode];
        const Ints is_in_range = s.in.mode == FROM_BELOW ? choice >= bound : choice <= bound;
        sources.parts[part] = Words(is_in_range ? choice : lane), are_in_range.parts[part] = Words(is_in_range & 1);
    }
    UNROLLED for (int lane = 0; lane < 32; lane++) results[lane] = values[sources[lane]];
    assign(s[0].low, s.lanes, [&](int part) { return results.parts[part] | ((splat(s.lanes) >> sources.parts[part] & 1) - 1); });
    copy(s[1].low, s.lanes, are_in_range);
}

// d, a, members. `fold` gives a lane its result from the values of its members.
template <class F> void across_members(Step& s, F fold) {
    if (!gather(s, &s[2].low)) return;
    u64 results[32];
    const Register values = s[1], members = s[2];
    FOR_LANES(lane, s.lanes) results[lane] = fold(values, members.low[lane] & s.lanes, lane);
    FOR_LANES(lane, s.lanes) s[0][lane] = results[lane];
}

HANDLER(ballot) {
    across_members(s, [votes = true_lanes(s[1].low)](Register, u32 members, int) { return votes & members; });
}

// With a mode, the members if all agree and otherwise none.
HANDLER(match) {
    across_members(s, [&](Register values, u32 members, int lane) {
        u32 alike = 0;
        FOR_LANES(other, members) alike |= u32(!s.type().extend(values[other] ^ values[lane])) << other;
        return s.in.mode && alike != members ? 0 : alike;
    });
}

#define REDUCTION(name, result)                                                      \
    HANDLER(reduce_##name) {                                                         \
        across_members(s, [type = s.type()](Register values, u32 members, int) {     \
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
