// Barriers in shared memory. Operand 0 is the result, if there is one, and operand 1 the address.
// A relaxed arrival or wait orders accesses as the default one does. That may hide a race, but never invents one.
#pragma once

#include "agents.h"

constexpr i64 MOST_MBARRIER_COUNT = (1 << 20) - 1;
constexpr i64 MOST_TIMEOUTS = 1000;  // with nothing gained, after which a wait is taken never to end

inline u32 in_block(u32 rank, u32 address) { return (rank + 1) << 24 | (address & 0xFFFFFF); }

inline Mbarrier& mbarrier_at(Step& s, int lane, u32 address) {
    find_shared(s, lane, address, 8);
    return agents_of(s).mbarriers[address >> 24 ? address : in_block(&s.block() - s.cluster().blocks.data(), address)];
}

inline Mbarrier& find_mbarrier(Step& s, int lane, u32 address) {
    Mbarrier& barrier = mbarrier_at(s, lane, address);
    if (!barrier.is_valid) throw s.finding("no mbarrier", lane);
    const int warp = barrier.initializer / 32;
    if (warp == s.warp.index || barrier.initialized_when <= s.warp.clock[warp]) return barrier;
    Finding early = s.finding("early mbarrier", lane);
    early.other_pc = barrier.initialized_at, early.other_thread = s.cluster().thread_in_block(barrier.initializer);
    throw early;
}

// Looks a barrier up once for the lanes that name it in a row.
template <class F> void for_mbarriers(Step& s, F visit) {
    const Lanes& addresses = s[1].low;
    for (u32 rest = s.lanes; rest;) {
        const int first = __builtin_ctz(rest);
        const u32 alike = rest & lanes_where([&](int part) { return addresses.parts[part] == addresses[first]; });
        visit(find_mbarrier(s, first, addresses[first]), alike);
        rest &= ~alike;
    }
}

// The warp then gives way, so that waiters see this phase before it can end the next.
inline void end_phase_if_complete(Step& s, Mbarrier& barrier) {
    s.run.progress();
    if (barrier.pending || barrier.bytes) return;
    if (barrier.agent) learn(barrier.arriving, *barrier.agent, barrier.time);
    barrier.passed = barrier.arriving, barrier.pending = barrier.expected;
    barrier.phase++, barrier.time++;
    for (Warp* sleeper : barrier.sleepers) sleeper->asleep = 0;
    barrier.sleepers.clear();
    s.warp.yielded = ALL_LANES, s.send(s.lanes, s.pc + 1);
}

inline void expect_bytes(Step& s, int lane, Mbarrier& barrier, i64 bytes) {
    barrier.bytes += bytes;
    if (std::abs(barrier.bytes) > MOST_MBARRIER_COUNT) throw s.finding("operand", lane);
}

inline void complete_bytes(Step& s, int lane, Mbarrier& barrier, i64 bytes) {
    expect_bytes(s, lane, barrier, -bytes);
    end_phase_if_complete(s, barrier);
}

HANDLER(mbarrier_init) {
    FOR_LANES(lane, s.lanes) {
        Mbarrier& barrier = mbarrier_at(s, lane, s[1][lane]);
        const u32 count = s[2][lane];
        if (!count || count > MOST_MBARRIER_COUNT) throw s.finding("operand", lane);
        barrier.is_valid = true, barrier.expected = barrier.pending = count, barrier.bytes = barrier.phase = 0;
        barrier.time++, barrier.arriving.clear(), barrier.passed.clear();
        barrier.initializer = s.thread(lane), barrier.initialized_at = s.pc;
        barrier.initialized_when = s.warp.clock[s.warp.index] + 1;
    }
}

HANDLER(mbarrier_inval) { FOR_LANES(lane, s.lanes) mbarrier_at(s, lane, s[1][lane]).is_valid = false; }

// With a mode, the bytes have come. Without, they are expected.
HANDLER(mbarrier_bytes) {
    for_mbarriers(s, [&](Mbarrier& barrier, u32 lanes) {
        FOR_LANES(lane, lanes) complete_bytes(s, lane, barrier, (s.in.mode ? 1 : -1) * i64(u32(s[2][lane])));
    });
}

