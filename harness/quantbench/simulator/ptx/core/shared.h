// Shared memory, which remembers who touched each byte and when.
//
// A read is doubtful if the byte was never written, if a cp.async to it has not been waited for, or if another thread
// writes it with no barrier in between. Right kernels make such reads too, of padding and of stages past the last, and
// discard them. So a doubt is only noted here. core.cpp decides whether it matters.
#pragma once

#include "history.h"

struct SharedPlace {
    Block& block;
    u32 address;
    int size;

    Chunk& chunk() const { return block.shared.chunks[address / 16]; }
    u8* values() const { return block.shared.values.data() + address / 16 * 16; }  // of the chunk
    int first() const { return address % 16; }
    u16 bytes() const { return low_bits(size) << first(); }
};

// The top byte of an address is 0 for the thread's own block, and otherwise 1 + the rank of a block of its cluster.
INLINE SharedPlace find_shared(Step& s, int lane, u32 address, int size) {
    auto fault = [&](const char* kind) { return s.finding(kind, lane, start_of(SHARED) + int(address), size); };
    const u32 rank = address >> 24, offset = address & 0xFFFFFF;
    if (rank && rank > s.cluster().blocks.size()) throw fault("stray");
    Block& block = rank ? s.cluster().blocks[rank - 1] : s.block();
    address = offset;
    if (!block.live_warps) throw fault("exited");
    if (offset >= block.shared.marks.size() || size > 16) throw fault("stray");
    const SharedPlace place{block, offset, size};
    const Mark* const marks = block.shared.marks.data() + offset;
    const int last = std::min<int>(size, 16 - offset % 16) - 1;  // a variable starts a chunk, so this byte tells
    if (marks[last] == UNDECLARED) throw fault("stray");
    if (offset & (size - 1)) throw fault("misaligned");
    return place;
}

inline bool comes_before(const Access& access, const Step& s, int lane, bool is_atomic) {
    const bool is_ordered = (access.thread == s.thread(lane)) | (access.time <= s.warp.clock[access.thread / 32]);
    return (is_ordered | (is_atomic & access.is_atomic)) & (access.time != IN_FLIGHT);
}

inline Access access_by(const Step& s, int lane, u16 bytes, bool is_atomic, u32 serial) {
    return {u16(s.thread(lane)), bytes, 0, is_atomic, s.warp.clock[s.warp.index] + 1, serial, s.pc};
}

inline int thread_in_block(const Step& s, const Access& access) { return s.cluster().thread_in_block(access.thread); }

// Keeps what was there. Whether anything changed.
inline bool replace_bytes(const SharedPlace& place, const u8* from) {
    Chunk& chunk = place.chunk();
    u8* const to = place.values() + place.first();
    if (!(place.bytes() & ~chunk.written) && are_equal(to, from, place.size)) return false;
    copy_bytes(chunk.previous + place.first(), to, place.size), copy_bytes(to, from, place.size);
    chunk.has_previous |= place.bytes() & chunk.written, chunk.written |= place.bytes();
    return true;
}

// One for each instruction. A race between warps is preferred, since the __syncwarp that mends the other would not do.
inline void note_race(Step& s, const Finding& race) {
    auto is_in_one_warp = [](const Finding& each) { return each.thread / 32 == each.other_thread / 32; };
    Finding& noted = s.run.doubts.of[SHARED_RACES].try_emplace(race.pc, race).first->second;
    if (!is_in_one_warp(race) && is_in_one_warp(noted) && !strcmp(noted.kind, "race")) noted = race;
}

inline void note_doubt(Step& s, int lane, const SharedPlace& place, u16 doubtful) {
    Finding doubt = s.finding("unwritten", lane, start_of(SHARED) + place.address, place.size);
    if (doubtful & ~place.chunk().written) s.run.doubts.of[UNWRITTEN_READS].try_emplace(s.pc, doubt);
    for (const Access& write : place.chunk().writes) {
        if (!((write.bytes | write.contested) & doubtful)) continue;
        doubt.kind = write.time == IN_FLIGHT ? "in flight" : write.contested & doubtful ? "contested" : "race";
        doubt.other_pc = write.pc, doubt.other_thread = thread_in_block(s, write);
        note_race(s, doubt);
    }
}

