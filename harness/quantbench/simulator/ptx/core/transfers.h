// Loads, stores and cp.async. If all lanes are plainly within one region, they go together. Otherwise each goes its own
// way through memory.h, which names the fault. Operand 0 is the address, and the mode is its Space.
#pragma once

#include "memory.h"

// Where the bytes of each lane lie. A lane that takes no part has the offset of one that does.
struct Places {
    Lanes offsets;
    u8* base;
    Block* block = nullptr;  // if they are in shared memory
    int region = -1;         // if they are in global memory
    bool is_local = false;

    u8* of(int lane) const { return base + offsets[lane]; }
};

// Whether the `size` bytes of all `lanes` are aligned, and in one region.
INLINE bool locate(Step& s, int space, Register addresses, i64 offset, u32 lanes, int size, bool writes, Places& places) {
    const int first = __builtin_ctz(lanes);
    const u64 address = generic_address(space, addresses[first] + offset);
    FoundRegion region;
    if (is_shared(space, address)) {
        const u32 rank = u32(address) >> 24;
        if (rank > s.cluster().blocks.size() || size > 16) return false;
        Block& block = *(places.block = rank ? &s.cluster().blocks[rank - 1] : &s.block());
        if (!block.live_warps) return false;
        region = {{block.shared.values.data(), address & ~0xFFFFFFull, i64(block.shared.values.size())}};
    } else {
        region = region_at(s, space, address, size, writes);
    }
    if (!holds(region.address, region.size, address, size)) return false;

    // The other lanes may lie so far on either side of the first, with the same high half.
    const u32 low = addresses.low[first];
    const u64 within = address - region.address;
    const u32 before = std::min<u64>(within, low), after = std::min<u64>(region.size - size - within, ~low);
    const u32 high = addresses.high[first], has_high = -u32(space == GENERIC || space == GLOBAL);
    Words wrong{}, furthest{};
    FOR_PARTS(part) {
        Words lows = addresses.low.parts[part], highs = addresses.high.parts[part];
        if (lanes != ALL_LANES) lows = is_among(lanes, part) ? lows : low, highs = is_among(lanes, part) ? highs : high;
        const Words offsets = places.offsets.parts[part] = lows - (low - before);
        wrong |= ((lows + u32(offset)) & (size - 1)) | ((highs ^ high) & has_high);
        furthest = offsets > furthest ? offsets : furthest;
    }
    if (bits_of((wrong != 0) | (furthest > before + after))) return false;
    const u32 skipped = places.block ? within - before : 0;  // offsets in shared memory are from its start
    places.base = region.data + (within - before - skipped), places.region = region.index;
    if (skipped) FOR_PARTS(part) places.offsets.parts[part] += skipped;
    if ((places.is_local = region.address == start_of(LOCAL)))
        FOR_PARTS(part) places.offsets.parts[part] += LANE_NUMBERS.parts[part] * u32(region.size);
    return true;
}

INLINE void count_located(Step& s, const Places& places, u32 address, u32 lanes, int size, bool is_a_load) {
    if (places.block || places.region >= 0) count_together(s, places.offsets, address, lanes, size, places.block, is_a_load);
}

// Of operand 0. It also counts the access.
INLINE bool locate(Step& s, u32 lanes, int size, bool writes, Places& places, bool is_a_load = false) {
    const Register addresses = s[0];
    if (!locate(s, s.in.mode, addresses, s.in.offset, lanes, size, writes, places)) return count_access(s, lanes, size, is_a_load), false;
    return count_located(s, places, addresses.low[__builtin_ctz(lanes)] + s.in.offset, lanes, size, is_a_load), true;
}

// The bytes of each lane, where they cannot be used in place.
struct Payload {
    alignas(64) u8 bytes[32][32];

    void lend_to(Places& places) {
        FOR_PARTS(part) places.offsets.parts[part] = LANE_NUMBERS.parts[part] * 32;
        places.base = bytes[0];
    }
};

INLINE bool is_watched(const Step& s, const Places& places, u32 lanes, int size) {
    if (places.region < 0 || s.run.memory.watches[places.region].is_only_read(s.block())) return false;
    return is_watched(s, places.region, places.of(__builtin_ctz(lanes)), places.of(31 - __builtin_clz(lanes)) + size);
}

// Lane i gets its bytes at `to + i * stride`.
OUT_OF_LINE void read_watched(Step& s, u32 lanes, int size, const Places& places, u8* to, int stride) {
    GlobalAccess access(s, Touch::READ);
    FOR_LANES(lane, lanes) copy_bytes(to + lane * stride, places.of(lane), size), access.read(lane, places.region, places.of(lane), size, to + lane * stride);
    access.finish();
}

