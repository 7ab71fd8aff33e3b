// Global memory, which remembers who touched each byte that the launch writes.
//
// As in shared.h, a race is only noted as a doubt, and core.cpp decides whether it matters. A write of the value that
// is there races with nothing.
//
// A region is watched only from its first write on, so reading weights costs nothing. If it had been read by then, the
// run starts again.
#pragma once

#include "overlap.h"

struct Restart {};

// What has happened to some bytes since they got their value. Bytes with the same past share one.
struct Past {
    u32 reads, writes, updates;  // lists
    u32 changer;                 // the last link of `writes`, if that write changed the value
    u16 read_count, update_count;
};

// The index of a Past for each grain of a page. A grain is as large as the accesses so far allow.
struct ShadowPage {
    static constexpr u64 BYTES = 1024;
    int shift = 0;
    std::vector<u32> pasts;
    std::vector<u8> previous;  // values, in a run whose racing reads see those

    void refine(int finer) {
        std::vector<u32> coarse(BYTES >> finer);
        coarse.swap(pasts);
        if (!coarse.empty()) for (size_t i = 0; i < pasts.size(); i++) pasts[i] = coarse[i >> (shift - finer)];
        shift = finer;
    }
};

struct Shadow {
    std::unordered_map<u64, ShadowPage> pages;  // by address / BYTES
    std::deque<Past> pasts{1};
    std::unordered_map<int, u32> last_records;  // by pc
    u64 last_number = 0;
    ShadowPage* last_page = nullptr;

    // `visit(past, page, offset in the page, offset in the access, size)`
    template <class F> INLINE void for_grains(const u8* at, u64 size, int element, F visit) {
        const int shift = __builtin_ctzll(u64(at) | size | element);
        for (u64 address = u64(at), end = address + size; address < end;) {
            if (address / ShadowPage::BYTES != last_number) last_page = &pages[last_number = address / ShadowPage::BYTES];
            ShadowPage& page = *last_page;
            if (page.pasts.empty() || shift < page.shift) page.refine(shift);
            const u64 grain = 1 << page.shift, stop = std::min(end, (last_number + 1) * ShadowPage::BYTES);
            for (; address < stop; address += grain) {
                const u64 within = address % ShadowPage::BYTES;
                visit(page.pasts[within >> page.shift], page, within, address - u64(at), grain);
            }
        }
    }
};

// Whether a read, whose first and last bytes are given, has to go through GlobalAccess.
INLINE bool is_watched(const Step& s, int region, const u8* first, const u8* end) {
    if (region < 0) return false;
    Watch& watch = s.run.memory.watches[region];
    if (s.block().has_launched_dependents) watch.note_late_read(first, end, s.pc);
    if (watch.read_pc < 0) watch.read_pc = s.pc, watch.first_read = first;
    return watch.is_written || (watch.is_left_by_earlier && is_early(s));
}

OUT_OF_LINE void begin_watch(const Step& s, int region) {
    GlobalMemory& memory = s.run.memory;
    bool has_missed_reads = false;
    memory.watches[region].write_pc = s.pc;
    for (size_t i = 0; i < memory.regions.size(); i++) {
        Watch& watch = memory.watches[i];
        if (!watch.is_written && memory.regions[i].overlaps(memory.regions[region])) watch.is_written = true, has_missed_reads |= watch.read_pc >= 0;
    }
    if (has_missed_reads && s.run.is_first()) throw Restart();
}

// One instruction's accesses, piece by piece. `finish` must follow.
class GlobalAccess {
    static constexpr u16 MOST_READS = 256, MOST_BLIND_UPDATES = 8;  // remembered for a grain
    static constexpr size_t MOST_LATE_VALUES = 1 << 16;

    Step& s;
    const Touch touch;
    Events& events = *s.run.events;
    Shadow& shadow = *s.run.shadow;
    const bool is_strong = touch == Touch::UPDATE || s.has(ORDERS);
    u32 record = 0;
    std::vector<u32> heeded;  // links

    // Most grains have the past of the one before.
    struct { u32 before = ~0u, after; bool changes, is_doubtful; } last;
    std::vector<u32> outrun;  // the records of reads that the write in hand races with
    int lane = 0;
    const u8* place = nullptr;

public:
    GlobalAccess(Step& s, Touch touch) : s(s), touch(touch) {}

    // `to` already holds what is there.
    OUT_OF_LINE void read(int by_lane, int region, const u8* at, u64 size, u8* to) {
        lane = by_lane;
        const Watch& watch = s.run.memory.watches[region];
        if (watch.is_left_by_earlier) read_early(at, size, to);
        if (!watch.is_written) return;
        const bool is_altered = s.run.alters(GLOBAL_RACES, s.pc) && s.run.doubts.of[GLOBAL_RACES].count(s.pc);
        shadow.for_grains(at, size, 16, [&](u32& past, ShadowPage& page, u64 within, u64 offset, u64 grain) {
            if (past != last.before) place = at + offset, judge_read(past);
            past = last.after;
            if (!is_altered) return;
            if (last.is_doubtful) memcpy(to + offset, page.previous.data() + within, grain);
            else take_late_values(at + offset, grain, to + offset);
        });
    }

