// One lane's way into memory, with all its checks, and atomics. Operand 0 is the address, and the mode is its Space.
#pragma once

#include "arithmetic.h"
#include "counting.h"
#include "shared.h"

inline u64 generic_address(int space, u64 address) {
    return space == GENERIC || space == GLOBAL ? address : start_of(space) + int(address);
}

inline u64 address_of(const Step& s, int lane) { return generic_address(s.in.mode, s[0][lane] + s.in.offset); }

inline bool is_shared(int space, u64 address) { return space != GLOBAL && address >> 40 == SHARED; }

inline bool holds(u64 start, i64 length, u64 address, int size) {
    return length >= size && address - start <= u64(length - size);
}

// A table of pointers holds addresses on the host.
OUT_OF_LINE Region region_on_host(Run& run, u64 address, int size, bool reads) {
    GlobalMemory& memory = run.memory;
    memory.uses_host_addresses = true;
    for (size_t i = 0; i < memory.regions.size(); i++) {
        const Region& region = memory.regions[i];
        if (holds(u64(region.data), region.size, address, size)) return memory.was_read[i] |= reads, Region{region.data, u64(region.data), region.size};
    }
    Region allocation{};
    if (run.launch.follow(address, &allocation)) memory.regions.push_back(allocation), memory.was_read.push_back(reads);
    return allocation;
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
INLINE Region region_at(Step& s, int space, u64 address, int size, bool writes) {
    const Launch& launch = s.run.launch;
    const u64 into = address >> 40;
    if (into - FIRST_REGION < u64(launch.region_count)) {
        if (!writes) s.run.memory.was_read[into - FIRST_REGION] = true;
        return launch.regions[into - FIRST_REGION];
    }
    if (into == LOCAL && space != GLOBAL) return {s.warp.local.data(), start_of(LOCAL), launch.local_bytes};
    if (into == CONSTANT && space != GLOBAL && !writes) return {launch.constants, start_of(CONSTANT), launch.constant_bytes};
    return region_on_host(s.run, address, size, !writes);
}

inline void will_write(Step& s, const u8* bytes, int size) {
    if (s.run.memory.will_write(bytes, size)) s.cluster().instructions = 0, s.run.has_news = true;
}

OUT_OF_LINE u8* find_bytes(Step& s, int lane, int space, u64 address, int size, int alignment, bool writes) {
    const Region found = region_at(s, space, address, size, writes);
    const bool is_local = found.address == start_of(LOCAL);
    if (!holds(found.address, found.size, address, size)) throw s.finding("stray", lane, address, size);
    if (address & (alignment - 1)) throw s.finding("misaligned", lane, address, alignment);
    u8* const bytes = found.data + (address - found.address) + (is_local ? lane * found.size : 0);
    if (writes && !is_local) will_write(s, bytes, size);
    return bytes;
}

inline void read_memory(Step& s, int lane, u8* to, int size, bool is_atomic = false) {
    const u64 address = address_of(s, lane);
    if (is_shared(s.in.mode, address)) read_shared(s, lane, find_shared(s, lane, address, size), to, is_atomic);
    else copy_bytes(to, find_bytes(s, lane, s.in.mode, address, size, size, false), size);
}

inline void write_memory(Step& s, int lane, const u8* from, int size, Write how = Write::PLAIN) {
    const u64 address = address_of(s, lane);
    if (is_shared(s.in.mode, address)) return write_shared(s, lane, find_shared(s, lane, address, size), from, how);
    u8* const to = find_bytes(s, lane, s.in.mode, address, size, size, true);
    if (are_equal(to, from, size)) return;
    copy_bytes(to, from, size);
    if (address >> 40 != LOCAL) s.run.progress();
}

// All fences of a cluster are taken to pair with each other, whatever flag they guard. That may hide a race, but never
// invents one.
inline void fence(Step& s) {
    s.warp.release(s.cluster().fenced);
    join(s.warp.clock, s.cluster().fenced);
}

struct Fenced {
    Step& s;
    explicit Fenced(Step& s) : s(s) { if (s.has(ORDERS)) fence(s); }
    ~Fenced() { if (s.has(ORDERS)) fence(s); }
};

HANDLER(fence) { fence(s); }

// address, then `count` each of the results, the bs and the cs.
inline void atomically(Step& s, u64 (*update)(const Step&, Type, u64, u64, u64)) {
    const Fenced fenced(s);
    const Type type = s.type();
    const int count = s.in.count, size = type.bytes();
    count_access(s, s.lanes, count * size);
    FOR_LANES(lane, s.lanes) {
        u8 bytes[32];
        read_memory(s, lane, bytes, count * size, true);
        for (int i = 0; i < count; i++) {
            u64 old = 0;
            memcpy(&old, bytes + i * size, size);
            const u64 b = type.extend(s[1 + count + i][lane]), c = s[1 + 2 * count + i][lane];
            const u64 updated = update(s, type, type.extend(old), b, c);
            memcpy(bytes + i * size, &updated, size);
            s[1 + i][lane] = old;
        }
        write_memory(s, lane, bytes, count * size, Write::ATOMIC);
    }
    s.poll();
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
