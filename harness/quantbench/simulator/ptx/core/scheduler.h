// One run of a grid. Clusters run one after another, unless those that have started wait for those that have not.
// Warps take turns, and each runs until it must wait. Within a warp, the lanes that are furthest behind go first.
#pragma once

#include <climits>
#include <list>

#include "bulk.h"
#include "byte_matrices.h"
#include "lanewise.h"
#include "wgmma.h"

constexpr i64 MOST_RESIDENT_WARPS = 64 * 256;  // more than any GPU holds

// The first registers, as program.py names them. Register 0 is written by instructions whose result is not wanted.
enum SpecialRegister { THREAD = 1, BLOCK = 4, CLUSTER = 7, BLOCK_IN_CLUSTER = 10, RANK = 13, LANE, WARP };

inline i64 product_of(const i64 (&sizes)[3]) { return sizes[0] * sizes[1] * sizes[2]; }

inline std::array<i64, 3> coordinates(i64 index, const i64 (&sizes)[3]) {
    return {index % sizes[0], index / sizes[0] % sizes[1], index / sizes[0] / sizes[1]};
}

// clusterlaunchcontrol.try_cancel, with the operands of a copy into shared memory. It fails now and then though clusters
// are left, as it may on a GPU, so that both ways of coming by a tile are run. The answer is x + 1, y and z, or zeros.
HANDLER(cancel_cluster) {
    constexpr i64 MOST_IN_A_ROW = 8;
    const auto &grid = s.run.launch.grid, &cluster = s.run.launch.cluster;
    const i64 clusters[3] = {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
    FOR_LANES(lane, s.lanes) {
        u64 answer[2] = {};
        if (s.run.started < product_of(clusters) && s.run.started % MOST_IN_A_ROW) {
            const auto [x, y, z] = coordinates(s.run.take_cluster(product_of(clusters)), clusters);
            answer[0] = u64(x * cluster[0] + 1) | u64(y * cluster[1]) << 32 | u64(z * cluster[2]) << 48;
        }
        deliver(s, lane, 16, [&](Step& agent, u32 to) { write_shared(agent, 0, find_shared(agent, 0, to, 16), (const u8*)answer); });
    }
}

// Memory that is kept from one block to the next, since fresh memory costs more than most blocks' instructions.
template <class Memory, size_t MOST> struct Spares {
    std::vector<Memory> kept;

    void keep(Memory& used) { if (kept.size() < MOST) kept.push_back(std::move(used)); }
    void reuse(Memory& into) { if (!kept.empty()) into = std::move(kept.back()), kept.pop_back(); }
};

static thread_local Spares<std::vector<Lanes>, 128> spare_registers;
static thread_local Spares<SharedMemory, 16> spare_shared;

class Scheduler {
    Run& run;
    const Launch& launch = run.launch;
    const i64 clusters[3] = {launch.grid[0] / launch.cluster[0], launch.grid[1] / launch.cluster[1], launch.grid[2] / launch.cluster[2]};
    const int warps_per_block = (product_of(launch.block) + 31) / 32;
    std::list<Cluster> resident;
    std::vector<u8> reached_in_vain = std::vector<u8>(launch.instruction_count);  // by a run on altered values
    u8* const reached = run.is_first() ? launch.reached : reached_in_vain.data();
    std::vector<Mark> initial_marks;

public:
    explicit Scheduler(Run& run) : run(run) {
        run.events = std::make_shared<Events>(), run.shadow = std::make_shared<Shadow>();
        for (i64 i = 0; i < launch.shared_variable_count; i++) {
            const Region& variable = launch.shared_variables[i];
            if (!variable.size) continue;
            initial_marks.resize(std::max<size_t>(initial_marks.size(), (variable.address + variable.size + 15) / 16 * 16), UNDECLARED);
            std::fill_n(initial_marks.begin() + variable.address, variable.size, UNWRITTEN);
        }
    }

    void finish() {
        const i64& started = run.started;
        const i64 wanted = std::min(launch.first_clusters, product_of(clusters));
        for (i64 round = 0; started < wanted || !resident.empty(); round++) {
            const i64 before = run.instructions;
            any_polls = false;
            for (auto cluster = resident.begin(); cluster != resident.end();)
                cluster = give_turns(*cluster) ? std::next(cluster) : retire(cluster);
            // Some loops store while they wait, so others start now and then in any case.
            const bool may_wait = any_polls && (run.last_progress <= before || round % 64 == 0);
            const bool has_room = i64(resident.size()) * product_of(launch.cluster) * warps_per_block < MOST_RESIDENT_WARPS;
            if (resident.empty() ? started < wanted : started < product_of(clusters) && may_wait && has_room) start();
            if (may_wait && run.instructions - run.last_progress > launch.patience / 10) throw last_poll;
        }
    }

private:
    bool any_polls = false;
    Finding last_poll;

    void start() {
        run.has_news = true, run.progress();
        Cluster& cluster = resident.emplace_back();
        cluster.blocks.resize(product_of(launch.cluster));
        const auto place = coordinates(run.take_cluster(product_of(clusters)), clusters);
        for (size_t rank = 0; rank < cluster.blocks.size(); rank++) {
            Block& block = cluster.blocks[rank];
            const auto within = coordinates(rank, launch.cluster);
            u64 special[WARP] = {};
            special[RANK] = rank;
            for (int axis = 0; axis < 3; axis++) {
                special[BLOCK + axis] = place[axis] * launch.cluster[axis] + within[axis];
                special[CLUSTER + axis] = place[axis], special[BLOCK_IN_CLUSTER + axis] = within[axis];
            }
            block.cluster = &cluster, block.live_warps = warps_per_block;
            block.index = special[BLOCK] + launch.grid[0] * (special[BLOCK + 1] + launch.grid[1] * special[BLOCK + 2]);
            spare_shared.reuse(block.shared), block.shared.reset(initial_marks);
            block.warps.resize(warps_per_block);
            for (int warp = 0; warp < warps_per_block; warp++) start_warp(block, warp, special);
        }
    }

    void start_warp(Block& block, int index, const u64 (&special)[WARP]) {
        Warp& warp = block.warps[index];
        warp.block = &block, warp.index = special[RANK] * warps_per_block + index;
        warp.live = low_bits(product_of(launch.block) - 32 * index);
        warp.clock.resize(block.cluster->blocks.size() * warps_per_block);
        warp.local.assign(32 * launch.local_bytes, 0xFF);
        spare_registers.reuse(warp.registers);
        warp.registers.resize(2 * launch.registers);
        warp.low = warp.registers.data(), warp.high = warp.low + launch.registers;
        for (i64 i = 0; i < launch.registers; i++) {
            const u64 value = i < WARP ? special[i] : i == WARP ? index : launch.initial_values[i];
            fill(warp.low[i], ALL_LANES, value), fill(warp.high[i], ALL_LANES, value >> 32);
        }
        warp.low[LANE] = LANE_NUMBERS;
        auto thread = coordinates(32 * index, launch.block);
        for (int lane = 0; lane < 32; lane++) {
            for (int axis = 0; axis < 3; axis++) warp.low[THREAD + axis][lane] = thread[axis];
            for (int axis = 0; axis < 3 && ++thread[axis] == launch.block[axis]; axis++) thread[axis] = 0;
        }
    }

    std::list<Cluster>::iterator retire(std::list<Cluster>::iterator cluster) {
        for (Block& block : cluster->blocks) {
            spare_shared.keep(block.shared);
            for (Warp& warp : block.warps) spare_registers.keep(warp.registers);
        }
        return resident.erase(cluster);
    }

    // Whether any thread is left.
    bool give_turns(Cluster& cluster) {
        const i64 before = run.instructions;
        bool is_alive = false;
        for (Block& block : cluster.blocks)
            for (Warp& warp : block.warps) {
                while (warp.runnable()) run_stretch(warp);
                if (warp.spinning) any_polls = true, last_poll = finding_at("spins", warp, warp.spinning, warp.last_poll);
                warp.spinning = warp.yielded = 0, is_alive |= warp.live != 0;
            }
        if (is_alive && run.instructions == before && !time_out_waits(run, cluster)) throw deadlock_in(cluster);
        return is_alive;
    }

    // Until the lanes part, or catch up with others.
    void run_stretch(Warp& warp) {
        const u32 runnable = warp.runnable(), present = runnable | warp.parked;
        int pc = warp.pcs[__builtin_ctz(runnable)], others_pc = INT_MAX;
        auto lanes_at = [&](u32 pc) { return present & lanes_where([&](int part) { return warp.pcs.parts[part] == pc; }); };
        u32 active = lanes_at(pc);
        if (active != present) {
            FOR_LANES(lane, runnable & ~active) pc = std::min<int>(pc, warp.pcs[lane]);
            active = lanes_at(pc);
            FOR_LANES(lane, present & ~active) if (int(warp.pcs[lane]) > pc) others_pc = std::min<int>(others_pc, warp.pcs[lane]);
        }
        warp.parked &= ~active;
        u32 diverted = 0;
        run.tallies[pc].more_executions++;
        for (; !diverted && pc < others_pc; pc++) {
            const int first = pc;
            if (active == warp.live) pc = run_lanewise(warp, pc);
            run.instructions += pc + 1 - first, warp.block->cluster->instructions += pc + 1 - first;
            const Instruction& in = launch.code[pc];
            Step step{run, warp, in, pc, in.guard ? active & guard_of(warp, in) : active};
            if (!step.lanes) continue;
            reached[pc] = true;
            if (!(launch.lanewise[pc].run && run_for_some_lanes(step))) in.run(step);
            diverted = step.diverted;
        }
        run.tallies[pc].more_executions--;
        fill(warp.pcs, active & ~diverted, pc);
    }

    // Returns the pc of the first instruction that needs more. A program ends with one.
    INLINE int run_lanewise(Warp& warp, int pc) {
        const Lanewise* step = launch.lanewise + pc;
        const Instruction* in = launch.code + pc;
        Lanes *const low = warp.low, *const high = warp.high;
        u8* is_reached = reached + pc;
        while (step->is_unguarded && step->run(*step, *in, low, high)) step++, in++, *is_reached++ = true;
        return is_reached - reached;
    }

    // All lanes compute, and the others get their values back.
    static bool run_for_some_lanes(const Step& s) {
        const Lanewise& step = s.run.launch.lanewise[s.pc];
        Lanes &low = s.warp.low[step.d], &high = s.warp.high[step.d], before[2];
        copy(before[0], ALL_LANES, low), copy(before[1], ALL_LANES, high);
        if (!step.run(step, s.in, s.warp.low, s.warp.high)) return false;
        copy(low, ~s.lanes, before[0]), copy(high, ~s.lanes, before[1]);
        return true;
    }

    static u32 guard_of(const Warp& warp, const Instruction& in) {
        return true_lanes(warp.low[in.guard]) ^ (in.flags & GUARD_NEGATED ? ALL_LANES : 0);
    }

    static Finding finding_at(const char* kind, const Warp& warp, u32 lanes, int pc) {
        return {kind, pc, warp.block->index, 32 * (&warp - warp.block->warps.data()) + __builtin_ctz(lanes)};
    }

    // Where the first thread waits, and the first that waits somewhere else.
    Finding deadlock_in(const Cluster& cluster) const {
        Finding found;
        for (const Block& block : cluster.blocks)
            for (const Warp& warp : block.warps)
                FOR_LANES(lane, warp.live) {
                    const Finding here = finding_at("deadlock", warp, 1u << lane, warp.pcs[lane] - (warp.at_barrier >> lane & 1));
                    if (!found.kind) found = here;
                    if (here.pc == found.pc) continue;
                    found.other_pc = here.pc, found.other_thread = here.thread;
                    // From Volta on, lanes may meet in two copies of one shuffle or vote.
                    if (warp.parked == warp.live && launch.code[here.pc].run == launch.code[found.pc].run) found.kind = "split";
                    return found;
                }
        return found;
    }
};