    // Of elements of that many bytes. An update gives its result. Whether anything changed.
    OUT_OF_LINE bool write(int by_lane, int region, u8* at, u64 size, int element, const u8* from) {
        lane = by_lane;
        if (s.run.memory.watches[region].write_pc < 0) begin_watch(s, region);
        if (s.run.memory.watches[region].is_left_by_earlier) write_early(at, size);
        if (s.run.memory.will_write(at, size)) s.cluster().instructions = 0, s.run.has_news = true;
        const bool keeps_previous = s.run.alteration.kind == GLOBAL_RACES, may_be_lost = s.run.alters(LOST_UPDATES, s.pc) || s.run.alters(LOST_WRITES, s.pc);
        bool has_changed = false;
        shadow.for_grains(at, size, element, [&](u32& past, ShadowPage& page, u64 within, u64 offset, u64 grain) {
            const bool changes = !are_equal(at + offset, from + offset, grain);
            if (past != last.before || changes != last.changes) place = at + offset, judge_write(past, changes);
            past = last.after;
            if (!changes || (may_be_lost && last.is_doubtful)) return;
            if (!outrun.empty()) leave_late_values(at + offset, grain, from + offset);
            if (keeps_previous) page.previous.resize(ShadowPage::BYTES), memcpy(page.previous.data() + within, at + offset, grain);
            copy_bytes(at + offset, from + offset, grain), has_changed = true;
        });
        return has_changed;
    }

    void finish() { for (u32 link : heeded) observe(s, link); }

private:
    u32 own_record() {
        if (record) return record;
        const bool is_of_an_agent = s.warp.is_an_agent, needs_no_release = touch == Touch::READ || s.has(HEEDED) || is_of_an_agent;
        GlobalRecord own{number_of(s), s.warp.clock[s.warp.index] + 1, u32(s.block().index), s.pc, 0, u16(s.warp.index),
                         u16(s.cluster().thread_in_block(s.thread(lane))), touch, is_strong, needs_no_release};
        // A plain store after a fence serves as a flag too.
        if (s.has(SIGNALS)) own.signal = add_signal(s);
        else if (touch == Touch::WRITE && s.warp.hearsay) own.signal = s.warp.hearsay->release_signal;
        u32& latest = shadow.last_records[s.pc];
        const GlobalRecord& other = events.records[latest];
        if (other.cluster != own.cluster || other.warp != own.warp || other.time != own.time) latest = events.records.size(), events.records.push_back(own);
        return record = latest;
    }

    u32 add(const Past& past) { return shadow.pasts.push_back(past), shadow.pasts.size() - 1; }

    void heed(const Past& past) {
        if (!s.has(HEEDED)) return;
        for (u32 link : {past.changer, past.updates})
            if (link) heeded.push_back(link);
    }

    bool has(const GlobalRecord& other, Flag flag) const { return s.run.launch.code[other.pc].flags & flag; }

    Finding doubt_about(const GlobalRecord& other, Order order, const char* if_unordered) const {
        Finding doubt = s.finding(order == UNRELEASED ? "unreleased" : order == UNACQUIRED ? "unacquired" : if_unordered, lane, u64(place));
        doubt.other_pc = other.pc, doubt.other_thread = other.thread, doubt.other_block = other.block;
        return doubt;
    }

    // One for each instruction. A race between blocks is preferred, since the barrier that mends the other would not do.
    void note(DoubtKind kind, const Finding& doubt) {
        if (!s.run.is_first()) return;
        Finding& noted = s.run.doubts.of[kind].try_emplace(doubt.pc, doubt).first->second;
        if (noted.block == noted.other_block && doubt.block != doubt.other_block) noted = doubt;
    }

    // Volatile and atomic accesses may race with each other. Only a flag that promises their order makes that a fault.
    bool may_see(u32 writer, Order order) const { return order == ORDERED || (is_strong && events.records[writer].is_strong && order != UNRELEASED); }

    bool is_stale(const Past& past) {
        const bool reads_l1 = !(is_strong || s.has(POLLS));
        auto doubt = [&](u32 writer, Order order) { return note(GLOBAL_RACES, doubt_about(events.records[writer], order, "global race")), true; };
        for (u32 link = past.updates; link; link = events.links[link].next)
            if (const u32 writer = events.links[link].record; !may_see(writer, order_of(s, writer, reads_l1))) return doubt(writer, order_of(s, writer, reads_l1));
        if (!past.changer) return false;
        for (u32 link = past.writes; link; link = events.links[link].next)  // of the writes of one value, any will do
            if (const u32 writer = events.links[link].record; may_see(writer, order_of(s, writer, reads_l1))) return false;
        const u32 writer = events.links[past.changer].record;
        return doubt(writer, order_of(s, writer, reads_l1));
    }

