// Products of attention's tiles in true F32, for any dtype and head size. Threads form a SIDE x SIDE square,
// and each holds SHARE x SHARE elements of a tile: neighbouring rows, and columns SIDE apart.
#pragma once

#include "attention.cuh"

constexpr int SIDE = 16, SHARE = TILE / SIDE;
constexpr int DEPTH = 32;  // dimensions of two factors in shared memory at a time

// Part is one thread's share of a tile.
using Part = float[SHARE][SHARE];

DEVICE int own_row(int i) { return threadIdx.x / SIDE * SHARE + i; }
DEVICE int own_column(int j) { return threadIdx.x % SIDE + j * SIDE; }

// The odd row lengths spread a column over all banks.
struct ExactTiles {
    float weights[TILE][TILE + 1];
    union {
        struct {
            float left[TILE][DEPTH + 1], right[TILE][DEPTH + 1];
        } factors;
        float values[TILE][TILE + 1];
    };
};

// HeadRows are one head's vectors for a tile of tokens, of which the sequence has `count` or all.
struct HeadRows {
    Array array;
    Index start, pitch;
    int count, width;
};

DEVICE HeadRows query_rows(const QueryTile &tile, Array array, Index width, int first) {
    return {array, tile.query_row(first) * width, tile.args.heads * width, int(tile.args.tokens - first), int(width)};
}

DEVICE HeadRows key_rows(const QueryTile &tile, Array array, Index width, int first) {
    return {array, tile.key_row(first) * width, tile.args.kv_heads * width, int(tile.args.tokens - first), int(width)};
}

// stage copies dimensions [from, from + width) of some rows, with zeros past either end.
template <int width> DEVICE void stage(float (&to)[TILE][width + 1], const HeadRows &rows, int from) {
#pragma unroll 1
    for (int i = threadIdx.x; i < TILE * width; i += THREADS) {
        const int row = i / width, dimension = from + i % width;
        const bool present = row < rows.count && dimension < rows.width;
        to[row][i % width] = present ? load_float(rows.array, rows.start + row * rows.pitch + dimension) : 0.0f;
    }
}

// add_dots adds left times the transpose of right.
DEVICE void add_dots(Part &sums, const HeadRows &left, const HeadRows &right) {
    auto &factors = shared<ExactTiles>().factors;
    for (int from = 0; from < left.width; from += DEPTH) {
        sync_block();
        stage<DEPTH>(factors.left, left, from);
        stage<DEPTH>(factors.right, right, from);
        sync_block();
#pragma unroll 4
        for (int c = 0; c < DEPTH; c++) {
            UNROLLED(i, SHARE) UNROLLED(j, SHARE) {
                sums[i][j] = fmaf(factors.left[own_row(i)][c], factors.right[own_column(j)][c], sums[i][j]);
            }
        }
    }
}

// WeightedRows sums weights [TILE, TILE] times rows. The sums stay in registers, so their WIDTH is fixed at compile time.
template <int WIDTH> struct WeightedRows {
    static constexpr int SLICES = WIDTH / TILE;
    float sums[SLICES][SHARE][SHARE] = {};

    // An add_dots must come between two calls, so that the old weights have been read.
    DEVICE void add(const Part &weights, const HeadRows &rows) {
        ExactTiles &tiles = shared<ExactTiles>();
        UNROLLED(i, SHARE) UNROLLED(j, SHARE) tiles.weights[own_row(i)][own_column(j)] = weights[i][j];
        UNROLLED(slice, SLICES) {
            if (slice * TILE >= rows.width) continue;
            sync_block();
            stage<TILE>(tiles.values, rows, slice * TILE);
            sync_block();
#pragma unroll 2
            for (int k = 0; k < TILE; k++) {
                UNROLLED(i, SHARE) UNROLLED(j, SHARE) {
                    sums[slice][i][j] = fmaf(tiles.weights[own_row(i)][k], tiles.values[k][own_column(j)], sums[slice][i][j]);
                }
            }
        }
    }

    DEVICE void scale_row(int i, float factor) { UNROLLED(slice, SLICES) UNROLLED(j, SHARE) sums[slice][i][j] *= factor; }

    // store goes through shared memory, so that one short loop handles every dtype.
    DEVICE void store(const HeadRows &to) const {
        ExactTiles &tiles = shared<ExactTiles>();
        UNROLLED(slice, SLICES) {
            if (slice * TILE >= to.width) continue;
            sync_block();
            UNROLLED(i, SHARE) UNROLLED(j, SHARE) tiles.values[own_row(i)][own_column(j)] = sums[slice][i][j];
            sync_block();
#pragma unroll 1
            for (int i = threadIdx.x; i < TILE * TILE; i += THREADS) {
                const int row = i / TILE, dimension = slice * TILE + i % TILE;
                if (row < to.count && dimension < to.width) {
                    store_float(to.array, to.start + row * to.pitch + dimension, tiles.values[row][i % TILE]);
                }
            }
        }
    }
};

// RunningSoftmax takes a thread's queries through their keys, a tile at a time.
struct RunningSoftmax {
    // A total is still spread over the SIDE threads that share its query.
    float largest[SHARE], totals[SHARE] = {};

    DEVICE RunningSoftmax() { UNROLLED(i, SHARE) largest[i] = -INFINITY; }

    // weigh turns query i's capped scores into weights. It returns the factor by which its earlier weights have shrunk.
    DEVICE float weigh(Part &scores, int i, const QueryTile &tile, int keys) {
        float top = largest[i];
        UNROLLED(j, SHARE) {
            const bool seen = tile.sees(tile.first + own_row(i), keys + own_column(j));
            scores[i][j] = seen ? __fmul_rn(scores[i][j], float(tile.args.scale)) : -INFINITY;
            top = fmaxf(top, scores[i][j]);
        }
        top = across_lanes<SIDE>(top, Max());
        const float base = exp_base(top), shrink = expf(largest[i] - base);
        largest[i] = top;
        totals[i] *= shrink;
        UNROLLED(j, SHARE) totals[i] += scores[i][j] = expf(scores[i][j] - base);
        return shrink;
    }

    DEVICE float weight_of_keys(int i) const { return across_lanes<SIDE>(totals[i], Sum()); }
    DEVICE float weight_of_sink(int i, const QueryTile &tile) const { return expf(tile.sink() - largest[i]); }
};