// The state, the address, the count, and the bytes to expect. With a mode, later phases expect as many fewer.
// A state is the phase, with the pending count above it.
HANDLER(mbarrier_arrive) {
    for_mbarriers(s, [&](Mbarrier& barrier, u32 lanes) {
        s.warp.release(barrier.arriving);
        FOR_LANES(lane, lanes) {
            const u32 count = s[2][lane];
            if (count > barrier.pending) throw s.finding("too many arrivals", lane);
            expect_bytes(s, lane, barrier, u32(s[3][lane]));
            s[0][lane] = barrier.pending << 32 | barrier.phase;
            barrier.pending -= count, barrier.expected -= s.in.mode ? count : 0;
            end_phase_if_complete(s, barrier);
        }
    });
}

// On a GPU the phase could then still be going on, though here it may be over.
inline bool is_news(const Mbarrier& barrier, const Warp& warp) {
    for (size_t other = 0; other < barrier.passed.size(); other++)
        if (int(other) != warp.index && barrier.passed[other] > warp.clock[other]) return true;
    return false;
}

// Whether the phase has ended, the address, and the phase's parity or state. A lane is first told "no" wherever a GPU
// could say so, which exposes code that ignores the answer. If it asks again, it sleeps, as it may on a GPU, until
// the phase ends or nothing else in the cluster can run.
HANDLER(mbarrier_wait) {
    for_mbarriers(s, [&](Mbarrier& barrier, u32 lanes) {
        u32 ended = 0;
        FOR_LANES(lane, lanes) ended |= ((s[2][lane] ^ barrier.phase) & 1) << lane;
        const u32 news = is_news(barrier, s.warp) ? ended : 0, refused = lanes & ~s.warp.told_no & (news | ~ended);
        const u32 waiting = lanes & ~(ended | refused | s.warp.timed_out);
        ended &= ~refused;
        s.warp.timed_out &= ~lanes, s.warp.told_no = (s.warp.told_no & ~news) | refused;
        FOR_LANES(lane, lanes & ~waiting) s[0][lane] = ended >> lane & 1;
        if (ended) join(s.warp.clock, barrier.passed);
        if (waiting) fall_asleep(s, waiting), barrier.sleepers.push_back(&s.warp);
    });
}

// The thread's cp.async so far become the barrier's writes. Its own later wait for them serves as well.
HANDLER(mbarrier_track_copies) {
    for_mbarriers(s, [&](Mbarrier& barrier, u32 lanes) {
        const Warp& agent = engage(s, __builtin_ctz(lanes), barrier.agent);
        s.warp.release(barrier.arriving);
        join(barrier.arriving, s.warp.handed_over);
        learn(s.warp.handed_over, agent, barrier.time);
        settle_logged_copies(s.warp, 0, [=](const LaneAccesses&) { return lanes; });
        FOR_LANES(lane, lanes) {
            for (const Copy& copy : s.warp.copies[lane])
                for (Access& write : copy.chunk->writes)
                    if (write.time == IN_FLIGHT && write.thread == s.thread(lane)) write.thread = 32 * agent.index, write.time = barrier.time;
            s.warp.copies[lane].clear();
        }
    });
}

// For a cluster in which nothing can run. Whether any thread was waiting for an mbarrier, and is now told "no".
// Throws if that has long been of no use, naming first a barrier that lacks bytes, since others follow from it.
inline bool time_out_waits(const Run& run, Cluster& cluster) {
    if (!cluster.agents) return false;
    Agents& agents = *cluster.agents;
    agents.timeouts = agents.progress_at_timeout == run.last_progress ? agents.timeouts + 1 : 0;
    agents.progress_at_timeout = run.last_progress;
    std::vector<Finding> waits;
    for (auto& [address, barrier] : agents.mbarriers) {
        for (Warp* warp : barrier.sleepers) {
            if (!warp->asleep) continue;
            const int lane = __builtin_ctz(warp->asleep), thread = cluster.thread_in_block(32 * warp->index + lane);
            const Finding wait{"mbarrier deadlock", int(warp->pcs[lane]), warp->block->index, thread, u64(barrier.pending), barrier.bytes};
            waits.insert(barrier.bytes ? waits.begin() : waits.end(), wait);
            warp->timed_out = warp->asleep, warp->asleep = 0;
        }
        barrier.sleepers.clear();
    }
    if (waits.empty() || agents.timeouts < MOST_TIMEOUTS) return !waits.empty();
    Finding found = waits[0];
    for (const Finding& other : waits)
        if (other.pc != found.pc) found.other_pc = other.pc, found.other_thread = other.thread;
    throw found;
}
