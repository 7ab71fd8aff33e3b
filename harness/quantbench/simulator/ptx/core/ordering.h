// Whether an access to global memory comes before another, by PTX's memory model.
//
// Within a cluster, the warps' vector clocks tell. Between clusters, order comes only through a flag:
//
//   writer    data -> barrier -> release -> flag
//   reader                                  flag -> acquire -> barrier -> data
//
// A write that may be a flag keeps its warp's clock. A read that heeds it, and each fence, is an event of its own warp,
// so barriers carry it to other warps like any access. What a warp knows of other clusters is worked out from those
// events only when it meets one of their accesses.
//
// Where hardware promises more than the manual and kernels rely on it, we follow the hardware:
// - any thread's fence will do, if it lies between the data and the flag;
// - a read needs no release before the flag, nor does an atomic whose result was used, or a finished bulk store;
// - a write, an atomic or a load that passes by L1 needs no acquire after the flag.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "machine.h"

enum class Touch : u8 { READ, WRITE, UPDATE };

// One warp's accesses by one instruction, between two of its synchronizations.
struct GlobalRecord {
    u32 cluster, time, block;
    int pc;
    u32 signal;  // the index of the clock that it passes on to whoever heeds it, or 0
    u16 warp, thread;
    Touch touch;
    bool is_strong, needs_no_release;
};

struct Link { u32 record, next; };  // lists share their tails, and end with 0

struct FenceEvent { u32 time; Clock clock; };
struct Observation { u32 time, link; };  // of the writes in that list

struct WarpEvents {
    std::vector<FenceEvent> releases, acquires;
    std::vector<Observation> observations;
    u32 waited_at = ~0u;  // for the launch before
};

// Of one run. Index 0 of each stands for none.
struct Events {
    std::deque<std::vector<WarpEvents>> clusters{1};  // [cluster, warp]
    std::deque<GlobalRecord> records{1};
    std::deque<Link> links{1};
    std::deque<Clock> signals{1};

    u32 link(u32 record, u32 next) { return links.push_back({record, next}), links.size() - 1; }
};

inline u32 number_of(const Step& s) {
    u32& number = s.cluster().number;
    if (!number) number = s.run.events->clusters.size(), s.run.events->clusters.emplace_back();
    return number;
}

inline WarpEvents& events_of(const Step& s) {
    auto& warps = s.run.events->clusters[number_of(s)];
    if (warps.size() <= size_t(s.warp.index)) warps.resize(s.warp.index + 1);
    return warps[s.warp.index];
}

inline u32 time_in(const Clock& clock, size_t warp) { return warp < clock.size() ? clock[warp] : 0; }

template <class Event> auto first_after(const std::vector<Event>& events, u32 time) {
    return std::partition_point(events.begin(), events.end(), [=](const Event& event) { return event.time <= time; });
}

// All that comes before some point, in any cluster. It follows flags back only as far as a question needs.
class Knowledge {
    std::unordered_map<u32, Clock> clocks;  // by cluster
    std::unordered_set<u32> links, heeded;
    std::vector<u32> pending;  // links

public:
    void learn(const Events& events, u32 cluster, const Clock& clock) {
        Clock& known = clocks[cluster];
        const auto& warps = events.clusters[cluster];
        for (size_t warp = 0; warp < warps.size(); warp++) {
            const auto& observations = warps[warp].observations;
            for (auto seen = first_after(observations, time_in(known, warp)); seen != observations.end() && seen->time <= time_in(clock, warp); ++seen)
                pending.push_back(seen->link);
        }
        join(known, clock);
    }

    template <class F> bool finds(const Events& events, F holds) {
        while (!holds()) {
            if (pending.empty()) return false;
            const u32 index = pending.back();
            pending.pop_back();
            if (!links.insert(index).second) continue;
            const Link link = events.links[index];
            const GlobalRecord& record = events.records[link.record];
            if (link.next) pending.push_back(link.next);
            if (heeded.insert(link.record).second && record.signal) learn(events, record.cluster, events.signals[record.signal]);
        }
        return true;
    }

    bool has_heeded(u32 record) const { return heeded.count(record); }

    bool covers(const GlobalRecord& record) const {
        const auto known = clocks.find(record.cluster);
        return known != clocks.end() && record.time <= time_in(known->second, record.warp);
    }

