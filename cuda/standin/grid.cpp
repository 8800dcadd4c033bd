// Runs a grid, one block at a time. A warp runs all the way to the next block barrier before another
// starts, so that a missing barrier gives wrong results. Where its lanes part ways, those earliest in the code go first.
#include <xmmintrin.h>

#include <algorithm>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <vector>

#include "standin.h"
#include "warp.h"

namespace standin {
namespace {

void fill(Warp &warp, int target, u64 value, u32 step = 0) {
    EACH_LANE(lane) {
        warp.low[target].of[lane] = value + lane * step;
        warp.high[target].of[lane] = value >> 32;
    }
}

u32 lanes_where(const Warp &warp, int predicate) {
    u32 lanes = 0;
    EACH_LANE(lane) lanes |= warp.low[predicate].of[lane] % 2 << lane;
    return lanes;
}

u32 lanes_at(const Warp &warp, int place) {
    u32 lanes = 0;
    EACH_LANE(lane) lanes |= u32(warp.place[lane] == place) << lane;
    return lanes;
}

int earliest(const Warp &warp, u32 lanes) {
    int place = INT_MAX;
    EACH_LANE_OF(lane, lanes) place = std::min(place, warp.place[lane]);
    return place;
}

// park takes lanes out of the running group.
void park(Warp &warp, u32 lanes, int place, u32 &among) {
    EACH_LANE(lane) warp.place[lane] = lanes >> lane & 1 ? place : warp.place[lane];
    warp.group &= ~lanes;
    among |= lanes;
}

u32 arrived(const Warp &warp) { return warp.active | (warp.blocked ? warp.blocked & lanes_at(warp, warp.next - 1) : 0); }

bool meet_lanes(Warp &warp, u32 wanted) {
    const u32 here = arrived(warp);
    if (wanted & ~here) {
        park(warp, warp.active, warp.next - 1, warp.blocked);
        return false;
    }
    warp.blocked &= ~here;
    warp.group |= warp.active = here;
    order_lanes();
    return true;
}

// run_warp returns whether the warp has ended, and not stopped at a barrier.
bool run_warp(Warp &warp) {
    order_lanes();
    for (warp.at_barrier = false; warp.ready && !warp.at_barrier;) {
        warp.next = earliest(warp, warp.ready);
        warp.group = warp.ready & lanes_at(warp, warp.next);
        warp.ready &= ~warp.group;
        warp.rejoin = earliest(warp, warp.ready);
        while (warp.group && warp.next < warp.rejoin) {
            const Instruction &instruction = warp.kernel->code[warp.next++];
            warp.active = warp.group;
            if (const int guard = instruction.guard) warp.active &= guard > 0 ? lanes_where(warp, guard) : ~lanes_where(warp, -guard);
            if (warp.active) instruction.run(warp, instruction.operands);
        }
        park(warp, warp.group, warp.next, warp.ready);
    }
    if (warp.at_barrier) return false;
    if (warp.blocked) {
        warp.next = earliest(warp, warp.blocked) + 1;
        fault(warp, "a warp's lanes part ways at a collective");
    }
    if (has_copies(warp)) fault(warp, "it ends with copies in flight");
    return true;
}

void run_block(std::vector<Warp> &warps, unsigned block, unsigned row) {
    static bool backwards;
    backwards = !backwards;
    const Kernel &kernel = *warps[0].kernel;
    memset(warps[0].memory[SHARED], 0xff, kernel.bytes[SHARED]);  // NaN in every float type
    for (Warp &warp : warps) {
        memset(warp.memory[LOCAL], 0xff, WARP * kernel.bytes[LOCAL]);
        fill(warp, BLOCK, block);
        fill(warp, GRID_ROW, row);
        park(warp, ALL_LANES, kernel.start, warp.ready);
    }
    for (size_t ended = 0; ended < warps.size();) {
        for (size_t i = 0; i < warps.size(); i++) ended += run_warp(warps[backwards ? warps.size() - 1 - i : i]);
        if (ended % warps.size()) die("%s: some warps end while others wait at a barrier", kernel.name);
    }
}

// room returns a vector's memory, grown if need be. It is kept from launch to launch.
template <class T> T *room(std::vector<T> &memory, size_t count) {
    if (memory.size() <= count) memory.resize(count + 1);
    return memory.data();
}

}  // namespace

void run_grid(const Kernel &kernel, unsigned blocks, unsigned rows, unsigned threads, const void *args) {
    static std::vector<Lanes> registers;
    static std::vector<char> shared, local;
    std::vector<Warp> warps(threads / WARP);
    for (int number = 0; number < int(warps.size()); number++) {
        Warp &warp = warps[number];
        warp.kernel = &kernel;
        warp.number = number;
        warp.low = room(registers, 2 * warps.size() * kernel.registers) + 2 * number * kernel.registers;
        warp.high = warp.low + kernel.registers;
        warp.memory[SHARED] = room(shared, kernel.bytes[SHARED]);
        warp.memory[LOCAL] = room(local, threads * kernel.bytes[LOCAL]) + number * WARP * kernel.bytes[LOCAL];
        warp.memory[PARAMETERS] = (char *)args;
        warp.memory[CONSTANTS] = (char *)kernel.constants;
        for (const Literal *literal = kernel.literals; literal->holder; literal++) fill(warp, literal->holder, literal->value);
        fill(warp, THREAD, number * WARP, 1);
        fill(warp, LANE, 0, 1);
        fill(warp, THREADS, threads);
        fill(warp, BLOCKS, blocks);
        fill(warp, GRID_ROWS, rows);
    }
    // Last block first: kernels must not count on any order.
    for (u64 i = u64(blocks) * rows; i-- > 0;) run_block(warps, i % blocks, i / blocks);
}

void fault(const Warp &warp, const char *format, ...) {
    char text[256];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    die("%s, at line %d of its PTX, in warp %d of block %u: %s", warp.kernel->name, warp.kernel->code[warp.next - 1].line,
        warp.number, warp.get<u32>(BLOCK, 0), text);
}

void Warp::set(int target, const u32 (&values)[WARP]) {
    Lanes &lanes = low[target];
    if (active == ALL_LANES) memcpy(lanes.of, values, sizeof values);
    else EACH_LANE_OF(lane, active) lanes.of[lane] = values[lane];
}

void Warp::set(int target, const u64 (&values)[WARP]) {
    u32 *__restrict lows = low[target].of, *__restrict highs = high[target].of;
    if (active == ALL_LANES) EACH_LANE(lane) lows[lane] = values[lane], highs[lane] = values[lane] >> 32;
    else EACH_LANE_OF(lane, active) lows[lane] = values[lane], highs[lane] = values[lane] >> 32;
}

void jump(Warp &warp, u32 lanes, int target) {
    if (lanes == warp.group) {
        warp.next = target;
    } else {
        park(warp, lanes, target, warp.ready);
        warp.rejoin = std::min(warp.rejoin, target);
    }
}

void call(Warp &warp, int target, int return_to) {
    EACH_LANE_OF(lane, warp.active) warp.low[return_to].of[lane] = warp.next;
    jump(warp, warp.active, target);
}

void return_from_call(Warp &warp, int return_to) {
    EACH_LANE_OF(lane, warp.active) warp.place[lane] = warp.get<s32>(return_to, lane);
    warp.group &= ~warp.active;
    warp.ready |= warp.active;
}

void leave(Warp &warp) { warp.group &= ~warp.active; }

bool meet(Warp &warp) { return meet_lanes(warp, ALL_LANES); }

bool meet_members(Warp &warp, int members) {
    u32 wanted = 0;
    EACH_LANE_OF(lane, arrived(warp)) {
        const u32 mask = warp.get<u32>(members, lane);
        if (!(mask >> lane & 1)) fault(warp, "lane %u is not in its own member mask", lane);
        wanted |= mask;
    }
    return meet_lanes(warp, wanted);
}

void wait_for_block(Warp &warp) {
    if ((warp.at_barrier = meet(warp))) park(warp, ALL_LANES, warp.next, warp.ready);
}

FloatMode::FloatMode(Bits bits) : before(_mm_getcsr()) { _mm_setcsr(before | bits); }
FloatMode::~FloatMode() { _mm_setcsr(before); }

}  // namespace standin
