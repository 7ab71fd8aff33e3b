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

    bool changes_a_result(Alteration alteration, u8* changed) const {
        for (i64 i = 0; i < launch.region_count; i++)  // only where it must: some tensors are mapped read-only
            if (differs(launch.regions[i], before[i])) memcpy(launch.regions[i].data, before[i].data(), before[i].size());
        Run run{launch, doubts, alteration};
        bool has_faulted = false;
        try {
            Scheduler(run).finish();
        } catch (const Finding&) {
            has_faulted = true;
        }
        for (i64 i = 0; i < launch.region_count; i++) changed[i] = !has_faulted && differs(launch.regions[i], after[i]);
        return has_faulted || std::count(changed, changed + launch.region_count, 1);
    }

    // The first doubt that is enough to change a result.
    Finding culprit(u8* changed) const {
        std::vector<int> pcs;
        for (const auto& [pc, doubt] : doubts.by_pc) pcs.push_back(pc);
        for (u8 filler : FILLERS) {
            if (!changes_a_result({pcs.front(), pcs.back(), filler}, changed)) continue;
            size_t first = 0, last = pcs.size() - 1;
            while (first < last) {
                const size_t middle = (first + last) / 2;
                if (changes_a_result({pcs.front(), pcs[middle], filler}, changed)) last = middle;
                else first = middle + 1;
            }
            changes_a_result({pcs.front(), pcs.back(), filler}, changed);  // the tensors are left spoiled
            return doubts.by_pc[pcs[first]];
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
    if (doubts.by_pc.empty()) return;
    if (fault->kind) *doubt = doubts.by_pc.begin()->second;
    else *doubt = Experiment{*launch, doubts, before, contents_of(*launch)}.culprit(changed);
}
}
