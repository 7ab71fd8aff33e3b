// The sectors of global memory and the wavefronts of shared memory that each instruction takes.
#pragma once

#include "machine.h"

constexpr u32 SECTOR = 32, BANKS = 32, WAVEFRONT = 4 * BANKS;  // bytes, words and bytes

// `visit(value)`, once for each that the lanes have.
template <class Value, class F> INLINE void for_distinct(const Value* values, u32 lanes, F visit) {
    Value seen[32], largest = 0;
    int count = 0;
    FOR_LANES(lane, lanes) {
        const Value value = values[lane];
        if (count && value <= largest && (value == seen[count - 1] || std::find(seen, seen + count, value) != seen + count)) continue;
        seen[count++] = value, largest = std::max(largest, value), visit(value);
    }
}

template <class Address> INLINE Tally sectors_of(const Address* addresses, u32 lanes) {
    Address sectors[32];
    for (int lane = 0; lane < 32; lane++) sectors[lane] = addresses[lane] / SECTOR;
    Tally tally{};
    for_distinct(sectors, lanes, [&](Address) { tally.global_bytes += SECTOR; });
    return tally;
}

// Accesses of 8 and 16 bytes go by half and quarter warps. Two of those go together if a load's lanes pair up.
// Each takes as many wavefronts as its busiest bank has distinct words.
OUT_OF_LINE Tally wavefronts_of(const Lanes& addresses, u32 lanes, int size, bool is_a_load) {
    const u32 shift = __builtin_ctz(std::max(size, 4)), places = WAVEFRONT >> shift;
    auto pair_up = [&](u32 step) {
        FOR_LANES(lane, lanes) if (lanes >> (lane ^ step) & 1 && addresses[lane] != addresses[lane ^ step]) return false;
        return true;
    };
    const u32 together = is_a_load && places < 32 && (pair_up(1) || pair_up(2)) ? 2 * places : places;
    Lanes pieces;
    FOR_PARTS(part) pieces.parts[part] = addresses.parts[part] >> shift;
    Tally tally{};
    for (u32 first = 0; first < 32; first += together) {
        const u32 group = lanes & u32(low_bits(together) << first);
        if (!group) continue;
        u32 used = 0;
        FOR_LANES(lane, group) used |= 1u << (pieces[lane] & (places - 1));
        u8 depths[BANKS] = {}, deepest = 1;
        if (__builtin_popcount(used) < __builtin_popcount(group))
            for_distinct(pieces.words, group, [&](u32 piece) { deepest = std::max(deepest, ++depths[piece & (places - 1)]); });
        tally.wavefronts += deepest, tally.fewest_wavefronts++;
    }
    return tally;
}

// Of lanes that may lie anywhere. The addresses are those of `space`.
OUT_OF_LINE void count_access(Step& s, int space, Register addresses, i64 offset, u32 lanes, int size, bool is_a_load = false) {
    u64 whole[32];
    Lanes lows;
    u32 shared = 0, global = 0;
    for (int lane = 0; lane < 32; lane++) {
        lows[lane] = whole[lane] = addresses[lane] + offset;
        const u64 into = space == GENERIC ? whole[lane] >> 40 : space;
        shared |= u32(into == SHARED) << lane, global |= u32(into >= GLOBAL) << lane;
    }
    s.tally() += sectors_of(whole, lanes & global);
    if (lanes & shared) s.tally() += wavefronts_of(lows, lanes & shared, size, is_a_load);
}

// Of operand 0.
inline void count_access(Step& s, u32 lanes, int size, bool is_a_load = false) {
    count_access(s, s.in.mode, s[0], s.in.offset, lanes, size, is_a_load);
}

OUT_OF_LINE void learn_pattern(Pattern& pattern, const Lanes& offsets, u32 shift, u32 lanes, int size, bool is_in_shared, bool is_a_load) {
    FOR_PARTS(part) pattern.addresses.parts[part] = offsets.parts[part] + shift;
    pattern.lanes = lanes;
    pattern.cost = is_in_shared ? wavefronts_of(pattern.addresses, lanes, size, is_a_load) : sectors_of(pattern.addresses.words, lanes);
}

// Of lanes in one region, the first at `address`. They mostly lie as they did the last time, but for a shift by whole
// sectors, and then cost the same.
INLINE void count_together(Step& s, const Lanes& offsets, u32 address, u32 lanes, int size, bool is_in_shared, bool is_a_load) {
    const u32 shift = address % SECTOR - offsets[__builtin_ctz(lanes)];
    Pattern& last = s.run.pattern_of(2 * s.pc + is_in_shared);
    Words differences{};
    FOR_PARTS(part) differences |= (offsets.parts[part] + shift) ^ last.addresses.parts[part];
    if (lanes != last.lanes || bits_of(differences != 0)) learn_pattern(last, offsets, shift, lanes, size, is_in_shared, is_a_load);
    s.tally() += last.cost;
}

// Bulk copies and wgmma move whole rows of shared memory.
inline void count_rows(const Step& s, i64 bytes) {
    const i64 wavefronts = (bytes + WAVEFRONT - 1) / WAVEFRONT;
    s.tally() += {0, 0, wavefronts, wavefronts};
}

// The pieces of global memory of one bulk copy, in order.
struct SectorCount {
    const Step& s;
    u64 last = 0;

    void add(u64 address, i64 size) {
        if (!size) return;
        const u64 first = address / SECTOR, end = (address + size - 1) / SECTOR;
        s.tally().global_bytes += SECTOR * (end - first + (first != last)), last = end;
    }
};
