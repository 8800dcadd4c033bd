// The kernels of calibrated rounding, as tensor.Rounding defines them.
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

MERGEABLE(snap, SnapArgs) {
    EACH_ITEM(item, args.count) write(args.result + item, nearest(read(args.x + item), 1.0f, 0.0f, args.table));
}

// CODES_PER_WORD follows tensor.CodesPerWord.
constexpr int CODES_PER_WORD = 8;

struct PackArgs {
    uint32_t *result;
    const float *x;
    Index count;
    LevelTable table;
};

// With a table, its levels must be the codes themselves.
MERGEABLE(pack_codes, PackArgs) {
    EACH_ITEM(item, (args.count + CODES_PER_WORD - 1) / CODES_PER_WORD) {
        uint32_t word = 0;
#pragma unroll 1
        for (int i = 0; i < CODES_PER_WORD && item * CODES_PER_WORD + i < args.count; i++) {
            const float code = nearest(read(args.x + item * CODES_PER_WORD + i), 1.0f, 0.0f, args.table);
            word |= uint32_t(truncate_to_int(code)) << 4 * i;
        }
        write(args.result + item, word);
    }
}

struct GridArgs {
    float *result;
    const float *w, *importance, *step, *zero;
    Index candidates, groups, size, n;
    LevelTable table;
};

MERGEABLE(grid_errors, GridArgs) {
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

// PANEL_ROWS follows tensor.PanelRows.
constexpr int PANEL_ROWS = 128;
constexpr int ROWS_PER_LANE = PANEL_ROWS / WARP;

// Triangle is a lower triangular matrix in shared memory, column by column.
struct Triangle {
    float values[PANEL_ROWS * (PANEL_ROWS + 1) / 2];

    DEVICE float &at(int row, int column) { return values[column * PANEL_ROWS - column * (column + 1) / 2 + row]; }
};

// substitute solves a lower triangular system for the columns from `first` on, one row after another. A warp takes a
// column, and each of its lanes every 32nd row, so that even a few thousand columns fill the GPU.
// The System has:
//   coefficient(row, column) of the matrix
//   load(row, column), which gives a Row with its sum so far
//   solve(Row, diagonal), which gives the row's unknown. Each later row adds that, times its coefficient, to its sum.
//   store(row, column, unknown)
template <class System> DEVICE void substitute(const System &system, int rows, Index first, Index columns) {
    Triangle &matrix = shared<Triangle>();
    for (int i = threadIdx.x; i < rows * rows; i += blockDim.x) {
        const int row = i / rows, column = i % rows;
        if (column <= row) matrix.at(row, column) = system.coefficient(row, column);
    }
    sync_block();
    const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    for (Index column = first + blockIdx.x * Index(warps) + threadIdx.x / WARP; column < columns;
         column += Index(gridDim.x) * warps) {
        typename System::Row own[ROWS_PER_LANE] = {};
        UNROLLED(k, ROWS_PER_LANE) if (k * WARP + lane < rows) own[k] = system.load(k * WARP + lane, column);
        UNROLLED(k, ROWS_PER_LANE) {
            float solved = 0.0f;
#pragma unroll 1
            for (int owner = 0; owner < WARP && k * WARP + owner < rows; owner++) {
                const int row = k * WARP + owner;
                if (lane == owner) solved = system.solve(own[k], matrix.at(row, row));
                const float unknown = exchange(solved, lane ^ owner);
                UNROLLED(later, ROWS_PER_LANE) {
                    const int below = later * WARP + lane;
                    if (later >= k && below > row && below < rows) own[later].sum += matrix.at(below, row) * unknown;
                }
            }
            if (k * WARP + lane < rows) system.store(k * WARP + lane, column, solved);
        }
    }
}

// Feedback is the System of round_panel. Its rows count from the panel's last.
struct Feedback {
    const PanelArgs &args;
    struct Row {
        float sum, w, step, zero;
    };

    DEVICE Index flipped(int row) const { return args.rows - 1 - row; }
    DEVICE float coefficient(int row, int column) const {
        return read(args.factor + flipped(row) * args.rows + flipped(column));
    }
    DEVICE Row load(int row, Index column) const {
        const Index at = flipped(row) * args.n + column;
        return {read(args.carried + at), read(args.source + at), read(args.step + at), read(args.zero + at)};
    }
    DEVICE float solve(Row row, float diagonal) const {
        return row.w - nearest(row.w + row.sum / diagonal, row.step, row.zero, args.table);
    }
    DEVICE void store(int row, Index column, float error) const {
        write(args.result + flipped(row) * args.n + column, error);
    }
};

MERGEABLE(round_panel, PanelArgs) { substitute(Feedback{args}, int(args.rows), 0, args.n); }

struct GroupArgs {
    PanelArgs panel;
    int32_t *chosen;
    Index candidates;
};

// round_group gives a block to each column, and a thread to each of its candidate grids.
MERGEABLE(round_group, GroupArgs) {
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

struct CholeskyArgs {
    float *result;
    const float *source, *explained, *ridge;
    Index rows, n, pitch, source_strides[2];

    DEVICE float *factor_at(Index row, Index column) const { return result + row * pitch + column; }
    DEVICE float matrix_at(Index row, Index column) const {
        const float value = read(source + row * source_strides[0] + column * source_strides[1]) -
                            read(explained + row * n + column);
        return row == column ? value + read(ridge + row) : value;
    }
};

// remainder_at is an element of the matrix less what the panel's rows above it explain.
DEVICE float remainder_at(const CholeskyArgs &args, Index j, Index column) {
    float rest = args.matrix_at(j, column);
    for (Index i = 0; i < j; i++) rest -= read(args.factor_at(i, j)) * read(args.factor_at(i, column));
    return rest;
}

// cholesky_block factors the panel's diagonal block. It runs as one block with a thread for each row.
MERGEABLE(cholesky_block, CholeskyArgs) {
    float &pivot = shared<float>();
    const Index column = threadIdx.x;
    for (Index j = 0; j < args.rows; j++) {
        const float rest = j <= column && column < args.rows ? remainder_at(args, j, column) : 0.0f;
        if (column == j) pivot = rest > 0.0f ? sqrtf(rest) : NAN;
        sync_block();
        if (column < args.rows) write(args.factor_at(j, column), column < j ? 0.0f : rest / pivot);
        sync_block();
    }
}

// CholeskyRest is the System whose matrix is the transpose of the factored block. A row's sum starts at minus the matrix.
struct CholeskyRest {
    const CholeskyArgs &args;
    struct Row {
        float sum;
    };

    DEVICE float coefficient(int row, int column) const { return read(args.factor_at(column, row)); }
    DEVICE Row load(int row, Index column) const { return {-args.matrix_at(row, column)}; }
    DEVICE float solve(Row row, float diagonal) const { return -row.sum / diagonal; }
    DEVICE void store(int row, Index column, float value) const { write(args.factor_at(row, column), value); }
};

// cholesky_rest solves for the columns right of the diagonal block.
MERGEABLE(cholesky_rest, CholeskyArgs) { substitute(CholeskyRest{args}, int(args.rows), args.rows, args.n); }