    bool covers_a_release_of(const Events& events, const GlobalRecord& record) const {
        if (!covers(record) || record.needs_no_release) return covers(record);
        const Clock& known = clocks.at(record.cluster);
        const auto& warps = events.clusters[record.cluster];
        for (size_t warp = 0; warp < warps.size(); warp++) {
            const auto later = first_after(warps[warp].releases, time_in(known, warp));
            if (later != warps[warp].releases.begin() && record.time <= time_in(later[-1].clock, record.warp)) return true;
        }
        return false;
    }

    bool covers_a_wait(const Events& events) const {
        for (const auto& [cluster, known] : clocks)
            for (size_t warp = 0; warp < events.clusters[cluster].size(); warp++)
                if (events.clusters[cluster][warp].waited_at <= time_in(known, warp)) return true;
        return false;
    }
};

struct Hearsay {
    Knowledge seen, acquired;
    std::unordered_set<u32> observed;  // links, by this warp itself
    u32 release_signal = 0;            // of its last release
};

inline Hearsay& hearsay_of(const Step& s) {
    if (!s.warp.hearsay) s.warp.hearsay = std::make_shared<Hearsay>();
    return *s.warp.hearsay;
}

inline u32 add_signal(const Step& s) {
    s.warp.synchronize();
    return s.run.events->signals.push_back(s.warp.clock), s.run.events->signals.size() - 1;
}

OUT_OF_LINE void release_to_device(const Step& s) {
    hearsay_of(s).release_signal = add_signal(s);
    events_of(s).releases.push_back({s.warp.clock[s.warp.index], s.warp.clock});
}

OUT_OF_LINE void acquire_from_device(const Step& s) {
    if (!s.cluster().has_observed) return;
    s.warp.synchronize();
    events_of(s).acquires.push_back({s.warp.clock[s.warp.index], s.warp.clock});
}

OUT_OF_LINE void observe(const Step& s, u32 link) {
    constexpr int MOST_NEIGHBOURS = 64;
    if (!hearsay_of(s).observed.insert(link).second) return;
    s.warp.synchronize(), s.cluster().has_observed = true;
    events_of(s).observations.push_back({s.warp.clock[s.warp.index], link});
    // A flag in global memory may guard shared memory, which knows only the clock.
    const Events& events = *s.run.events;
    for (int count = 0; link && count < MOST_NEIGHBOURS; count++, link = events.links[link].next)
        if (const GlobalRecord& record = events.records[events.links[link].record]; record.cluster == s.cluster().number)
            join(s.warp.clock, events.signals[record.signal]);
}

inline Knowledge& seen_by(const Step& s) {
    Knowledge& seen = hearsay_of(s).seen;
    return seen.learn(*s.run.events, number_of(s), s.warp.clock), seen;
}

inline Knowledge& acquired_by(const Step& s) {
    Knowledge& acquired = hearsay_of(s).acquired;
    const auto& warps = s.run.events->clusters[number_of(s)];
    for (size_t warp = 0; warp < warps.size(); warp++)
        if (const auto later = first_after(warps[warp].acquires, s.warp.clock[warp]); later != warps[warp].acquires.begin())
            acquired.learn(*s.run.events, number_of(s), later[-1].clock);
    return acquired;
}

enum Order { CONCURRENT, UNRELEASED, UNACQUIRED, ORDERED };

OUT_OF_LINE Order order_by_flags(const Step& s, u32 index, bool reads_l1) {
    const Events& events = *s.run.events;
    const GlobalRecord& record = events.records[index];
    Knowledge& seen = seen_by(s);
    if (!seen.finds(events, [&] { return seen.has_heeded(index) || seen.covers(record); })) return CONCURRENT;
    s.run.relies_on_flags = true;
    if (record.cluster == s.cluster().number) return ORDERED;
    if (!seen.finds(events, [&] { return seen.has_heeded(index) || seen.covers_a_release_of(events, record); })) return UNRELEASED;
    if (!reads_l1 || seen.has_heeded(index)) return ORDERED;
    Knowledge& acquired = acquired_by(s);
    if (acquired.finds(events, [&] { return acquired.covers_a_release_of(events, record); })) return ORDERED;
    return seen.finds(events, [&] { return seen.has_heeded(index); }) ? ORDERED : UNACQUIRED;
}

// The lanes of a warp are taken to be in order.
INLINE Order order_of(const Step& s, u32 index, bool reads_l1) {
    const GlobalRecord& record = s.run.events->records[index];
    if (record.cluster == s.cluster().number && (record.warp == s.warp.index || record.time <= s.warp.clock[record.warp])) return ORDERED;
    return s.cluster().has_observed ? order_by_flags(s, index, reads_l1) : CONCURRENT;
}
