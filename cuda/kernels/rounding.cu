// The kernels of calibrated rounding, as tensor.Rounding defines them. A thread takes a column, except in round_group.
#include "collective.cuh"

// GRID_TOP follows tensor.GridTop.
constexpr float GRID_TOP = 15.0f;

struct LevelTable {
    float levels[16], bounds[16];
    Index is_given;
};

// The table is walked with constant indices, which keeps it among the kernel's parameters.
DEVICE float nearest(float x, float step, float zero, const LevelTable &table) {
    if (!table.is_given) return fminf(fmaxf(rintf(x / step), -zero), GRID_TOP - zero) * step;
    const float place = x / step + zero;
    float level = table.levels[0];
#pragma unroll
    for (int code = 1; code < 16; code++) level = table.bounds[code] < place ? table.levels[code] : level;
    return (level - zero) * step;
}

struct SnapArgs {
    float *result;
    const float *x;
    Index count;
    LevelTable table;
};

KERNEL(snap, SnapArgs, THREADS) {
    EACH_ITEM(item, args.count) write(args.result + item, nearest(read(args.x + item), 1.0f, 0.0f, args.table));
}

struct GridArgs {
    float *result;
    const float *w, *importance, *step, *zero;
    Index candidates, groups, size, n;
    LevelTable table;
};

KERNEL(grid_errors, GridArgs, THREADS) {
    // A group's candidates are neighbours in the grid, so they find its weights in the cache.
    EACH_ITEM(item, args.groups * args.candidates * args.n) {
        const Index column = item % args.n;
        const Index candidate = item / args.n % args.candidates, group = item / args.n / args.candidates;
        const Index at = (candidate * args.groups + group) * args.n + column;
        const float step = read(args.step + at), zero = read(args.zero + at);
        float total = 0.0f;
        for (Index j = group * args.size; j < (group + 1) * args.size; j++) {
            const float w = read(args.w + j * args.n + column), miss = w - nearest(w, step, zero, args.table);
            total += miss * miss * read(args.importance + j);
        }
        write(args.result + at, total);
    }
}

struct PanelArgs {
    float *result;
    const float *source, *carried, *factor, *step, *zero;
    Index rows, n;
    LevelTable table;
};

KERNEL(round_panel, PanelArgs, THREADS) {
    EACH_ITEM(column, args.n) {
        for (Index j = args.rows - 1; j >= 0; j--) {
            const Index at = j * args.n + column;
            const float *upper = args.factor + j * args.rows;
            float shift = read(args.carried + at);
            for (Index i = j + 1; i < args.rows; i++)
                shift += read(upper + i) * read(args.result + i * args.n + column);
            const float w = read(args.source + at);
            write(args.result + at,
                  w - nearest(w + shift / read(upper + j), read(args.step + at), read(args.zero + at), args.table));
        }
    }
}

struct GroupArgs {
    PanelArgs panel;
    int32_t *chosen;
    Index candidates;
};

// PANEL_ROWS follows tensor.PanelRows.
constexpr int PANEL_ROWS = 128;

// round_group gives a block to each column, and a thread to each of its candidate grids.
KERNEL(round_group, GroupArgs, THREADS) {
    const PanelArgs &panel = args.panel;
    EACH_BLOCK(column, panel.n) {
        const Index candidate = column * args.candidates + threadIdx.x;
        const float step = read(panel.step + candidate), zero = read(panel.zero + candidate);
        float errors[PANEL_ROWS], loss = 0.0f;
        for (Index j = panel.rows - 1; j >= 0; j--) {
            const float *upper = panel.factor + j * panel.rows;
            float shift = read(panel.carried + j * panel.n + column);
            for (Index i = j + 1; i < panel.rows; i++) shift += read(upper + i) * errors[i];
            const float w = read(panel.source + j * panel.n + column), diagonal = read(upper + j);
            const float target = w + shift / diagonal, point = nearest(target, step, zero, panel.table);
            const float miss = (target - point) * diagonal;
            errors[j] = w - point;
            loss += miss * miss;
        }
        // A loss is never negative, so its bits sort as it does, with NaN last. Inverted, the least is the greatest.
        const uint64_t rank = ~(uint64_t(as_bits(loss)) << 32 | threadIdx.x);
        if (across_block(rank, Max()) != rank) continue;
        write(args.chosen + column, int32_t(threadIdx.x));
        for (Index j = 0; j < panel.rows; j++) write(panel.result + j * panel.n + column, errors[j]);
    }
}

// remainder_at is an element of the source less what the factor's rows above it explain.
DEVICE float remainder_at(const PanelArgs &args, Index j, Index column) {
    float rest = read(args.source + j * args.n + column);
    for (Index i = 0; i < j; i++) rest -= read(args.result + i * args.n + j) * read(args.result + i * args.n + column);
    return rest;
}

// cholesky_block factors the panel's diagonal block. It runs as one block with a thread for each row.
KERNEL(cholesky_block, PanelArgs, THREADS) {
    float &pivot = shared<float>();
    const Index column = threadIdx.x;
    for (Index j = 0; j < args.rows; j++) {
        const float rest = j <= column && column < args.rows ? remainder_at(args, j, column) : 0.0f;
        if (column == j) pivot = rest > 0.0f ? sqrtf(rest) : NAN;
        sync_block();
        if (column < args.rows) write(args.result + j * args.n + column, column < j ? 0.0f : rest / pivot);
        sync_block();
    }
}

// cholesky_rest solves for the columns right of the diagonal block.
KERNEL(cholesky_rest, PanelArgs, THREADS) {
    EACH_ITEM(item, args.n - args.rows) {
        const Index column = args.rows + item;
        for (Index j = 0; j < args.rows; j++) {
            write(args.result + j * args.n + column,
                  remainder_at(args, j, column) / read(args.result + j * args.n + j));
        }
    }
}
