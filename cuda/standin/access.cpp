// A kernel's accesses to memory, and their checks.
#include <cstring>
#include <vector>

#include "standin.h"
#include "warp.h"

namespace standin {
namespace {

// The lanes of a warp run in step here, which a GPU does not promise. So that this hides no race,
// the lanes that touched an address since the warp last met are kept, as far as a small table holds them.
struct Touch {
    const char *place;
    u64 meeting;
    u32 readers, writers;
};

Touch touches[1 << 11];
u64 meetings;

Touch &touch_of(const char *place) {
    Touch &touch = touches[u64(place) * 0x9e3779b97f4a7c15 >> 53];
    if (touch.place != place || touch.meeting != meetings) touch = {place, meetings, 0, 0};
    return touch;
}

void check_alone(const Warp &warp, int lane, u32 lanes) {
    if (const u32 others = lanes & ~(1u << lane)) {
        fault(warp, "lanes %d and %d race for an address, with no barrier between them", __builtin_ctz(others), lane);
    }
}

// Region is memory in which an instruction may reach any address.
struct Region {
    Range range;
    char *host;
    size_t lane_stride;
};

Region region_of(const Warp &warp, u64 address, Space space, size_t size, Use use) {
    const Window window = address / WINDOW_BYTES < WINDOWS ? Window(address / WINDOW_BYTES) : GLOBAL;
    Region region = {{window * WINDOW_BYTES, warp.kernel->bytes[window]}, warp.memory[window], 0};
    if (window == LOCAL) region.lane_stride = region.range.size;
    if (window == GLOBAL) {
        region.range = usable_range(address);
        region.host = (char *)region.range.start;
    }
    if (address % size) fault(warp, "misaligned access to %zu bytes at %#lx", size, address);
    if (!(space >> window & 1) || !region.range.holds(address, size)) {
        fault(warp, "access to %zu bytes at %#lx: %s", size, address, window == GLOBAL ? NOT_USABLE : "out of bounds");
    }
    if (use != READ && (window == PARAMETERS || window == CONSTANTS)) fault(warp, "a write to constant memory");
    return region;
}

struct Copy {
    char *to;
    const char *from;
    u32 lane, size, source_size, later_commits;
};

std::vector<Copy> copies_of[1024 / WARP];

}  // namespace

void order_lanes() { meetings++; }

void note_write(Warp &warp, int lane, const char *place) {
    Touch &touch = touch_of(place);
    check_alone(warp, lane, touch.readers | touch.writers);
    touch.writers |= 1u << lane;
}

void locate(Warp &warp, u32 lanes, Operands address, Space space, size_t size, Use use, char *(&places)[WARP]) {
    const u64 width = space == in_shared ? 0xffffffff : ~u64(0);  // a shared address may be in a register of 32 bits
    Region region = {};
    EACH_LANE_OF(lane, lanes) {
        const u64 at = (warp.get<u64>(address[0], lane) + address[1]) & width;
        if (at & (size - 1) || !region.range.holds(at, size)) region = region_of(warp, at, space, size, use);
        places[lane] = region.host + lane * region.lane_stride + (at - region.range.start);
        if (use != READ) continue;
        Touch &touch = touch_of(places[lane]);
        check_alone(warp, lane, touch.writers);
        touch.readers |= 1u << lane;
    }
}

const char *locate_argument(Warp &warp, Operands address, size_t size) {
    const u64 at = warp.get<u64>(address[0], 0) + address[1];
    const Region region = region_of(warp, at, in_param, size, READ);
    return region.host + (at - region.range.start);
}

// The target is poisoned at once and filled at the wait, so that reading it in between shows.
void start_copies(Warp &warp, Operands operands, int source_size) {
    const u32 size = warp.get<u32>(operands[4], 0);
    char *targets[WARP];
    locate(warp, warp.active, operands, in_shared, size, WRITE, targets);
    EACH_LANE_OF(lane, warp.active) {
        const u32 present = warp.get<u32>(source_size, lane);
        const u64 from = warp.get<u64>(operands[2], lane) + operands[3];
        if (present > size || from % size) fault(warp, "misaligned copy of %u bytes in %u from %#lx", present, size, from);
        if (present && !usable_range(from).holds(from, present)) fault(warp, "copy from %#lx: %s", from, NOT_USABLE);
        note_write(warp, lane, targets[lane]);
        memset(targets[lane], 0xff, size);
        copies_of[warp.number].push_back({targets[lane], (const char *)from, lane, size, present, 0});
    }
}

void commit_copies(Warp &warp) {
    for (Copy &copy : copies_of[warp.number]) copy.later_commits += warp.active >> copy.lane & 1;
}

void finish_copies(Warp &warp, u32 groups_left) {
    std::erase_if(copies_of[warp.number], [&](const Copy &copy) {
        if (!(warp.active >> copy.lane & 1) || copy.later_commits <= groups_left) return false;
        note_write(warp, copy.lane, copy.to);
        memset(copy.to, 0, copy.size);
        if (copy.source_size) memcpy(copy.to, copy.from, copy.source_size);
        return true;
    });
}

bool has_copies(const Warp &warp) { return !copies_of[warp.number].empty(); }

}  // namespace standin
