// One lane's way into memory, with all its checks, and atomics. Operand 0 is the address, and the mode is its Space.
#pragma once

#include "arithmetic.h"
#include "counting.h"
#include "global.h"
#include "shared.h"

inline u64 generic_address(int space, u64 address) {
    return space == GENERIC || space == GLOBAL ? address : start_of(space) + int(address);
}

inline u64 address_of(const Step& s, int lane) { return generic_address(s.in.mode, s[0][lane] + s.in.offset); }

inline bool is_shared(int space, u64 address) { return space != GLOBAL && address >> 40 == SHARED; }

inline bool holds(u64 start, i64 length, u64 address, int size) {
    return length >= size && address - start <= u64(length - size);
}

struct FoundRegion : Region { int index = -1; };  // which only global memory has

// A table of pointers holds addresses on the host.
OUT_OF_LINE FoundRegion region_on_host(Run& run, u64 address, int size, bool reads) {
    GlobalMemory& memory = run.memory;
    memory.uses_host_addresses = true;
    for (size_t i = 0; i < memory.regions.size(); i++) {
        const Region& region = memory.regions[i];
        if (holds(u64(region.data), region.size, address, size)) return memory.was_read[i] |= reads, FoundRegion{{region.data, u64(region.data), region.size}, int(i)};
    }
    Region allocation{};
    if (!run.launch.follow(address, &allocation)) return {};
    memory.add(run.launch, allocation), memory.was_read.back() = reads;
    return {allocation, int(memory.regions.size() - 1)};
}

// A pointer that is stored may be loaded by another launch, which numbers its regions otherwise.
inline u64 as_on_host(Run& run, u64 value) {
    if ((value >> 40) - FIRST_REGION >= u64(run.launch.region_count)) return value;
    const Region& region = run.launch.regions[(value >> 40) - FIRST_REGION];
    if (value - region.address > u64(region.size)) return value;
    run.memory.uses_host_addresses = true;
    return u64(region.data) + (value - region.address);
}

// Anywhere but in shared memory. Local memory is that of lane 0, which the other lanes' follows.
INLINE FoundRegion region_at(Step& s, int space, u64 address, int size, bool writes) {
    const Launch& launch = s.run.launch;
    const u64 into = address >> 40;
    if (into - FIRST_REGION < u64(launch.region_count)) {
        if (!writes) s.run.memory.was_read[into - FIRST_REGION] = true;
        return {launch.regions[into - FIRST_REGION], int(into - FIRST_REGION)};
    }
    if (into == LOCAL && space != GLOBAL) return {{s.warp.local.data(), start_of(LOCAL), launch.local_bytes}};
    if (into == CONSTANT && space != GLOBAL && !writes) return {{launch.constants, start_of(CONSTANT), launch.constant_bytes}};
    return region_on_host(s.run, address, size, !writes);
}

struct Bytes { u8* at; int region; };

OUT_OF_LINE Bytes find_bytes(Step& s, int lane, int space, u64 address, int size, int alignment, bool writes) {
    const FoundRegion found = region_at(s, space, address, size, writes);
    const bool is_local = found.address == start_of(LOCAL);
    if (!holds(found.address, found.size, address, size)) throw s.finding("stray", lane, address, size);
    if (address & (alignment - 1)) throw s.finding("misaligned", lane, address, alignment);
    return {found.data + (address - found.address) + (is_local ? lane * found.size : 0), found.index};
}

inline void read_bytes(Step& s, int lane, Bytes from, int size, u8* to) {
    copy_bytes(to, from.at, size);
    if (!is_watched(s, from.region, from.at, from.at + size)) return;
    GlobalAccess access(s, Touch::READ);
    access.read(lane, from.region, from.at, size, to), access.finish();
}

inline void read_memory(Step& s, int lane, u8* to, int size) {
    const u64 address = address_of(s, lane);
    if (is_shared(s.in.mode, address)) read_shared(s, lane, find_shared(s, lane, address, size), to);
    else read_bytes(s, lane, find_bytes(s, lane, s.in.mode, address, size, size, false), size, to);
}

inline void write_memory(Step& s, int lane, const u8* from, int size, Write how = Write::PLAIN) {
    const u64 address = address_of(s, lane);
    if (is_shared(s.in.mode, address)) return write_shared(s, lane, find_shared(s, lane, address, size), from, how);
    const Bytes to = find_bytes(s, lane, s.in.mode, address, size, size, true);
    if (to.region < 0) copy_bytes(to.at, from, size);
    else if (GlobalAccess(s, Touch::WRITE).write(lane, to.region, to.at, size, size, from)) s.run.progress();
}