    OUT_OF_LINE void judge_read(u32 index) {
        Past past = shadow.pasts[index];
        heed(past);
        last.before = last.after = index, last.is_doubtful = !s.has(READS_A_FLAG) && is_stale(past);
        if (s.has(READS_A_FLAG) || past.read_count == MOST_READS || events.links[past.reads].record == own_record()) return;
        past.reads = events.link(own_record(), past.reads), past.read_count++;
        last.after = add(past);
    }

    bool may_race_with(const GlobalRecord& other) const {
        const bool is_out_of_scope = other.cluster != s.cluster().number && (s.has(BLOCK_SCOPED) || has(other, BLOCK_SCOPED));
        if (is_strong && other.is_strong) return !is_out_of_scope;
        const bool is_fenced = s.warp.hearsay && s.warp.hearsay->release_signal;  // as a plain store that opens a lock is
        return (s.has(READS_A_FLAG) && other.signal) || (has(other, READS_A_FLAG) && is_fenced);
    }

    void check_writes(u32 link, bool only_the_last = false) {
        for (; link; link = only_the_last ? 0 : events.links[link].next) {
            const GlobalRecord& other = events.records[events.links[link].record];
            if (may_race_with(other)) continue;
            const Order order = order_of(s, events.links[link].record, false);
            if (order == ORDERED) continue;
            const DoubtKind kind = touch == Touch::WRITE && other.touch == Touch::WRITE ? LOST_WRITES : LOST_UPDATES;
            note(kind, doubt_about(other, order, is_strong && other.is_strong ? "narrow scope" : "global race"));
            last.is_doubtful |= kind == s.run.alteration.kind;
            return;
        }
    }

    void check_reads(u32 link) {
        for (; link; link = events.links[link].next) {
            const u32 reader = events.links[link].record;
            const GlobalRecord& other = events.records[reader];
            if ((is_strong && other.is_strong) || order_of(s, reader, false) == ORDERED) continue;
            Finding doubt = doubt_about(other, CONCURRENT, "global race");
            std::swap(doubt.pc, doubt.other_pc), std::swap(doubt.thread, doubt.other_thread), std::swap(doubt.block, doubt.other_block);
            note(GLOBAL_RACES, doubt), outrun.push_back(reader);
        }
    }

    OUT_OF_LINE void judge_write(u32 index, bool changes) {
        Past past = shadow.pasts[index];
        last = {index, index, changes, false}, outrun.clear();
        heed(past);
        if (changes && index) {
            if (s.run.is_first()) check_reads(past.reads);
            check_writes(past.writes), check_writes(past.updates, touch == Touch::UPDATE);
        }
        if (touch == Touch::UPDATE) {
            if (!changes || (past.update_count >= MOST_BLIND_UPDATES && !s.has(SIGNALS)) || events.links[past.updates].record == own_record()) return;
            past.updates = events.link(own_record(), past.updates), past.update_count += past.update_count < MOST_BLIND_UPDATES;
        } else if (changes) {
            const u32 link = events.link(own_record(), 0);
            past = {0, link, 0, link};
        } else {
            if (events.links[past.writes].record == own_record()) return;
            past.writes = events.link(own_record(), past.writes);
        }
        last.after = add(past);
    }

    // A read that has already happened gets the later value in the next run.
    OUT_OF_LINE void leave_late_values(const u8* at, u64 size, const u8* from) {
        auto& values = s.run.doubts.late_values;
        for (size_t i = 0; i < outrun.size() && values.size() < MOST_LATE_VALUES; i++)
            for (u64 byte = 0; byte < size; byte++) {
                const GlobalRecord& reader = events.records[outrun[i]];
                values.try_emplace({reader.pc, reader.block, reader.warp, i64(at + byte)}, from[byte]);
            }
    }

    OUT_OF_LINE void take_late_values(const u8* at, u64 size, u8* to) const {
        const auto& values = s.run.doubts.late_values;
        for (u64 byte = 0; byte < size; byte++)
            if (const auto late = values.find({s.pc, u32(s.block().index), s.warp.index, i64(at + byte)}); late != values.end()) to[byte] = late->second;
    }

    // A flag that the earlier launch sets can stand in for the wait.
    bool waits_by_a_flag() const {
        if (s.has(READS_A_FLAG) && s.has(HEEDED)) end_overlap(s);
        return s.has(READS_A_FLAG);
    }

    void read_early(const u8* at, u64 size, u8* to) {
        const Spans& written = s.run.launch.written_earlier;
        if (!written.meet(at, size) || !is_early(s) || waits_by_a_flag()) return;
        note(EARLY_READS, s.finding("early read", lane, u64(at), size));
        if (!s.run.alters(EARLY_READS, s.pc)) return;
        for (u64 byte = 0; byte < size; byte++)
            if (written.meet(at + byte, 1)) to[byte] = s.run.alteration.filler;
        s.run.has_filled = true;
    }

    void write_early(const u8* at, u64 size) {
        const Launch& launch = s.run.launch;
        if ((launch.written_earlier.meet(at, size) || launch.read_earlier.meet(at, size)) && is_early(s) && !waits_by_a_flag())
            throw s.finding("early write", lane, u64(at), size);
    }
};
