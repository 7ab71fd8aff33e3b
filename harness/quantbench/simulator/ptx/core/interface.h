// What crosses between Python and the core. library.py mirrors the structs, and program.py the constants.
#pragma once

#include <algorithm>
#include <array>

#include "vectors.h"

// Bits 40 and up of a generic address say what it points into. Each starts in the middle of its range, so that an
// address on either side of a tensor still names it.
enum Space { GENERIC, SHARED, LOCAL, CONSTANT, GLOBAL, FIRST_REGION = 256 };
constexpr u64 start_of(u64 space) { return space << 40 | 1ull << 39; }

enum Flag : u32 {
    GUARD_NEGATED = 1, FLUSHES = 2, SATURATES = 4, RELU = 8, STAYS_FINITE = 16, KEEPS_NAN = 32, TO_INTEGER = 64,
    ORDERS = 128,  // a load or store that is not weak, or an acquiring or releasing atomic
    POLLS = 256,   // a load that passes by L1, as one that waits for another block must
    TRANSPOSED = 512,
    NARROW = 1024,  // nothing reads the high halves of a load's results
    ACQUIRES = 1 << 11, RELEASES = 1 << 12,  // for the whole device
    BLOCK_SCOPED = 1 << 13,                  // or for a cluster
    // From flags.py.
    HEEDED = 1 << 14,        // a read from which its thread may learn that another has come so far
    SIGNALS = 1 << 15,       // a write that may tell it
    READS_A_FLAG = 1 << 16,  // and is meant to race
};

struct Step;
using Handler = void (*)(Step&);

struct Instruction {
    Handler run;
    i64 offset;
    int guard, first_operand, mode;
    u32 flags;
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

    bool overlaps(const Region& other) const { return data < other.data + other.size && other.data < data + size; }
};

// Bytes on the host, in order. No two touch.
struct Spans {
    const std::array<u64, 2>* bounds;
    i64 count;

    bool meet(const u8* at, u64 size) const {
        const auto* const next = std::partition_point(bounds, bounds + count, [=](const auto& span) { return span[1] <= u64(at); });
        return next != bounds + count && (*next)[0] < u64(at) + size;
    }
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
    i64 from_the_end;    // of the grid
    u8* reached;                                         // by pc
    Tally* tallies;                                      // by pc, and one more
    bool (*follow)(u64 address, Region* allocation);     // finds the allocation that holds an address on the host
    void (*report)(i64 region, i64 first, i64 end);      // the bytes within which it changed
    void (*keep)(const Effects*);                        // if it ran at least
    i64 least_instructions;                              // so many
    void (*leave)(const struct Trail*, i64 bytes, bool waits_before_dependents);
    Spans written_earlier, read_earlier;  // by the work that it overlaps

    bool overlaps() const { return written_earlier.count || read_earlier.count; }
};

// A fault, which is thrown, or a doubtful access. A race in global memory has its address on the host.
struct Finding {
    const char* kind = nullptr;
    i64 pc = 0, block = 0, thread = 0;
    u64 address = 0;
    i64 size = 0, other_pc = -1, other_thread = -1, other_block = -1;
    bool may_be_harmless = false;  // though it changes a tensor, which may be scratch that nothing reads
};