// For flags in shared memory. All fences of a cluster are taken to pair with each other, whatever flag they guard. That
// may hide a race, but never invents one. Flags in global memory are followed one by one, in ordering.h.
inline void pair_with_all_fences(Step& s) {
    s.warp.release(s.cluster().fenced);
    join(s.warp.clock, s.cluster().fenced);
}

// Around an access.
class Fences {
    Step& s;
    bool is_in_shared;

    OUT_OF_LINE void begin() {
        if ((is_in_shared = is_shared(s.in.mode, address_of(s, s.first_lane())))) pair_with_all_fences(s);
        if (s.has(RELEASES)) release_to_device(s);
    }

    OUT_OF_LINE void end() {
        if (is_in_shared) pair_with_all_fences(s);
        if (s.has(ACQUIRES)) acquire_from_device(s);
    }

public:
    INLINE explicit Fences(Step& s) : s(s) { if (s.has(ORDERS)) begin(); }
    INLINE ~Fences() { if (s.has(ORDERS)) end(); }
};

HANDLER(fence) {
    if (s.warp.has_updated_shared) pair_with_all_fences(s);
    else s.warp.release(s.cluster().fenced);
    if (s.has(ACQUIRES)) acquire_from_device(s);
    if (s.has(RELEASES)) release_to_device(s);
}

// address, then `count` each of the results, the bs and the cs.
inline void atomically(Step& s, u64 (*update)(const Step&, Type, u64, u64, u64)) {
    const Fences fences(s);
    const Type type = s.type();
    const int count = s.in.count, size = type.bytes(), length = count * size;
    count_access(s, s.lanes, length);
    GlobalAccess access(s, Touch::UPDATE);
    FOR_LANES(lane, s.lanes) {
        u8 bytes[32];
        const u64 address = address_of(s, lane);
        Bytes place{nullptr, -1};
        if (is_shared(s.in.mode, address)) read_shared(s, lane, find_shared(s, lane, address, length), bytes, true), s.warp.has_updated_shared = true;
        else place = find_bytes(s, lane, s.in.mode, address, length, length, false), copy_bytes(bytes, place.at, length);
        u64 olds[8] = {};
        for (int i = 0; i < count; i++) {
            memcpy(olds + i, bytes + i * size, size);
            const u64 b = type.extend(s[1 + count + i][lane]), c = s[1 + 2 * count + i][lane];
            const u64 updated = update(s, type, type.extend(olds[i]), b, c);
            memcpy(bytes + i * size, &updated, size);
        }
        if (place.region < 0) write_memory(s, lane, bytes, length, Write::ATOMIC);
        else if (access.write(lane, place.region, place.at, length, length, bytes)) s.run.progress();
        for (int i = 0; i < count; i++) s[1 + i][lane] = olds[i];
    }
    access.finish(), s.poll();
}

// Of the elements of type 1 that are packed in type 0.
inline u64 on_packed(const Step& s, u64 a, u64 b, double (*function)(const Step&, double, double)) {
    const Type type = s.type(1);
    u64 result = 0;
    for (int shift = 0; shift < s.type().bits; shift += type.bits)
        result |= type.encode(function(s, type.decode(a >> shift), type.decode(b >> shift))) << shift;
    return result;
}

#define ATOMIC(name, result) \
    HANDLER(atomic_##name) { atomically(s, [](const Step& s, Type type, u64 a, u64 b, u64 c) -> u64 { return result; }); }
#define FLOAT_ATOMIC(name, result) \
    ATOMIC(float_##name, on_packed(s, a, b, [](const Step& s, double a, double b) { return result; }))

ATOMIC(add, a + b)
ATOMIC(and, a & b)
ATOMIC(or, a | b)
ATOMIC(xor, a ^ b)
ATOMIC(min, type.less(a, b) ? a : b)
ATOMIC(max, type.less(a, b) ? b : a)
ATOMIC(inc, a >= b ? 0 : a + 1)
ATOMIC(dec, a == 0 || a > b ? b : a - 1)
ATOMIC(exch, b)
ATOMIC(cas, a == b ? c : a)
FLOAT_ATOMIC(add, a + b)
FLOAT_ATOMIC(min, extreme(s, a, b, true))
FLOAT_ATOMIC(max, extreme(s, a, b, false))

// d, an address in shared memory, and the rank of the block whose copy of it is wanted.
HANDLER(map_to_block) {
    FOR_LANES(lane, s.lanes) {
        const u32 rank = s[2][lane];
        s[0][lane] = (s[1][lane] & ~0xFF000000ull) | (std::min(rank, 126u) + 1) << 24;
    }
}
