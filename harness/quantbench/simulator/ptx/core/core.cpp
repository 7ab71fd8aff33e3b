// The C interface, and the test of whether a doubtful read matters.
#include "scheduler.h"

namespace {

using Contents = std::vector<std::vector<u8>>;  // by region

// As floats of any width: a NaN, a large number, and a large negative one. The first run reads zeros.
constexpr u8 FILLERS[] = {0xFF, 0x7B, 0xFB};

Contents contents_of(const Launch& launch) {
    Contents contents;
    for (const Region* each = launch.regions; each < launch.regions + launch.region_count; each++)
        contents.emplace_back(each->data, each->data + each->size);
    return contents;
}

bool differs(const Region& region, const std::vector<u8>& bytes) {
    return region.size && memcmp(region.data, bytes.data(), region.size);
}

// Runs are deterministic. So if the tensors come out otherwise when doubtful reads see the other values that they could
// have, a result depends on them.
struct Experiment {
    const Launch& launch;
    Doubts& doubts;
    const Contents &before, after;
    u8* changed;  // by region
    bool has_filled = false;

    bool changes_a_result(Alteration alteration) {
        for (i64 i = 0; i < launch.region_count; i++)  // only where it must: some tensors are mapped read-only
            if (differs(launch.regions[i], before[i])) memcpy(launch.regions[i].data, before[i].data(), before[i].size());
        Run run{launch, doubts, alteration};
        bool has_faulted = false;
        try {
            Scheduler(run).finish();
        } catch (const Finding&) {
            has_faulted = true;
        }
        has_filled = run.has_filled;
        for (i64 i = 0; i < launch.region_count; i++) changed[i] = !has_faulted && differs(launch.regions[i], after[i]);
        return has_faulted || std::count(changed, changed + launch.region_count, 1);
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

extern "C" {

Handler qb_handler(const char* name) {
    const Named* each = Named::first;
    while (each && strcmp(each->name, name)) each = each->next;
    return each ? each->handler : nullptr;
}

// A doubt comes with the regions that it changes: none, if it leads to a fault. With a fault, it is only the first one.
void qb_execute(const Launch* launch, Finding* fault, Finding* doubt, u8* changed) {
    const Contents before = contents_of(*launch);
    Doubts doubts;
    Run run{*launch, doubts};
    try {
        Scheduler(run).finish();
    } catch (const Finding& found) {
        *fault = found;
    }
    if (doubts.races.empty() && doubts.unwritten.empty()) return;
    if (fault->kind) {
        *doubt = (doubts.races.empty() ? doubts.unwritten : doubts.races).begin()->second;
        return;
    }
    Experiment experiment{*launch, doubts, before, contents_of(*launch), changed};
    *doubt = experiment.culprit(true);
    if (!doubt->kind) *doubt = experiment.culprit(false);
}
}
