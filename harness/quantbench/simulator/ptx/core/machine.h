// The state of a launch. library.py mirrors the structs that cross to Python.
#pragma once

#include <array>
#include <ctime>
#include <map>
#include <memory>
#include <vector>

#include "journal.h"
#include "vectors.h"

// Bits 40 and up of a generic address say what it points into. Each starts in the middle of its range, so that an
// address on either side of a tensor still names it.
enum Space { GENERIC, SHARED, LOCAL, CONSTANT, GLOBAL, FIRST_REGION = 256 };
constexpr u64 start_of(u64 space) { return space << 40 | 1ull << 39; }

enum Flag : u16 {
    GUARD_NEGATED = 1, FLUSHES = 2, SATURATES = 4, RELU = 8, STAYS_FINITE = 16, KEEPS_NAN = 32, TO_INTEGER = 64,
    ORDERS = 128,  // a volatile, acquiring or releasing access
    POLLS = 256,   // a load that passes by L1, as one that waits for another block must
    TRANSPOSED = 512,
    NARROW = 1024,  // nothing reads the high halves of a load's results
};

struct Step;
using Handler = void (*)(Step&);

struct Instruction {
    Handler run;
    i64 offset;
    int guard, first_operand, mode;
    u16 flags;
    u8 count;
    Rounding rounding;
    Type types[4];
};

// An instruction as lanewise.h runs it, if it does. The arrays hold the low and the high half of each register.
struct Lanewise;
using LanewiseHandler = bool (*)(const Lanewise&, const Instruction&, Lanes* low, Lanes* high);

struct Lanewise {
    LanewiseHandler run;
    u32 d, a, b, c;
    bool is_unguarded;  // and has a handler
};

struct Region {  // a tensor, a __device__ variable or a __shared__ one
    u8* data;
    u64 address;
    i64 size;
};

// The work of one instruction. Its executions are kept as the change from the instruction before, so that a stretch
// of any length costs two additions.
struct Tally {
    i64 more_executions, global_bytes, wavefronts, fewest_wavefronts;

    void operator+=(const Tally& other) {
        global_bytes += other.global_bytes, wavefronts += other.wavefronts, fewest_wavefronts += other.fewest_wavefronts;
    }
};

// Where the lanes of an instruction's last access lay, and what that cost.
struct Pattern { Lanes addresses; Tally cost; u32 lanes; };

// Of a launch with no fault and no doubt.
struct Effects {
    const struct Piece* pieces;  // that it wrote
    const u8 *before, *after;    // their bytes, one piece after the other
    const u8* was_read;          // by region
    i64 piece_bytes, value_bytes, instructions;
    bool uses_host_addresses;
};

struct Launch {
    const Instruction* code;
    const Lanewise* lanewise;  // by pc
    const int* operands;
    const u64* initial_values;  // [registers]
    const Region *regions, *shared_variables;
    u8* constants;  // the parameters, then the __constant__ variables
    i64 instruction_count, registers, region_count, shared_variable_count, constant_bytes, local_bytes;
    i64 grid[3], block[3], cluster[3];
    // A cluster is taken to loop forever after this many instructions, or seconds of CPU, with no new byte of output.
    i64 patience, patience_seconds;
    i64 most_entries;  // in a block's history, before it is spelled out. With 0, none is kept.
    i64 first_clusters;  // no others start, unless these wait for them
    i64 from_the_end;  // of the grid
    u8* reached;                                         // by pc
    Tally* tallies;                                      // by pc, and one more
    bool (*follow)(u64 address, Region* allocation);     // finds the allocation that holds an address on the host
    void (*report)(i64 region, i64 first, i64 end);      // the bytes within which it changed
    void (*keep)(const Effects*);                        // if it ran at least
    i64 least_instructions;                              // so many
};

// A fault, which is thrown, or a doubtful read of shared memory.
struct Finding {
    const char* kind = nullptr;
    i64 pc = 0, block = 0, thread = 0;
    u64 address = 0;
    i64 size = 0, other_pc = -1, other_thread = -1;
};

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
};

struct Cluster {
    std::vector<Block> blocks;
    Clock fenced, arriving, passed;
    Clock before_proxy_fence;  // the writes that bulk stores can see
    i64 instructions = 0;  // since it last wrote a byte of global memory that the launch had not yet written
    std::shared_ptr<Agents> agents;
    std::map<int, int> issuers;  // by the index of an agent, the thread that last set it to work

    // An agent's accesses are blamed on that thread.
    int answerable(int thread) const { return issuers.count(thread / 32) ? issuers.at(thread / 32) : thread; }
    int thread_in_block(int thread) const { return answerable(thread) % (32 * blocks[0].warps.size()); }
};

