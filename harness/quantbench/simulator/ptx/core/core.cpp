// The C interface, and the test of whether a doubtful access matters.
#include <utility>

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

// A launch in one order of its blocks. Runs are deterministic. So if the tensors come out otherwise when doubtful
// accesses go the other way that they could, a result depends on them.
struct Trial {
    const Launch& launch;
    GlobalMemory& memory;
    Doubts doubts;
    Finding fault;
    Summary summary;  // of the first run
    Changes changes;
    bool has_filled = false;

    void run_first() {
        for (bool is_over = false; !is_over;) {
            Run run{launch, memory, doubts};
            try {
                Scheduler(run).finish(), is_over = true;
            } catch (const Finding& found) {
                fault = found, is_over = true;
            } catch (const Restart&) {
                memory.before.undo(), doubts = {}, std::fill_n(launch.tallies, launch.instruction_count + 1, Tally{});
            }
            summary = run;
        }
    }

    Finding first_doubt(std::initializer_list<DoubtKind> kinds) const {
        for (DoubtKind kind : kinds)
            if (!doubts.of[kind].empty()) return doubts.of[kind].begin()->second;
        return {};
    }

    // It reports what that doubt changes: nothing, if it leads to a fault.
    Finding culprit(std::initializer_list<DoubtKind> kinds) {
        if (fault.kind || !first_doubt(kinds).kind) return first_doubt(kinds);
        memory.after = std::make_unique<Journal>(memory.before.as_it_is_now());
        for (DoubtKind kind : kinds) {
            Finding found = culprit_among(kind);
            if (!found.kind) continue;
            for (const auto& [region, span] : changes) launch.report(region, span.first, span.end);
            found.may_be_harmless = kind == LOST_WRITES || kind == UNWRITTEN_READS;
            return found;
        }
        return {};
    }

private:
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
    Finding culprit_among(DoubtKind kind) {
        std::vector<Finding> found;
        for (const auto& [pc, doubt] : doubts.of[kind]) found.push_back(doubt);
        if (found.empty()) return {};
        for (u8 filler : FILLERS) {
            auto is_harmless = [&](const Finding& last) { return !changes_a_result({kind, int(last.pc), filler}); };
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

// A flag orders only the blocks that have set it by then. So a wait for too few passes if the rest happen to be early.
bool is_worth_reversing(const Launch& launch, const Summary& summary) {
    constexpr i64 MOST_INSTRUCTIONS = 10'000'000, MOST_WARPS = MOST_RESIDENT_WARPS / 4;  // all may have to wait at once
    const i64 warps = product_of(launch.grid) * ((product_of(launch.block) + 31) / 32);
    return summary.relies_on_flags && summary.started > 1 && summary.instructions <= MOST_INSTRUCTIONS && warps <= MOST_WARPS;
}

// Unless it finds something, memory is left as it was. The order of float atomics may make the two results differ.
void try_in_reverse(Launch launch, GlobalMemory& memory, Finding* fault, Finding* doubt) {
    std::vector<Tally> tallies_in_vain(launch.instruction_count + 1);
    launch.tallies = tallies_in_vain.data(), launch.from_the_end ^= 1;
    Journal results = memory.before.as_it_is_now(), before = std::exchange(memory.before, {});
    before.put_back(), memory.after.reset();
    Trial trial{launch, memory};
    trial.run_first();
    if ((*doubt = trial.culprit({GLOBAL_RACES, LOST_UPDATES})).kind) return void(*fault = trial.fault);
    memory.before.undo(), results.put_back(), memory.before = std::move(before);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Handler qb_handler(const char* name) { return Named<Handler>::find(name); }

LanewiseHandler qb_lanewise_handler(const char* name) { return Named<LanewiseHandler>::find(name); }

void qb_write(const Region* regions, const Piece* pieces, i64 bytes, const u8* values) { write_pieces(regions, pieces, bytes, values); }

void qb_hash(const u8* data, i64 size, const u32* key, u64* sums) { hash_blocks(data, size, key, sums); }

// With a fault, the doubt is only the first one. -> how many clusters ran
i64 qb_execute(const Launch* launch, Finding* fault, Finding* doubt) {
    const auto kinds = {SHARED_RACES, GLOBAL_RACES, LOST_UPDATES, EARLY_READS, LOST_WRITES, UNWRITTEN_READS};
    GlobalMemory memory;
    for (i64 i = 0; i < launch->region_count; i++) memory.add(*launch, launch->regions[i]);
    Trial trial{*launch, memory};
    trial.run_first();
    const Summary& summary = trial.summary;
    if (!(*fault = trial.fault).kind && summary.started < product_of(launch->grid) / product_of(launch->cluster)) {
        memory.before.undo();  // or a lock or a counter would be left half done
        return summary.started;
    }
    if (!fault->kind) hand_over_trails(*launch, memory, summary.waits_before_dependents);
    if ((*doubt = trial.culprit(kinds)).kind || fault->kind) return summary.started;
    if (is_worth_reversing(*launch, summary)) try_in_reverse(*launch, memory, fault, doubt);
    if (!doubt->kind && !trial.first_doubt(kinds).kind && summary.instructions >= launch->least_instructions)
        hand_over_writes(*launch, memory, summary.instructions);
    return summary.started;
}
}
