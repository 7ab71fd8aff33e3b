// The fast way through shared memory, for accesses that cannot race.
//
// shared.h keeps a record for each thread and chunk. Here a whole warp's access is logged once, and each byte has a
// mark: the newest Entry of a list of the accesses to it, back to the write that gave it its value. Bytes with the
// same past share an entry, so each past is judged once for the whole warp.
//
// Nothing is forgotten. Any access that is not plainly in order is left to shared.h, which first has the lists of its
// chunk spelled out as records.
#pragma once

#include "machine.h"

constexpr u32 IN_FLIGHT = ~0u;
constexpr size_t MOST_READS = 256;  // remembered for a chunk

inline void record_read(Chunk& chunk, const Access& read) {
    if (chunk.reads.size() == MOST_READS) chunk.reads.erase(chunk.reads.begin(), chunk.reads.begin() + MOST_READS / 2);
    chunk.reads.push_back(read);
}

// Visits each, and drops those that are then left with no bytes.
template <class F> void revise(std::vector<Access>& accesses, F visit) {
    for (size_t i = accesses.size(); i--;) {
        visit(accesses[i]);
        if (!(accesses[i].bytes | accesses[i].contested)) accesses[i] = accesses.back(), accesses.pop_back();
    }
}

// The marks of SIZE bytes.
template <int SIZE> struct Marks {
    using Vector = typename VectorOf<Mark, SIZE>::Type;
    Vector held;

    INLINE static Marks at(const Mark* from) { return {load_as<Vector>(from)}; }
    INLINE static Marks all(Mark mark) { return {Vector{} + mark}; }
    INLINE void store(Mark* to) const { memcpy(to, &held, sizeof held); }

    INLINE bool operator==(const Marks& other) const {
#if HAS_AVX2
        if constexpr (SIZE == 16) return _mm256_movemask_epi8(__m256i(held == other.held)) == -1;
        if constexpr (SIZE == 8) return _mm_movemask_epi8(__m128i(held == other.held)) == 0xFFFF;
#endif
        return !memcmp(&held, &other.held, sizeof held);
    }
};

template <int SIZE> INLINE bool are_all(const Mark* marks, Mark mark) { return Marks<SIZE>::at(marks) == Marks<SIZE>::all(mark); }
template <int SIZE> INLINE void set_all(Mark* marks, Mark mark) { Marks<SIZE>::all(mark).store(marks); }

// `visit(marks, size)` for each stretch of equal marks, with the size as a constant, until one gives false.
template <int SIZE, class F> INLINE bool all_stretches(Mark* marks, F visit) {
    if (__builtin_expect(are_all<SIZE>(marks, *marks), true)) return visit(marks, std::integral_constant<int, SIZE>());
    if constexpr (SIZE > 1) {
        constexpr int PIECE = SIZE > 4 ? 4 : 1;
        for (int i = 0; i < SIZE; i += PIECE)
            if (!all_stretches<PIECE>(marks + i, visit)) return false;
    }
    return true;
}

OUT_OF_LINE void add_records(Block& block, u32 index, u32 access, u16 bytes) {
    const WarpAccess& logged = block.shared.log[access];
    const LaneAccesses& of_lanes = block.shared.lane_log[access];
    Chunk& chunk = block.shared.chunks[index];
    FOR_LANES(lane, logged.lanes & lanes_where([&](int part) { return of_lanes.offsets.parts[part] / 16 == index; })) {
        const u16 thread = 32 * logged.warp + (logged.is_of_an_agent ? 0 : lane);
        const Access record{thread, u16(low_bits(logged.size) << of_lanes.offsets[lane] % 16 & bytes), 0, false, logged.time, of_lanes.serials[lane], logged.pc};
        if (!record.bytes) continue;
        if (logged.writes) chunk.writes.push_back(record);
        else record_read(chunk, record);
        if (logged.time == IN_FLIGHT) block.warps[logged.warp % block.warps.size()].add_copy(lane, {&chunk, record.serial});
    }
}

