// The C interface, and the test of whether a doubtful read matters.
#include "repeats.h"
#include "scheduler.h"

namespace {

// As floats of any width: a NaN, a large number, and a large negative one. The first run reads zeros.
constexpr u8 FILLERS[] = {0xFF, 0x7B, 0xFB};

struct Span { i64 first, end; };
using Changes = std::map<i64, Span>;  // by region

Changes changes_since(const Journal& journal, const std::vector<Region>& regions) {
    Changes changes;
    for_pieces(journal, regions, [&](Piece piece, const u8* values) {
        const i64 end = piece.offset + piece.size;
        if (memcmp(regions[piece.region].data + piece.offset, values, piece.size))
            changes.try_emplace(piece.region, Span{piece.offset, end}).first->second.end = end;
    });
    return changes;
}

// Runs are deterministic. So if the tensors come out otherwise when doubtful reads see the other values that they could
// have, a result depends on them.
struct Experiment {
    const Launch& launch;
    GlobalMemory& memory;
    Doubts& doubts;
    Changes changes;
    bool has_filled = false;

    bool changes_a_result(Alteration alteration) {
        memory.before.undo();
        Run run{launch, memory, doubts, alteration};
        bool has_faulted = false;
        try {
            Scheduler(run).finish();
        } catch (const Finding&) {
            has_faulted = true;
        }
        has_filled = run.has_filled;
        changes = has_faulted ? Changes() : changes_since(*memory.after, memory.regions);
        return has_faulted || !changes.empty();
    }

    // The doubt with which, taking them in order, a result first changes.
    Finding culprit(bool is_of_races) {
        std::vector<Finding> found;
        for (const auto& [pc, doubt] : is_of_races ? doubts.races : doubts.unwritten) found.push_back(doubt);
        if (found.empty()) return {};
        for (u8 filler : FILLERS) {
            auto is_harmless = [&](const Finding& last) { return !changes_a_result({is_of_races, int(last.pc), filler}); };
            if (!is_harmless(found.back())) {
                const Finding first = *std::partition_point(found.begin(), found.end() - 1, is_harmless);
                if (found.size() > 1) is_harmless(found.back());  // so that the tensors are left wholly spoiled
                return first;
            }
            if (!has_filled) break;
        }
        return {};
    }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Handler qb_handler(const char* name) { return Named<Handler>::find(name); }

LanewiseHandler qb_lanewise_handler(const char* name) { return Named<LanewiseHandler>::find(name); }

void qb_write(const Region* regions, const Piece* pieces, i64 bytes, const u8* values) { write_pieces(regions, pieces, bytes, values); }

void qb_hash(const u8* data, i64 size, const u32* key, u64* sums) { hash_blocks(data, size, key, sums); }

// It reports what a doubt changes: nothing, if that leads to a fault. With a fault, the doubt is only the first one.
// -> how many clusters ran
i64 qb_execute(const Launch* launch, Finding* fault, Finding* doubt) {
    GlobalMemory memory{{launch->regions, launch->regions + launch->region_count}};
    Doubts doubts;
    Run run{*launch, memory, doubts};
    try {
        Scheduler(run).finish();
    } catch (const Finding& found) {
        *fault = found;
    }
    const bool has_doubts = !doubts.races.empty() || !doubts.unwritten.empty();
    if (!fault->kind && run.started < product_of(launch->grid) / product_of(launch->cluster)) {
        memory.before.undo();  // or a lock or a counter would be left half done
    } else if (has_doubts && fault->kind) {
        *doubt = (doubts.races.empty() ? doubts.unwritten : doubts.races).begin()->second;
    } else if (has_doubts) {
        memory.after = std::make_unique<Journal>();
        memory.before.each_run([&](const u8* at, const u8*, u64 size) { memory.after->keep(at, size); });
        Experiment experiment{*launch, memory, doubts};
        *doubt = experiment.culprit(true);
        if (!doubt->kind) *doubt = experiment.culprit(false);
        if (doubt->kind) for (const auto& [region, span] : experiment.changes) launch->report(region, span.first, span.end);
    } else if (!fault->kind && run.instructions >= launch->least_instructions) {
        hand_over_writes(run);
    }
    return run.started;
}
}