inline void alter_read(Step& s, int lane, const SharedPlace& place, u16 doubtful, u32 serial, u8* to) {
    const Chunk& chunk = place.chunk();
    const Alteration& alteration = s.run.alteration;
    doubtful &= alteration.kind == SHARED_RACES ? chunk.written : ~chunk.written;
    FOR_LANES(i, doubtful) to[i - place.first()] = chunk.has_previous >> i & 1 ? chunk.previous[i] : alteration.filler;
    s.run.has_filled |= doubtful & ~chunk.has_previous;
    if (alteration.kind != SHARED_RACES) return;
    const auto& late_writes = s.run.doubts.late_writes;
    const auto late = late_writes.find({s.cluster().blocks[0].index, s.thread(lane), serial});
    if (late == late_writes.end() || late->second.pc != s.pc) return;
    FOR_LANES(i, late->second.bytes & place.bytes() & ~doubtful) to[i - place.first()] = late->second.values[i];
}

OUT_OF_LINE void read_shared(Step& s, int lane, const SharedPlace& place, u8* to, bool is_atomic = false) {
    Chunk& chunk = detailed_chunk(place.block, place.address / 16);
    u16 settled = 0, contested = 0;
    for (const Access& write : chunk.writes) {
        settled |= comes_before(write, s, lane, is_atomic) ? write.bytes : 0;
        contested |= write.contested;
    }
    const u16 doubtful = place.bytes() & (~settled | contested);
    const u32 serial = s.warp.reads[lane]++;
    copy_bytes(to, place.values() + place.first(), place.size);
    if (doubtful && s.run.is_first()) note_doubt(s, lane, place, doubtful);
    if (s.run.alters(SHARED_RACES, s.pc) || s.run.alters(UNWRITTEN_READS, s.pc)) alter_read(s, lane, place, doubtful, serial, to);
    if (!s.run.is_first() || is_atomic) return;
    record_read(chunk, access_by(s, lane, place.bytes(), false, serial));
}

// The read has already happened, so it is noted for the next run.
inline void note_late_write(Step& s, int lane, const SharedPlace& place, const Access& read, u16 raced) {
    LateWrite& late = s.run.doubts.late_writes[{s.cluster().blocks[0].index, read.thread, read.serial}];
    late.pc = read.pc, late.bytes |= raced;
    FOR_LANES(i, raced) late.values[i] = place.values()[i];
    const Finding write = s.finding("race", lane, start_of(SHARED) + place.address, place.size);
    const Block& readers = s.cluster().blocks[s.cluster().answerable(read.thread) / 32 / s.block().warps.size()];
    const Finding doubt{write.kind, read.pc, readers.index, thread_in_block(s, read), write.address, write.size, s.pc, write.thread};
    note_race(s, doubt);
}

enum class Write { PLAIN, ATOMIC, ASYNCHRONOUS };

// A write of the value that is there races with nothing. The earlier writers stay on record, and any of them will do.
OUT_OF_LINE void write_shared(Step& s, int lane, const SharedPlace& place, const u8* from, Write how = Write::PLAIN) {
    Chunk& chunk = detailed_chunk(place.block, place.address / 16);
    const bool is_atomic = how == Write::ATOMIC;
    const u16 bytes = place.bytes(), changed = replace_bytes(place, from) ? bytes : 0;
    u16 settled = 0;
    if (changed) s.run.progress();
    revise(chunk.reads, [&](Access& read) {
        if (!(read.bytes & changed)) return;
        if (!comes_before(read, s, lane, false)) note_late_write(s, lane, place, read, read.bytes & changed);
        read.bytes &= ~changed;
    });
    revise(chunk.writes, [&](Access& write) {
        if (!((write.bytes | write.contested) & bytes)) return;
        if (comes_before(write, s, lane, is_atomic)) settled |= write.bytes & bytes & ~changed, write.contested &= ~bytes;
        else if (write.pc != s.pc) write.contested |= write.bytes & changed;  // at one line, any winner may be meant
        write.bytes &= ~changed;
    });
    if (settled == place.bytes()) return;
    Access& write = chunk.writes.emplace_back(access_by(s, lane, bytes & ~settled, is_atomic, s.warp.groups[lane]));
    if (how != Write::ASYNCHRONOUS) return;
    write.time = IN_FLIGHT;
    s.warp.add_copy(lane, {&chunk, s.warp.groups[lane]});
}

// All but the `pending` latest groups of a thread's cp.async become its own ordinary writes.
inline void land_copies(Step& s, int lane, u32 pending) {
    std::vector<Copy>& copies = s.warp.copies[lane];
    auto lands = [&](const Copy& copy) {
        if (copy.group + pending >= s.warp.groups[lane]) return false;
        for (Access& write : copy.chunk->writes)
            if (write.time == IN_FLIGHT && write.thread == s.thread(lane) && write.serial == copy.group)
                write.time = s.warp.clock[s.warp.index] + 1;
        return true;
    };
    copies.erase(std::remove_if(copies.begin(), copies.end(), lands), copies.end());
    if (copies.empty()) s.warp.copying &= ~(1u << lane);
}
