// The state of one run of a launch, and what its runs share.
#pragma once

#include <ctime>

#include "journal.h"
#include "threads.h"

struct LateWrite { int pc; u16 bytes; u8 values[16]; };

// Two writes to global memory race, and then the later one may be lost. It is an update if either is atomic.
enum DoubtKind { SHARED_RACES, UNWRITTEN_READS, GLOBAL_RACES, LOST_UPDATES, LOST_WRITES, EARLY_READS, DOUBT_KINDS };

// What the first run of a launch learns, for the runs that follow.
struct Doubts {
    std::map<int, Finding> of[DOUBT_KINDS];  // the first of each instruction, by its pc
    std::map<std::array<i64, 4>, u8> late_values;  // in global memory, by the pc, block, warp and address of the read that they raced
    std::map<std::array<i64, 3>, LateWrite> late_writes;  // by the block, thread and serial of the read that they raced
};

// The doubtful reads of one kind, from the first up to `last_pc`, see the other value that they could have, or
// `filler` if there is none. Doubtful writes are lost.
struct Alteration { DoubtKind kind = DOUBT_KINDS; int last_pc = -1; u8 filler = 0; };

// Of a region.
struct Watch {
    bool is_written, is_left_by_earlier;
    int write_pc = -1, read_pc = -1, late_read_pc = -1;  // of the first
    const u8* first_read = nullptr;
    const u8 *first_late = nullptr, *end_late = nullptr;  // of the reads that the next launch may overlap

    bool is_only_read(const Block& by) const { return (read_pc >= 0) & !(is_written | is_left_by_earlier | by.has_launched_dependents); }

    void note_late_read(const u8* first, const u8* end, int pc) {
        if (late_read_pc < 0) late_read_pc = pc, first_late = end_late = first;
        first_late = std::min(first_late, first), end_late = std::max(end_late, end);
    }
};

// What the runs of a launch share.
struct GlobalMemory {
    std::vector<Region> regions;  // the launch's, then the allocations that it followed a pointer into
    std::vector<u8> was_read;     // by region, for repeats.h
    std::vector<Watch> watches;   // by region
    bool uses_host_addresses = false;
    Journal before;                  // of this run
    std::unique_ptr<Journal> after;  // the results of the first run, during later ones

    void add(const Launch& launch, const Region& region) {
        Watch watch{false, launch.written_earlier.meet(region.data, region.size) || launch.read_earlier.meet(region.data, region.size)};
        for (size_t i = 0; i < regions.size(); i++) watch.is_written |= watches[i].is_written && regions[i].overlaps(region);
        regions.push_back(region), was_read.push_back(false), watches.push_back(watch);
    }

    // Whether any of them is written for the first time in this run.
    bool will_write(const u8* at, int size) {
        if (after) after->keep(at, size);
        return before.keep(at, size);
    }
};

struct Summary {
    i64 instructions = 0;
    i64 started = 0;  // clusters, with those that were canceled
    bool relies_on_flags = false;
    bool waits_before_dependents = false;  // in some block, so the launches before it have ended when the next starts
};

struct Run : Summary {
    const Launch& launch;
    GlobalMemory& memory;
    Doubts& doubts;
    const Alteration alteration;
    std::shared_ptr<Events> events;
    std::shared_ptr<Shadow> shadow;
    i64 last_progress = 0;
    bool has_filled = false;
    bool has_news = true;  // a cluster has started or written a new byte, since the clock was last read
    u32 loops = 0;
    time_t last_news = 0;
    std::vector<Tally> tallies_in_vain = std::vector<Tally>(is_first() ? 0 : launch.instruction_count + 1);
    Tally* const tallies = is_first() ? launch.tallies : tallies_in_vain.data();
    std::vector<std::unique_ptr<Pattern>> patterns{size_t(2 * launch.instruction_count)};  // global and shared, by pc

    Run(const Launch& launch, GlobalMemory& memory, Doubts& doubts, Alteration alteration = {})
        : launch(launch), memory(memory), doubts(doubts), alteration(alteration) {}

    // The index of the cluster that starts next, of so many.
    i64 take_cluster(i64 count) { return launch.from_the_end ? count - ++started : started++; }

    INLINE Pattern& pattern_of(int index) {
        if (__builtin_expect(!patterns[index], false)) patterns[index] = std::make_unique<Pattern>();
        return *patterns[index];
    }

    bool is_first() const { return alteration.last_pc < 0; }
    bool alters(DoubtKind kind, int pc) const { return kind == alteration.kind && pc <= alteration.last_pc; }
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
