// cp.async.bulk and its kin. Operand 0 is unused, and operand 1 is the address in shared memory.
// Into shared memory, operand 2 is the mbarrier, and operand 3 the mask of a multicast's blocks.
#pragma once

#include "mbarrier.h"
#include "tensor_map.h"

// The mode.
enum class Bulk { COPY, MULTICAST, ADD, MIN, MAX, INC, DEC, AND, OR, XOR };

inline bool reduces(const Step& s) { return Bulk(s.in.mode) >= Bulk::ADD; }

inline u64 reduced(const Step& s, Type type, u64 a, u64 b) {
    const Bulk how = Bulk(s.in.mode);
    if (type.exponent && how <= Bulk::MAX) {
        const double x = type.decode(a), y = type.decode(b);
        return type.encode(how == Bulk::ADD ? x + y : extreme(s, x, y, how == Bulk::MIN));
    }
    a = type.extend(a), b = type.extend(b);
    switch (how) {
        case Bulk::ADD: return a + b;
        case Bulk::MIN: return type.less(a, b) ? a : b;
        case Bulk::MAX: return type.less(a, b) ? b : a;
        case Bulk::INC: return a >= b ? 0 : a + 1;
        case Bulk::DEC: return a == 0 || a > b ? b : a - 1;
        case Bulk::AND: return a & b;
        case Bulk::OR: return a | b;
        default: return a ^ b;
    }
}

inline void reduce_into(const Step& s, Type type, u8* to, const u8* from, int size) {
    for (int at = 0; at < size; at += type.bytes()) {
        u64 a = 0, b = 0;
        memcpy(&a, to + at, type.bytes()), memcpy(&b, from + at, type.bytes());
        a = reduced(s, type, a, b);
        memcpy(to + at, &a, type.bytes());
    }
}

// Calls fill(the barrier's agent, the address) for each block that gets the data, and tells its barrier of `bytes`.
template <class F> void deliver(Step& s, int lane, i64 bytes, F fill) {
    auto to_one = [&](u32 address, u32 barrier_address) {
        Mbarrier& barrier = find_mbarrier(s, lane, barrier_address);
        s.warp.release(barrier.arriving);
        Step agent = act(s, engage(s, lane, barrier.agent), s.warp.clock, barrier.time);
        fill(agent, address);
        complete_bytes(s, lane, barrier, bytes);
    };
    if (Bulk(s.in.mode) != Bulk::MULTICAST) return to_one(s[1][lane], s[2][lane]);
    FOR_LANES(rank, u16(s[3][lane])) to_one(in_block(rank, s[1][lane]), in_block(rank, s[2][lane]));
}

inline void require_aligned(Step& s, int lane, u32 shared, int alignment) {
    if (shared % alignment) throw s.finding("misaligned", lane, start_of(SHARED) + (shared & 0xFFFFFF), alignment);
}

inline int bulk_size(Step& s, int lane, int operand) {
    const u32 size = s[operand][lane];
    if (size % 16 || size > INT_MAX) throw s.finding("operand", lane);
    return size;
}

// Operand 4 is the address in global memory, and 5 the size.
HANDLER(bulk_load) {
    FOR_LANES(lane, s.lanes) {
        const int size = bulk_size(s, lane, 5);
        const Bytes from = size ? find_bytes(s, lane, GLOBAL, s[4][lane], size, 16, false) : Bytes{nullptr, -1};
        std::vector<u8> values(size);
        if (size) read_bytes(s, lane, from, size, values.data());
        SectorCount{s}.add(s[4][lane], size);
        deliver(s, lane, size, [&](Step& agent, u32 to) {
            ChunkAccesses chunks(agent, true);
            for (int at = 0; at < size; at += 16) chunks.write(to + at, &values[at]);
            chunks.finish();
        });
    }
}

