// Warps, blocks and clusters, with their shared memory and their clocks.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "interface.h"

// One thread's access to some of the 16 bytes of a Chunk.
struct Access {
    u16 thread;      // within the cluster
    u16 bytes;       // a mask
    u16 contested;   // bytes of this write that another replaced, with nothing to say which came first
    bool is_atomic;
    u32 time;        // of its warp
    u32 serial;      // a read's place among its thread's reads, or a cp.async's group
    int pc;
};

struct Chunk {
    u8 previous[16];
    u16 written = 0, has_previous = 0;
    bool is_used = false;
    std::vector<Access> writes, reads;
};

// For history.h. A byte's mark is one of these, or an index into SharedMemory::entries.
using Mark = u16;
enum : Mark { UNDECLARED, UNWRITTEN, IN_CHUNK, FIRST_ENTRY };

struct WarpAccess {
    u32 lanes, time;
    int pc;
    u16 warp;
    u8 size;
    bool writes, is_of_an_agent;
    bool may_overlap;  // two of its lanes
};

struct LaneAccesses { Lanes offsets, serials; };

struct Entry {
    u32 turn, replaced_in;  // in which `successor` was found, and in which a write was found to be in order
    u16 access;             // in the log
    Mark earlier, write;    // the next entry of its list, and the first that is a write; or 0
    Mark successor;         // the mark after the access in hand, or 0 if that is left to shared.h
};

struct SharedMemory {
    std::vector<u8> values;
    std::vector<Mark> marks;
    std::vector<Chunk> chunks;
    std::vector<u32> used_chunks;
    std::vector<WarpAccess> log;
    std::vector<LaneAccesses> lane_log;  // at least as long
    std::unique_ptr<Entry[]> entries;
    u32 entry_count = 0, turn = 0;

    Chunk& use_chunk(u32 index) {
        if (!chunks[index].is_used) chunks[index].is_used = true, used_chunks.push_back(index);
        return chunks[index];
    }

    void clear_log() { log.clear(), entry_count = FIRST_ENTRY, turn = 0, std::fill_n(entries.get(), FIRST_ENTRY, Entry{}); }

    void reset(const std::vector<Mark>& initial) {
        for (u32 index : used_chunks) {
            Chunk& chunk = chunks[index];
            chunk.written = chunk.has_previous = chunk.is_used = 0, chunk.writes.clear(), chunk.reads.clear();
        }
        used_chunks.clear(), marks = initial, values.assign(marks.size(), 0), chunks.resize(marks.size() / 16);
        if (marks.empty()) return;
        if (!entries) entries.reset(new Entry[1 << 16]);
        clear_log();
    }
};

// A vector clock. Each warp counts its own synchronizations, and knows up to which count every other warp's accesses
// come before its own.
using Clock = std::vector<u32>;

inline void join(Clock& into, const Clock& from) {
    into.resize(std::max(into.size(), from.size()));
    for (size_t warp = 0; warp < from.size(); warp++) into[warp] = std::max(into[warp], from[warp]);
}

struct Block;
struct Cluster;
struct Agents;
struct Events;
struct Hearsay;
struct Shadow;
struct Copy { Chunk* chunk; u32 group; };

// A register's halves lie apart, so that most instructions touch only the low one.
struct Register {
    Lanes &low, &high;

    struct Lane {
        u32 &low, &high;

        operator u64() const { return u64(high) << 32 | low; }
        void operator=(u64 value) { low = value, high = value >> 32; }
        void operator=(const Lane& other) { *this = u64(other); }
    };

    Lane operator[](int lane) const { return {low[lane], high[lane]}; }
};

struct Warp {
    Block* block;
    int index;  // within the cluster
    bool is_an_agent = false;
    std::vector<Lanes> registers;  // the low halves, then the high ones
    Lanes *low, *high;
    std::vector<u8> local;  // [32, local_bytes]
    Lanes pcs = {};
    Clock clock;

    // Masks of lanes.
    u32 live = 0;
    u32 parked = 0, at_syncwarp = 0;  // until other lanes reach a warp-wide instruction
    u32 at_barrier = 0, at_cluster_barrier = 0, arrived_in_cluster = 0, passed_in_cluster = 0;
    u32 polled = 0, spinning = 0;
    u32 asleep = 0, timed_out = 0;  // at an mbarrier or a wgmma
    u32 told_no = 0;                // by an mbarrier, with no news from any since
    u32 yielded = 0;                // until its next turn

    int last_poll = 0;  // a pc

    int barrier = 0, barrier_threads = 0, votes = 0;
    bool only_arrives = false, has_arrived = false;

    Lanes reads = {}, groups = {};
    std::vector<Copy> copies[32];  // in flight
    u32 copying = 0;               // lanes that may have some
    std::vector<u32> logged_copies;  // likewise, in its block's log
    Clock handed_over;             // when those that an mbarrier tracks are over

    std::shared_ptr<Hearsay> hearsay;
    bool has_waited = false;  // for the launch before
    bool has_updated_shared = false;

    u32 runnable() const { return live & ~(parked | at_barrier | at_cluster_barrier | spinning | asleep | yielded); }
    void add_copy(int lane, Copy copy) { copies[lane].push_back(copy), copying |= 1u << lane; }
    void synchronize() { clock[index]++; }
    void release(Clock& into) { synchronize(), join(into, clock); }
};

struct Barrier {
    int warps = 0, threads = 0, votes = 0;
    Clock clock;
};

struct Block {
    Cluster* cluster;
    i64 index;  // within the grid
    int live_warps;
    std::vector<Warp> warps;
    SharedMemory shared;
    Barrier barriers[16];
    Clock exited;
    bool has_launched_dependents = false;
};

struct Cluster {
    std::vector<Block> blocks;
    Clock fenced, arriving, passed;
    Clock before_proxy_fence;  // the writes that bulk stores can see
    i64 instructions = 0;  // since it last wrote a byte of global memory that the launch had not yet written
    u32 number = 0;        // in Events, once it has any
    bool has_observed = false;
    std::shared_ptr<Agents> agents;
    std::map<int, int> issuers;  // by the index of an agent, the thread that last set it to work

    // An agent's accesses are blamed on that thread.
    int answerable(int thread) const { return issuers.count(thread / 32) ? issuers.at(thread / 32) : thread; }
    int thread_in_block(int thread) const { return answerable(thread) % (32 * blocks[0].warps.size()); }
};