OUT_OF_LINE void spell_out(Block& block, u32 index) {
    SharedMemory& shared = block.shared;
    Chunk& chunk = shared.use_chunk(index);
    Mark* const marks = shared.marks.data() + 16 * index;
    static thread_local std::vector<std::pair<u32, u16>> accesses;  // each with its bytes
    accesses.clear();
    for (int first = 0, end; first < 16; first = end) {
        const Mark mark = marks[first];
        for (end = first; end < 16 && marks[end] == mark; end++) marks[end] = mark == UNDECLARED ? UNDECLARED : IN_CHUNK;
        if (mark < FIRST_ENTRY) continue;
        const u16 bytes = low_bits(end - first) << first;
        chunk.written |= bytes;
        for (Mark entry = mark; entry; entry = shared.entries[entry].earlier) accesses.emplace_back(shared.entries[entry].access, bytes);
    }
    std::sort(accesses.begin(), accesses.end());
    for (size_t i = 0; i < accesses.size(); i++) {
        if (i + 1 < accesses.size() && accesses[i + 1].first == accesses[i].first) accesses[i + 1].second |= accesses[i].second;
        else add_records(block, index, accesses[i].first, accesses[i].second);
    }
}

// With records of every access to it.
inline Chunk& detailed_chunk(Block& block, u32 index) {
    if (!are_all<16>(block.shared.marks.data() + 16 * index, IN_CHUNK)) spell_out(block, index);
    return block.shared.chunks[index];
}

OUT_OF_LINE void spell_out_all(Block& block) {
    SharedMemory& shared = block.shared;
    for (u32 offset = 0; offset < shared.marks.size(); offset++)
        if (shared.marks[offset] >= FIRST_ENTRY) spell_out(block, offset / 16);
    for (Warp& warp : block.warps) warp.logged_copies.clear();
    shared.clear_log();
}

// Gives each of the warp's logged cp.async that has lanes in `due(access)` a time, if that is all its lanes.
// Otherwise, or with no time, they are spelled out, and are then in Warp::copies.
template <class F> void settle_logged_copies(Warp& warp, u32 time, F due) {
    SharedMemory& shared = warp.block->shared;
    auto is_settled = [&](u32 access) {
        WarpAccess& copy = shared.log[access];
        const u32 lanes = copy.lanes & due(shared.lane_log[access]);
        if (lanes == copy.lanes && time) copy.time = time;
        else if (lanes) FOR_LANES(lane, copy.lanes) detailed_chunk(*warp.block, shared.lane_log[access].offsets[lane] / 16);
        return lanes != 0;
    };
    warp.logged_copies.erase(std::remove_if(warp.logged_copies.begin(), warp.logged_copies.end(), is_settled), warp.logged_copies.end());
}

// `body(size)`, with the size as a constant.
template <class F> INLINE auto with_size(int size, F body) {
    if (size == 16) return body(std::integral_constant<int, 16>());
    if (size == 8) return body(std::integral_constant<int, 8>());
    if (size == 4) return body(std::integral_constant<int, 4>());
    if (size == 2) return body(std::integral_constant<int, 2>());
    return body(std::integral_constant<int, 1>());
}

// One access of several lanes to one block's shared memory. An agent's "lanes" are pieces of one thread's work.
class JointAccess {
    Step& s;
    Block& block;
    SharedMemory& shared;
    const Lanes& offsets;
    const u32 lanes;
    const int size;
    u32 turn = 0, access = 0;
    bool has_overlap = false;

public:
    // The offsets of the lanes are aligned, and within the memory.
    JointAccess(Step& s, Block& block, const Lanes& offsets, u32 lanes, int size)
        : s(s), block(block), shared(block.shared), offsets(offsets), lanes(lanes), size(size) {
        if (std::max<i64>(shared.entry_count, shared.log.size()) > s.run.launch.most_entries) spell_out_all(block);
        turn = ++shared.turn, access = shared.log.size();
    }

    // These two return the lanes that are left to shared.h.
    OUT_OF_LINE u32 read(const Lanes& serials) {
        if (!s.run.launch.most_entries || (s.run.alteration.kind == SHARED_RACES && s.run.doubts.of[SHARED_RACES].count(s.pc))) return lanes;
        const u32 left = with_size(size, [&](auto size) { return mark_reads<size>(); });
        if (s.run.is_first()) log(lanes & ~left, serials, false);
        return left;
    }

