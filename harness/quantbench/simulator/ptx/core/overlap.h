// Programmatic dependent launch. Until its wait, a launch runs beside those before it. overlap.py knows their bytes.
#pragma once

#include "ordering.h"
#include "repeats.h"

inline void end_overlap(const Step& s) {
    if (s.warp.has_waited) return;
    s.warp.has_waited = true, events_of(s).waited_at = s.warp.clock[s.warp.index] + 1;
}

HANDLER(await_earlier_launch) {
    s.run.waits_before_dependents |= !s.block().has_launched_dependents;
    if (s.run.launch.overlaps()) end_overlap(s);
}

HANDLER(launch_dependents) { s.block().has_launched_dependents = true; }

// One warp's wait serves all that come after it.
OUT_OF_LINE bool learns_of_a_wait(const Step& s) {
    const Events& events = *s.run.events;
    const auto& warps = events.clusters[number_of(s)];
    for (size_t warp = 0; warp < warps.size(); warp++)
        if (warps[warp].waited_at <= s.warp.clock[warp]) return s.warp.has_waited = true;
    if (!s.cluster().has_observed) return false;
    Knowledge& seen = seen_by(s);
    return s.warp.has_waited = seen.finds(events, [&] { return seen.covers_a_wait(events); });
}

inline bool is_early(const Step& s) { return !s.warp.has_waited && !learns_of_a_wait(s); }

// What a launch has touched, with the pc of its first such access to the region. The next one may overlap a late read.
struct Trail { Piece piece; i64 pc; enum : i64 { WRITE, LATE_READ, FIRST_READ } kind; };

inline void hand_over_trails(const Launch& launch, const GlobalMemory& memory, bool waits_before_dependents) {
    std::vector<Trail> trails;
    for_pieces(memory.before, memory.regions, [&](Piece piece, const u8*) {
        const int pc = memory.watches[piece.region].write_pc;
        if (pc >= 0 && (trails.empty() || !trails.back().piece.extend(piece))) trails.push_back({piece, pc, Trail::WRITE});
    });
    for (i64 i = 0; i < i64(memory.regions.size()); i++) {
        const Watch& watch = memory.watches[i];
        const u8* const start = memory.regions[i].data;
        if (watch.read_pc >= 0) trails.push_back({{i, watch.first_read - start, 1}, watch.read_pc, Trail::FIRST_READ});
        if (watch.late_read_pc >= 0) trails.push_back({{i, watch.first_late - start, watch.end_late - watch.first_late}, watch.late_read_pc, Trail::LATE_READ});
    }
    launch.leave(trails.data(), trails.size() * sizeof(Trail), waits_before_dependents);
}