// Afterwards `places` leads to what each of the lanes reads.
INLINE void read_lanes(Step& s, u32 lanes, int size, Places& places, Payload& payload, bool is_a_load = false) {
    u32 left = lanes;
    if (locate(s, lanes, size, false, places, is_a_load)) {
        if (!places.block && !is_watched(s, places, lanes, size)) return;
        if (!places.block) return read_watched(s, lanes, size, places, payload.bytes[0], sizeof payload.bytes[0]), payload.lend_to(places);
        left = JointAccess(s, *places.block, places.offsets, lanes, size).read(s.warp.reads);
        count_up(s.warp.reads, lanes & ~left);
        if (!left) return;
        FOR_LANES(lane, lanes & ~left) copy_bytes(payload.bytes[lane], places.of(lane), size);
    }
    FOR_LANES(lane, left) read_memory(s, lane, payload.bytes[lane], size);
    payload.lend_to(places);
}

// Lanes that write one after the other do so at once.
inline void write_global(Step& s, u32 lanes, int size, const Places& places, const u8* from) {
    GlobalAccess access(s, Touch::WRITE);
    while (lanes) {
        const int first = __builtin_ctz(lanes);
        int end = first + 1;
        while (end < 32 && lanes >> end & 1 && places.offsets[end] == places.offsets[end - 1] + size) end++;
        if (access.write(first, places.region, places.of(first), (end - first) * size, size, from + first * size)) s.run.progress();
        lanes &= ~low_bits(end);
    }
}

// Lane i has its bytes at `from + i * size`.
OUT_OF_LINE void write_lanes(Step& s, u32 lanes, int size, const u8* from, Write how = Write::PLAIN) {
    const bool is_asynchronous = how == Write::ASYNCHRONOUS;
    Places places;
    if (locate(s, lanes, size, true, places) && (!is_asynchronous || places.block == &s.block())) {
        if (places.is_local) FOR_LANES(lane, lanes) copy_bytes(places.of(lane), from + lane * size, size);
        else if (!places.block) write_global(s, lanes, size, places, from);
        lanes = places.block ? JointAccess(s, *places.block, places.offsets, lanes, size).write(from, size, is_asynchronous) : 0;
    }
    FOR_LANES(lane, lanes) write_memory(s, lane, from + lane * size, size, how);
}

// Of fewer than 4 bytes a lane.
template <class Element> INLINE void gather_elements(const Places& places, Lanes& to) {
    const Lanes& offsets = places.offsets;
#if HAS_AVX2
    // Neighbours mostly read neighbours. If the eight lanes of each part lie within 16 bytes of their first, those bytes
    // are loaded at once. They must not reach past the last lane's, beyond which nothing is known to be mapped.
    const u32 end = offsets[31] + sizeof(Element);
    if (end >= 16) {
        Words furthest{};
        FOR_PARTS(part) {
            const u32 start = std::min(offsets[8 * part], end - 16);
            const Words within = offsets.parts[part] - start, picks = sizeof(Element) == 1 ? within | 0x80808000 : (within | within << 8) + 0x80800100;
            furthest |= within | (within + u32(sizeof(Element) - 1));
            to.parts[part] = Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(places.base + start)), __m256i(picks)));
        }
        if (!bits_of(furthest > 15)) return;
    }
#endif
    UNROLLED for (int lane = 0; lane < 32; lane++) to[lane] = load_as<Element>(places.base + offsets[lane]);
}

// Word i of each lane's bytes goes to `to[i]`.
INLINE void gather_lanes(const Places& places, int size, Lanes* const* to) {
    if (size == 1) return gather_elements<u8>(places, *to[0]);
    if (size == 2) return gather_elements<u16>(places, *to[0]);
    if (size == 4) return gather_words<1>(places.base, places.offsets, to);
    if (size == 8) return gather_words<2>(places.base, places.offsets, to);
    for (int at = 0; at < size; at += 16) gather_words<4>(places.base + at, places.offsets, to + at / 4);
}