    // Lane i has its bytes at `from + i * stride`.
    OUT_OF_LINE u32 write(const u8* from, int stride, bool is_asynchronous) {
        if (!s.run.launch.most_entries) return lanes;
        log(0, s.warp.groups, true);
        if (is_asynchronous) shared.log[access].time = IN_FLIGHT;
        const u32 left = with_size(size, [&](auto size) { return mark_writes<size>(from, stride); });
        if (is_asynchronous && shared.log[access].lanes) s.warp.logged_copies.push_back(access);
        return left;
    }

private:
    void log(u32 done, const Lanes& serials, bool writes) {
        const u32 time = s.warp.clock[s.warp.index] + 1;
        shared.log.push_back({done, time, s.pc, u16(s.warp.index), u8(size), writes, s.warp.is_an_agent, has_overlap});
        if (shared.lane_log.size() == access) shared.lane_log.emplace_back();
        copy(shared.lane_log[access].offsets, ALL_LANES, offsets), copy(shared.lane_log[access].serials, ALL_LANES, serials);
    }

    INLINE bool is_ordered(const Entry& entry) const {
        const WarpAccess& other = shared.log[entry.access];
        return other.time <= s.warp.clock[other.warp] || (other.warp == s.warp.index && is_each_lanes_own(entry.access));
    }

    // Whether, in an access of this warp, each lane touched the bytes that it touches now, and no other lane did.
    OUT_OF_LINE bool is_each_lanes_own(u32 earlier) const {
        const WarpAccess& other = shared.log[earlier];
        if (earlier == access || other.time == IN_FLIGHT || other.may_overlap || other.size < size) return false;
        const Lanes& places = shared.lane_log[earlier].offsets;
        return !(lanes & ~(other.lanes & lanes_where([&](int part) { return places.parts[part] == offsets.parts[part]; })));
    }

    Mark add_entry(Mark earlier, bool writes) {
        const Mark mark = shared.entry_count++;
        shared.entries[mark] = {turn, 0, u16(access), earlier, writes ? mark : shared.entries[earlier].write, mark};
        return mark;
    }

    // Of the writes of a value, any will do.
    bool is_settled(Mark mark) const {
        for (Mark write; (write = shared.entries[mark].write); mark = shared.entries[write].earlier)
            if (is_ordered(shared.entries[write])) return true;
        return false;
    }

    OUT_OF_LINE void judge_read(Mark mark) {
        const Mark successor = !is_settled(mark) ? 0 : s.run.is_first() ? add_entry(mark, false) : mark;
        shared.entries[mark].turn = turn, shared.entries[mark].successor = successor;
    }

    template <int SIZE> u32 mark_reads() {
        const Entry* const entries = shared.entries.get();
        Mark* const marks = shared.marks.data();
        bool overlaps = false;
        auto advance = [&, turn = turn, first_new = shared.entry_count](Mark* stretch, auto size) __attribute__((always_inline)) {
            overlaps |= *stretch >= first_new;
            const Entry& entry = entries[*stretch];
            if (entry.turn != turn) judge_read(*stretch);
            if (!entry.successor) return false;
            set_all<size>(stretch, entry.successor);
            return true;
        };
        // Most lanes find what the last one did. No byte has the mark that these start with.
        Marks<SIZE> before = Marks<SIZE>::all(0xFFFF), after = before;
        const u32* const places = offsets.words;
        u32 left = 0;
        FOR_LANES(lane, lanes) {
            Mark* const own = marks + places[lane];
            const Marks<SIZE> found = Marks<SIZE>::at(own);
            if (__builtin_expect(found == before, true)) after.store(own);
            else if (found == after) overlaps = true;
            else if (all_stretches<SIZE>(own, advance)) before = found, after = Marks<SIZE>::at(own);
            else left |= 1u << lane;
        }
        has_overlap = overlaps;
        return left;
    }