// Likewise from this block's shared memory. The reads are over when the barrier's phase is.
HANDLER(bulk_send) {
    FOR_LANES(lane, s.lanes) {
        const int size = bulk_size(s, lane, 5);
        count_rows(s, 2 * size);
        deliver(s, lane, size, [&](Step& agent, u32 to) {
            for (int at = 0; at < size; at += 16) {
                u8 sent[16], held[16];
                const SharedPlace place = find_shared(agent, 0, to + at, 16);
                read_shared(agent, 0, find_shared(agent, 0, s[4][lane] + at, 16), sent);
                if (reduces(s)) read_shared(agent, 0, place, held, true), reduce_into(s, s.type(), held, sent, 16);
                write_shared(agent, 0, place, reduces(s) ? held : sent, reduces(s) ? Write::ATOMIC : Write::PLAIN);
            }
        });
    }
}

// st.async. The `count` values start at operand 4.
HANDLER(send_values) {
    count_access(s, SHARED, s[1], 0, s.lanes, s.in.count * s.type().bytes());
    FOR_LANES(lane, s.lanes) {
        u8 bytes[24];
        const int size = s.in.count * s.type().bytes();
        for (int i = 0; i < s.in.count; i++) {
            const u64 value = s[4 + i][lane];
            memcpy(bytes + i * s.type().bytes(), &value, 8);
        }
        deliver(s, lane, size, [&](Step& agent, u32 to) { write_shared(agent, 0, find_shared(agent, 0, to, size), bytes); });
    }
}

inline void round_to_tf32(u8 (&chunk)[16]) {
    u32 words[4];
    memcpy(words, chunk, 16);
    for (u32& word : words)
        if (~word & 0x7F800000) word = (word + 0xFFF + (word >> 13 & 1)) & ~0x1FFFu;
    memcpy(chunk, words, 16);
}

struct BoxChunk { u32 offset; u8 values[16]; };  // in shared memory, from the box's start

// Operand 4 is the map. The padding of 4-bit and 6-bit elements is undefined, and the barrier does not count it.
HANDLER(tensor_load) {
    FOR_LANES(lane, s.lanes) {
        const Box box(s, lane, 4);
        require_aligned(s, lane, s[1][lane], 128);
        u16 blank[8];
        std::fill_n(blank, 8, 0xFFFF);
        std::fill_n(blank, box.piece / 2, box.fills_nan() ? 0x7FF7 : 0);  // a NaN in every float type
        const bool rounds = box.element() == TF32 || box.element() == TF32_FLUSHED;
        // Global memory is read once, and before the barrier hears of it.
        static thread_local std::vector<BoxChunk> loaded;
        loaded.clear();
        SectorCount sectors{s};
        GlobalAccess access(s, Touch::READ);
        const u32 own_start = s[1][lane];
        box.for_chunks(own_start, [&](u32 to, i64 offset, int size) {
            u8(&chunk)[16] = loaded.emplace_back(BoxChunk{to - own_start}).values;
            const u8* const from = box.data.at + offset;
            memcpy(chunk, blank, 16), sectors.add(box.address() + offset, size);
            if (size) copy_bytes(chunk, from, size);
            if (size && is_watched(s, box.data.region, from, from + size)) access.read(lane, box.data.region, from, size, chunk);
            if (rounds) round_to_tf32(chunk);
            if (box.flips(to)) std::swap_ranges(chunk, chunk + 8, chunk + 8);
        });
        deliver(s, lane, box.chunks() * box.piece, [&](Step& agent, u32 start) {
            ChunkAccesses chunks(agent, true);
            for (const BoxChunk& chunk : loaded) chunks.write(start + chunk.offset, chunk.values);
            chunks.finish();
        });
    }
}

inline BulkStores& bulk_stores_of(const Step& s) { return agents_of(s).bulk_stores[s.warp.index]; }

inline Step begin_store(Step& s, int lane) {
    BulkStores& stores = bulk_stores_of(s);
    s.warp.synchronize(), s.run.progress();
    engage(s, lane, stores.agent).has_waited = s.warp.has_waited;
    return act(s, *stores.agent, s.warp.clock, ++stores.issued);
}

// It covers the writes that the warp knows of, and its own up to its next barrier.
HANDLER(proxy_fence) {
    Clock& covered = s.cluster().before_proxy_fence;
    join(covered, s.warp.clock);
    covered[s.warp.index] = s.warp.clock[s.warp.index] + 1;
}