HANDLER(load) {
    const Fences fences(s);
    const Type type = s.type();
    const int count = s.in.count, size = count * type.bytes();
    Places places;
    Payload payload;
    read_lanes(s, s.lanes, size, places, payload, true);
    const bool is_as_it_lies = type.bits == 32 || (count == 1 && !type.is_signed && type.bits < 32);
    const bool is_direct = is_as_it_lies && s.lanes == ALL_LANES && s.has(NARROW);
    Lanes words[8], *to[8];
    for (int i = 0; 4 * i < size; i++) to[i] = is_direct ? &s[1 + i].low : &words[i];
    gather_lanes(places, size, to);
    for (int i = 0; i < count && !is_direct; i++) {
        const Register result = s[1 + i];
        const Lanes* const from = words + i * type.bits / 32;
        if (type.bits == 64) {
            copy(result.low, s.lanes, from[0]), copy(result.high, s.lanes, from[1]);
            continue;
        }
        assign(result.low, s.lanes, [&, extend = Extension(type)](int part) { return extend(from->parts[part] >> i * type.bits % 32); });
        if (!s.has(NARROW)) assign(result.high, s.lanes, [&](int part) { return Words(Ints(result.low.parts[part]) >> 31) & -u32(type.is_signed); });
    }
    if (s.has(ORDERS) || s.has(POLLS)) s.poll();
}

template <class Element, int COUNT> INLINE void interleave(const Step& s, u8* bytes) {
    Element elements[32][COUNT];
    const u32* from[COUNT];
    UNROLLED for (int i = 0; i < COUNT; i++) from[i] = s[1 + i].low.words;
    for (int lane = 0; lane < 32; lane++) UNROLLED for (int i = 0; i < COUNT; i++) elements[lane][i] = from[i][lane];
    memcpy(bytes, elements, sizeof elements);
}

HANDLER(store) {
    const Fences fences(s);
    const int count = s.in.count, element = s.type().bytes();
    alignas(64) u8 bytes[32 * 32];
    if (element == 4 && count == 4) interleave<u32, 4>(s, bytes);
    else if (element == 4 && count == 2) interleave<u32, 2>(s, bytes);
    else if (element == 4 && count == 1) interleave<u32, 1>(s, bytes);
    else if (element == 2 && count == 1) interleave<u16, 1>(s, bytes);
    else
        for (int i = 0; i < count; i++) {
            const Register from = s[1 + i];
            FOR_LANES(lane, s.lanes) {
                u64 value = from[lane];
                if (element == 8 && address_of(s, lane) >> 40 != SHARED && address_of(s, lane) >> 40 != LOCAL) value = as_on_host(s.run, value);
                with_size(element, [&](auto size) { memcpy(bytes + (lane * count + i) * size, &value, std::min<int>(size, 8)); });
            }
        }
    write_lanes(s, s.lanes, count * element, bytes);
}

// to, from, and how many of the `count` bytes are read. The rest are zero.
HANDLER(copy_async) {
    const int count = s.in.count;
    const Lanes& sizes = s[2].low;
    const u32 whole = s.lanes & lanes_where([&](int part) { return sizes.parts[part] == count; });
    const u32 empty = s.lanes & lanes_where([&](int part) { return sizes.parts[part] == 0; });
    Places places;
    if ((whole | empty) == s.lanes && (!whole || locate(s, GLOBAL, s[1], 0, whole, count, false, places))) {
        alignas(64) u8 bytes[32 * 16];
        if (empty) memset(bytes, 0, sizeof bytes);
        if (whole) count_located(s, places, s[1].low[__builtin_ctz(whole)], whole, count, false);
        if (whole && is_watched(s, places, whole, count)) read_watched(s, whole, count, places, bytes, count);
        else with_size(count, [&](auto size) { FOR_LANES(lane, whole) memcpy(bytes + lane * size, places.of(lane), size); });
        return write_lanes(s, s.lanes, count, bytes, Write::ASYNCHRONOUS);
    }
    count_access(s, GLOBAL, s[1], 0, s.lanes & ~empty, count), count_access(s, s.lanes, count);
    FOR_LANES(lane, s.lanes) {
        u8 bytes[16] = {};
        if (sizes[lane] > u32(count)) throw s.finding("operand", lane);
        if (sizes[lane]) read_bytes(s, lane, find_bytes(s, lane, GLOBAL, s[1][lane], sizes[lane], count, false), sizes[lane], bytes);
        write_memory(s, lane, bytes, count, Write::ASYNCHRONOUS);
    }
}

HANDLER(commit_copies) { count_up(s.warp.groups, s.lanes); }

HANDLER(await_copies) {
    Warp& warp = s.warp;
    const u32 pending = s[0].low[0];  // a constant
    settle_logged_copies(warp, warp.clock[warp.index] + 1, [&](const LaneAccesses& copy) {
        return s.lanes & lanes_where([&](int part) { return copy.serials.parts[part] + pending < warp.groups.parts[part]; });
    });
    FOR_LANES(lane, s.lanes & warp.copying) land_copies(s, lane, pending);
    join(warp.clock, warp.handed_over);
}
