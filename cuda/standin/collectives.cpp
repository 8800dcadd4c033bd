// The instructions in which a warp's lanes exchange values. The layouts of the matrices follow NVIDIA's PTX manual:
// of an 8x8 matrix, lane 4g+t holds columns 2t and 2t+1 of row g. A test holds them against CUTLASS's.
#include "warp.h"

namespace standin {

// The sources are the value, the other lane or the distance to it, the segments' mask over the last lane, and the members.
void shuffle(Warp &warp, int target, int in_range, Operands sources, Shuffle mode) {
    if (!meet_members(warp, sources[3])) return;
    u32 values[WARP], found[WARP];
    EACH_LANE(lane) {
        const int other = warp.get<u32>(sources[1], lane) % WARP, limits = warp.get<s32>(sources[2], lane);
        const int segment = limits >> 8 & 31, first = lane & segment, bound = first | (limits & 31 & ~segment);
        int source = mode == Shuffle::up     ? lane - other
                     : mode == Shuffle::down ? lane + other
                     : mode == Shuffle::bfly ? lane ^ other
                                             : first | (other & ~segment);
        found[lane] = mode == Shuffle::up ? source >= bound : source <= bound;
        if (!found[lane]) source = lane;
        values[lane] = warp.get<u32>(sources[3], lane) >> source & 1 ? warp.get<u32>(sources[0], source) : ~0u;  // NaN
    }
    warp.set(target, values);
    warp.set(in_range, found);
}

void vote(Warp &warp, Operands operands, Vote mode) {
    if (!meet_members(warp, operands[2])) return;
    u32 ballot = 0, results[WARP];
    EACH_LANE(lane) ballot |= warp.get<pred>(operands[1], lane) % 2 << lane;
    EACH_LANE(lane) {
        const u32 members = warp.get<u32>(operands[2], lane), ayes = ballot & members;
        results[lane] = mode == Vote::all ? ayes == members : mode == Vote::any ? ayes != 0 : ayes;
    }
    warp.set(operands[0], results);
}

// Lane 8i+r points at row r of matrix i.
void load_matrices(Warp &warp, Operands operands, int count, bool transposed) {
    if (!meet(warp)) return;
    char *rows[WARP];
    locate(warp, ALL_LANES >> (WARP - 8 * count), operands + count, in_shared, 8 * sizeof(u16), READ, rows);
    for (int matrix = 0; matrix < count; matrix++) {
        auto element = [&](int row, int column) -> u32 {
            return ((const u16 *)rows[8 * matrix + (transposed ? column : row)])[transposed ? row : column];
        };
        u32 pairs[WARP];
        EACH_LANE(lane) pairs[lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
        warp.set(operands[matrix], pairs);
    }
}

// D = A B + C, where A is 16 x depth and B is depth x 8. A's registers are its 8x8 matrices, down the rows first,
// and B's are those of its transpose. C and D have a register for each element.
void multiply_tiles(Warp &warp, Operands operands, int depth, Half type) {
    if (!meet(warp)) return;
    const Operands left = operands + 4, right = left + depth / 4, addend = right + depth / 8;
    auto widen = [&](int source, f32 (&matrix)[64]) {
        const u16 *halves = (const u16 *)warp.low[source].of;
        if (type == Half::bf16) for (int i = 0; i < 64; i++) matrix[i] = from_bf16(halves[i]);
        else for (int i = 0; i < 64; i++) matrix[i] = from_f16(halves[i]);
    };
    f32 sums[16][8], a[64], b[64], b_rows[8][8];
    auto sum = [&](int i, int lane) -> f32 & { return sums[i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2]; };
    for (int i = 0; i < 4; i++) EACH_LANE(lane) sum(i, lane) = warp.get<f32>(addend[i], lane);
    for (int step = 0; step < depth / 8; step++) {
        widen(right[step], b);
        for (int i = 0; i < 64; i++) b_rows[i % 8][i / 8] = b[i];
        for (int half = 0; half < 2; half++) {
            widen(left[2 * step + half], a);
            for (int k = 0; k < 8; k++) for (int row = 0; row < 8; row++) {
                for (int column = 0; column < 8; column++) sums[8 * half + row][column] += a[8 * row + k] * b_rows[k][column];
            }
        }
    }
    for (int i = 0; i < 4; i++) {
        u32 results[WARP];
        EACH_LANE(lane) results[lane] = as_bits(sum(i, lane));
        warp.set(operands[i], results);
    }
}

}  // namespace standin