struct LateWrite { int pc; u16 bytes; u8 values[16]; };

// What the first run of a launch learns, for the runs that follow.
struct Doubts {
    std::map<int, Finding> races, unwritten;  // the first of each instruction, by its pc
    std::map<std::array<i64, 3>, LateWrite> late_writes;  // by the block, thread and serial of the read that they raced
};

// The doubtful reads of one kind, from the first up to `last_pc`, see the other value that they could have, or
// `filler` if there is none.
struct Alteration { bool is_of_races = false; int last_pc = -1; u8 filler = 0; };

// What the runs of a launch share.
struct GlobalMemory {
    std::vector<Region> regions;  // the launch's, then the allocations that it followed a pointer into
    std::vector<u8> was_read = std::vector<u8>(regions.size());
    bool uses_host_addresses = false;
    Journal before;                  // of this run
    std::unique_ptr<Journal> after;  // the results of the first run, during later ones

    // Whether any of them is written for the first time in this run.
    bool will_write(const u8* at, int size) {
        if (after) after->keep(at, size);
        return before.keep(at, size);
    }
};

struct Run {
    const Launch& launch;
    GlobalMemory& memory;
    Doubts& doubts;
    Alteration alteration;
    i64 instructions = 0, last_progress = 0;
    i64 started = 0;  // clusters, with those that were canceled
    bool has_filled = false;
    bool has_news = true;  // a cluster has started or written a new byte, since the clock was last read
    u32 loops = 0;
    time_t last_news = 0;
    std::vector<Tally> tallies_in_vain = std::vector<Tally>(is_first() ? 0 : launch.instruction_count + 1);
    Tally* const tallies = is_first() ? launch.tallies : tallies_in_vain.data();
    std::vector<u32> pattern_numbers = std::vector<u32>(2 * launch.instruction_count);  // global and shared, by pc
    std::vector<Pattern> patterns{1};

    Pattern& pattern_of(int index) {
        if (!pattern_numbers[index]) pattern_numbers[index] = patterns.size(), patterns.emplace_back();
        return patterns[pattern_numbers[index]];
    }

    bool is_first() const { return alteration.last_pc < 0; }
    bool alters(int pc) const { return pc <= alteration.last_pc; }
    void progress() { last_progress = instructions; }

    // A count alone would let a loop of slow instructions run for many minutes.
    bool has_stalled() {
        if (++loops % 4096) return false;
        timespec now;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        if (has_news) last_news = now.tv_sec, has_news = false;
        return now.tv_sec - last_news > launch.patience_seconds;
    }
};

// One instruction, for the lanes of one warp that are at it and whose guard holds.
struct Step {
    Run& run;
    Warp& warp;
    const Instruction& in;
    int pc;
    u32 lanes;
    u32 diverted = 0;  // lanes that do not simply go on to the next instruction

    Register operator[](int operand) const {
        const int index = run.launch.operands[in.first_operand + operand];
        return {warp.low[index], warp.high[index]};
    }

    Type type(int which = 0) const { return in.types[which]; }
    bool has(Flag flag) const { return in.flags & flag; }
    Block& block() const { return *warp.block; }
    Cluster& cluster() const { return *warp.block->cluster; }
    int thread(int lane) const { return 32 * warp.index + lane; }
    int first_lane() const { return __builtin_ctz(lanes); }

    Tally& tally() const { return run.tallies[pc]; }

    void poll() { warp.polled |= lanes, warp.last_poll = pc; }

    void send(u32 mask, int to) {
        if (mask) fill(warp.pcs, mask, to);
        diverted |= mask;
    }

    // They will run this instruction again. It counts when some get through.
    void hold(u32 mask) {
        send(mask, pc);
        if (mask == lanes) tally().more_executions--, run.tallies[pc + 1].more_executions++;
    }

    OUT_OF_LINE Finding finding(const char* kind, int lane, u64 address = 0, i64 size = 0) const {
        return {kind, pc, block().index, cluster().thread_in_block(thread(lane)), address, size};
    }
};

// Handlers register themselves under the names that the Python side emits.
template <class Function> struct Named {
    const char* name;
    Function handler;
    const Named* next;
    static inline const Named* first = nullptr;
    Named(const char* name, Function handler) : name(name), handler(handler), next(first) { first = this; }

    static Function find(const char* name) {
        const Named* named = first;
        while (named && strcmp(named->name, name)) named = named->next;
        return named ? named->handler : nullptr;
    }
};

#define HANDLER(name)                                               \
    static void run_##name(Step&);                                  \
    static const Named<Handler> named_##name(#name, run_##name);    \
    static void run_##name(Step& s)
