// What touches shared memory while threads go on: bulk copies and wgmma.
//
// The race detector knows only warps. So each such unit is an agent: a Warp that runs no code, and has a place of its
// own in the vector clocks. Its work is done at once, but at a time that a thread learns only by the right wait.
//
//   agent of        its time counts     learned by
//   an mbarrier     phases              mbarrier.try_wait, test_wait
//   a warp          bulk stores         cp.async.bulk.wait_group
//   a warpgroup     products            wgmma.wait_group
#pragma once

#include <deque>
#include <unordered_map>

#include "matrix.h"

constexpr size_t MOST_CLOCKS = (1 << 16) / 32;  // since Access::thread has 16 bits

struct Mbarrier {
    bool is_valid = false;
    Warp* agent = nullptr;
    u32 phase = 0, time = 1;  // the time goes on when the barrier is initialized again
    i64 expected = 0, pending = 0, bytes = 0;
    Clock arriving, passed;
    std::vector<Warp*> sleepers;
    int initializer = 0, initialized_at = 0;  // a thread and a pc
    u32 initialized_when = 0;
};

struct BulkStores {
    Warp* agent = nullptr;
    u32 issued = 0;
    std::deque<u32> groups[32];  // by lane, the time of each that is committed and not yet waited for
};

// An operand of a wgmma, decoded.
struct WgmmaTile {
    int row_stride, k_stride;
    alignas(64) float values[256 * 32];
};

struct Warpgroup {
    Warp* agent = nullptr;
    u32 issued = 0;
    u32 arrived = 0, served = 0;  // masks of its four warps
    Clock finished;               // what comes before the end of the latest product
    WgmmaTile a;
    alignas(64) float b[256 * 32];  // [n / 8, k, the even columns and then the odd]
    struct { u32 committed = 0; std::deque<Clock> groups; } warps[4];
};

struct Agents {
    std::deque<Warp> warps;
    std::map<u32, Mbarrier> mbarriers;                // by address within the cluster
    std::unordered_map<int, BulkStores> bulk_stores;  // by warp
    std::unordered_map<int, Warpgroup> warpgroups;    // by first warp
    i64 timeouts = 0, progress_at_timeout = -1;
};

inline Agents& agents_of(const Step& s) {
    if (!s.cluster().agents) s.cluster().agents = std::make_shared<Agents>();
    return *s.cluster().agents;
}

// Makes it, if this is its first work.
inline Warp& engage(Step& s, int lane, Warp*& agent) {
    if (!agent) {
        const size_t index = s.warp.clock.size();
        if (index == MOST_CLOCKS) throw s.finding("too many mbarriers", lane);
        agent = &agents_of(s).warps.emplace_back();
        agent->index = index, agent->is_an_agent = true;
        for (Block& block : s.cluster().blocks)
            for (Warp& warp : block.warps) warp.clock.resize(index + 1);
    }
    agent->block = &s.block();
    s.cluster().issuers[agent->index] = s.thread(lane);
    return *agent;
}

// Lane 0 of the result makes accesses that come after `after`, and are over at the agent's `time`.
inline Step act(const Step& s, Warp& agent, const Clock& after, u32 time) {
    agent.clock = after;
    agent.clock[agent.index] = time - 1;
    return {s.run, agent, s.in, s.pc, 1};
}

inline void learn(Clock& clock, const Warp& agent, u32 time) {
    clock.resize(std::max<size_t>(clock.size(), agent.index + 1));
    clock[agent.index] = std::max(clock[agent.index], time);
}

// They run this instruction again once they are woken.
inline void fall_asleep(Step& s, u32 lanes) { s.warp.asleep |= lanes, s.hold(lanes); }

// An agent's accesses of 16 bytes each, in order. They are made 32 at a time, and the last by `finish`.
class ChunkAccesses {
    Step& agent;
    const bool writes;
    Lanes offsets;
    u8* places[32];
    alignas(64) u8 values[32][16];
    Block* block = nullptr;
    u32 count = 0;

public:
    ChunkAccesses(Step& agent, bool writes) : agent(agent), writes(writes) {}

    void read(u32 address, u8* to) { places[add(address)] = to; }
    void write(u32 address, const u8* from) { memcpy(values[add(address)], from, 16); }

    OUT_OF_LINE void finish() {
        if (!count) return;
        const u32 all = low_bits(count), first_serial = agent.warp.reads[0];
        auto place = [&](int i) { return SharedPlace{*block, offsets[i], 16}; };
        count_rows(agent, 16 * count);
        JointAccess access(agent, *block, offsets, all, 16);
        if (writes) {
            FOR_LANES(i, access.write(values[0], 16, false)) write_shared(agent, 0, place(i), values[i]);
        } else {
            Lanes serials;
            FOR_PARTS(part) serials.parts[part] = LANE_NUMBERS.parts[part] + first_serial;
            const u32 left = access.read(serials);
            FOR_LANES(i, all & ~left) memcpy(places[i], place(i).values(), 16);
            FOR_LANES(i, left) agent.warp.reads[0] = serials[i], read_shared(agent, 0, place(i), places[i]);
            agent.warp.reads[0] = first_serial + count;
        }
        count = 0;
    }

private:
    INLINE u32 add(u32 address) {
        const SharedPlace place = find_shared(agent, 0, address, 16);
        if (count == 32 || &place.block != block) finish();
        block = &place.block, offsets[count] = place.address;
        return count++;
    }
};