// A bulk store reads shared memory by another path than threads write it.
inline void read_for_store(Step& s, int lane, Step& agent, const SharedPlace& place, u8* to) {
    read_shared(agent, 0, place, to);
    const Cluster& cluster = s.cluster();
    for (const Access& write : place.chunk().writes) {
        const size_t warp = write.thread / 32;
        const bool is_covered = warp < cluster.before_proxy_fence.size() && write.time <= cluster.before_proxy_fence[warp];
        if (is_covered || cluster.issuers.count(warp) || !comes_before(write, agent, 0, false)) continue;  // the last is a race
        Finding unfenced = s.finding("no proxy fence", lane);
        unfenced.other_pc = write.pc, unfenced.other_thread = thread_in_block(s, write);
        throw unfenced;
    }
}

inline Touch touch_of_store(const Step& s) { return reduces(s) ? Touch::UPDATE : Touch::WRITE; }

inline void store_piece(const Step& s, GlobalAccess& access, Type type, Bytes to, const u8* from, int size) {
    u8 sums[16];
    if (reduces(s)) memcpy(sums, to.at, size), reduce_into(s, type, sums, from, size);
    access.write(0, to.region, to.at, size, 16, reduces(s) ? sums : from);
}

// Operand 2 is the address in global memory, and 3 the size.
HANDLER(bulk_store) {
    FOR_LANES(lane, s.lanes) {
        const int size = bulk_size(s, lane, 3);
        const Bytes to = size ? find_bytes(s, lane, GLOBAL, s[2][lane], size, 16, !reduces(s)) : Bytes{nullptr, -1};
        SectorCount{s}.add(s[2][lane], size), count_rows(s, size);
        Step agent = begin_store(s, lane);
        GlobalAccess access(agent, touch_of_store(s));
        for (int at = 0; at < size; at += 16) {
            u8 chunk[16];
            read_for_store(s, lane, agent, find_shared(agent, 0, s[1][lane] + at, 16), chunk);
            store_piece(s, access, s.type(), {to.at + at, to.region}, chunk, 16);
        }
    }
}

// From the low bits of each byte.
inline void pack_6_bits(u8 (&chunk)[16]) {
    u128 packed = 0;
    for (int i = 16; i--;) packed = packed << 6 | (chunk[i] & 63);
    memcpy(chunk, &packed, 16);
}

// Operand 2 is the map.
HANDLER(tensor_store) {
    FOR_LANES(lane, s.lanes) {
        const Box box(s, lane, 2);
        if (box.element() == PADDED_4 || (reduces(s) && box.type.bits < 8)) throw s.finding("tensor map", lane);
        require_aligned(s, lane, s[1][lane], 128);
        Step agent = begin_store(s, lane);
        GlobalAccess access(agent, touch_of_store(s));
        SectorCount sectors{s};
        count_rows(s, 16 * box.chunks());
        box.for_chunks(s[1][lane], [&](u32 from, i64 offset, int size) {
            const SharedPlace place = find_shared(agent, 0, from, 16);
            if (!size) return;
            sectors.add(box.address() + offset, size);
            u8 chunk[16];
            read_for_store(s, lane, agent, place, chunk);
            if (box.flips(from)) std::swap_ranges(chunk, chunk + 8, chunk + 8);
            if (box.element() == PADDED_6) pack_6_bits(chunk);
            store_piece(s, access, box.type, find_bytes(s, lane, GLOBAL, box.address() + offset, size, 1, true), chunk, size);
        });
    }
}

HANDLER(commit_bulk) {
    BulkStores& stores = bulk_stores_of(s);
    FOR_LANES(lane, s.lanes) stores.groups[lane].push_back(stores.issued);
}

// The mode is how many groups may stay pending. A lane's group covers the earlier stores of its whole warp.
HANDLER(await_bulk) {
    BulkStores& stores = bulk_stores_of(s);
    FOR_LANES(lane, s.lanes)
        for (auto& groups = stores.groups[lane]; groups.size() > size_t(s.in.mode); groups.pop_front())
            if (stores.agent) learn(s.warp.clock, *stores.agent, groups.front());
}