    // Whether every access of the list comes before this one. If not, nothing more is asked in this turn.
    OUT_OF_LINE bool may_replace(Mark mark) {
        if (mark < FIRST_ENTRY) return mark == UNWRITTEN && (shared.entries[mark].replaced_in = turn);
        for (; mark && shared.entries[mark].replaced_in != turn; mark = shared.entries[mark].earlier) {
            if (!is_ordered(shared.entries[mark])) return false;
            shared.entries[mark].replaced_in = turn;
        }
        return true;
    }

    // Takes bytes back from shared.h, if their records all come before this write.
    OUT_OF_LINE bool forget_records(u32 offset) {
        Chunk& chunk = shared.chunks[offset / 16];
        const u16 bytes = low_bits(size) << offset % 16;
        auto races = [&](const Access& other) { return (other.bytes | other.contested) & bytes && other.time > s.warp.clock[other.thread / 32]; };
        if (std::any_of(chunk.reads.begin(), chunk.reads.end(), races) || std::any_of(chunk.writes.begin(), chunk.writes.end(), races)) return false;
        for (auto* records : {&chunk.reads, &chunk.writes}) revise(*records, [=](Access& other) { other.bytes &= ~bytes, other.contested &= ~bytes; });
        return true;
    }

    // As in shared.h, a write of the value that is there races with nothing, and counts only if no writer comes before.
    OUT_OF_LINE bool write_again(int lane) {
        Mark* const marks = shared.marks.data() + offsets[lane];
        const Mark mark = *marks;
        if (mark < FIRST_ENTRY || std::count(marks, marks + size, mark) != size) return false;
        if (is_settled(mark)) return true;
        Entry& entry = shared.entries[mark];
        if (entry.turn != turn) {
            for (Mark write = entry.write; write; write = shared.entries[shared.entries[write].earlier].write)
                if (shared.log[shared.entries[write].access].warp == s.warp.index) return false;  // perhaps this thread's
            entry.turn = turn, entry.successor = add_entry(mark, true);
        }
        std::fill_n(marks, size, entry.successor);
        shared.log[access].lanes |= 1u << lane, shared.log[access].may_overlap = true;
        return true;
    }

    // For a run in which a racing read sees the older value.
    OUT_OF_LINE void keep_previous(u32 offset) {
        Chunk& chunk = shared.use_chunk(offset / 16);
        memcpy(chunk.previous + offset % 16, shared.values.data() + offset, size);
        for (u32 at = offset; at < offset + size; at++)
            if (shared.marks[at] >= FIRST_ENTRY || chunk.written >> at % 16 & 1) chunk.has_previous |= 1 << at % 16;
    }

    // In the order of the lanes, since the last one's value stays.
    template <int SIZE> u32 mark_writes(const u8* from, int stride) {
        const Entry* const entries = shared.entries.get();
        const Mark written = add_entry(0, true);
        const bool keeps_previous = s.run.alteration.kind == SHARED_RACES;
        Mark* const all_marks = shared.marks.data();
        u8* const values = shared.values.data();
        auto is_free = [&, turn = turn](Mark* stretch, auto) __attribute__((always_inline)) { return entries[*stretch].replaced_in == turn || may_replace(*stretch); };
        u32 left = lanes, changed = 0;
        for (; left; left &= left - 1) {
            const u32 lane = __builtin_ctz(left), offset = offsets[lane];
            Mark* const marks = all_marks + offset;
            if (!memcmp(values + offset, from + lane * stride, SIZE) && !are_all<SIZE>(marks, UNWRITTEN)) {
                if (write_again(lane)) continue;
                break;
            }
            if (!(*marks == IN_CHUNK ? are_all<SIZE>(marks, IN_CHUNK) && forget_records(offset) : all_stretches<SIZE>(marks, is_free))) break;
            if (keeps_previous) keep_previous(offset);
            memcpy(values + offset, from + lane * stride, SIZE), set_all<SIZE>(marks, written);
            changed |= 1u << lane;
        }
        shared.log[access].lanes |= changed;
        if (changed) s.run.progress();
        return left;
    }
};
