// Tiled attention in true F32, for any dtype and head size. Threads form a SIDE x SIDE square,
// and each holds SHARE x SHARE scores: neighbouring queries, and keys SIDE apart.
#include "attention.cuh"

constexpr int SIDE = 16, SHARE = TILE / SIDE;
constexpr int DEPTH = 32;  // dimensions of queries and keys in shared memory at a time

// The odd row lengths spread a column over all banks.
struct ExactTiles {
    float weights[TILE][TILE + 1];
    union {
        struct {
            float queries[TILE][DEPTH + 1], keys[TILE][DEPTH + 1];
        } factors;
        float values[TILE][TILE + 1];
    };
};

// stage copies dimensions [from, from + width) of a tile of tokens, with zeros past either end.
template <int width, class Row>
DEVICE void stage(float (&to)[TILE][width + 1], Array source, Row row, int first, Index tokens, int from,
                  Index dimensions) {
#pragma unroll 1
    for (int i = threadIdx.x; i < TILE * width; i += THREADS) {
        int token = first + i / width, dimension = from + i % width;
        bool present = token < tokens && dimension < dimensions;
        to[i / width][i % width] = present ? load_float(source, row(token) + dimension) : 0.0f;
    }
}

DEVICE void score_tile(float (&scores)[SHARE][SHARE], const QueryTile &tile, int keys, int row, int column) {
    const AttentionArgs &args = tile.args;
    auto &factors = shared<ExactTiles>().factors;
    for (int from = 0; from < args.d; from += DEPTH) {
        sync_block();
        stage<DEPTH>(factors.queries, args.q, [&](int t) { return tile.q(t); }, tile.first, args.tokens, from, args.d);
        stage<DEPTH>(factors.keys, args.k, [&](int t) { return tile.k(t); }, keys, args.tokens, from, args.d);
        sync_block();
#pragma unroll 4
        for (int c = 0; c < DEPTH; c++) {
            UNROLLED(i, SHARE) UNROLLED(j, SHARE) {
                scores[i][j] = fmaf(factors.queries[row + i][c], factors.keys[column + j * SIDE][c], scores[i][j]);
            }
        }
    }
}

DEVICE void add_values(float (&sums)[SHARE][SHARE], const QueryTile &tile, int keys, int from, int row, int column) {
    const AttentionArgs &args = tile.args;
    ExactTiles &tiles = shared<ExactTiles>();
    sync_block();
    stage<TILE>(tiles.values, args.v, [&](int t) { return tile.v(t); }, keys, args.tokens, from, args.dv);
    sync_block();
#pragma unroll 4
    for (int key = 0; key < TILE; key++) {
        UNROLLED(i, SHARE) UNROLLED(j, SHARE) {
            sums[i][j] = fmaf(tiles.weights[row + i][key], tiles.values[key][column + j * SIDE], sums[i][j]);
        }
    }
}

// The sums stay in registers, so the widest value head, DV, is fixed at compile time.
template <int DV> DEVICE void attend(const AttentionArgs &args) {
    constexpr int SLICES = DV / TILE;
    const int row = threadIdx.x / SIDE * SHARE, column = threadIdx.x % SIDE;
    const float scale = float(args.scale);
    EACH_BLOCK(task, QueryTile::count(args)) {
        const QueryTile tile(args, task);
        float sums[SLICES][SHARE][SHARE] = {}, totals[SHARE] = {}, largest[SHARE];
        UNROLLED(i, SHARE) largest[i] = -INFINITY;

        for (int keys = tile.first_key; keys <= tile.first; keys += TILE) {
            float scores[SHARE][SHARE] = {};
            score_tile(scores, tile, keys, row, column);
            cap_scores(scores, args);
            UNROLLED(i, SHARE) {
                float top = largest[i];
                UNROLLED(j, SHARE) {
                    bool seen = tile.sees(tile.first + row + i, keys + column + j * SIDE);
                    scores[i][j] = seen ? scores[i][j] * scale : -INFINITY;
                    top = fmaxf(top, scores[i][j]);
                }
                top = across_lanes<SIDE>(top, Max());
                const float base = exp_base(top), shrink = expf(largest[i] - base);
                largest[i] = top;
                totals[i] *= shrink;
                UNROLLED(j, SHARE) {
                    float weight = expf(scores[i][j] - base);
                    shared<ExactTiles>().weights[row + i][column + j * SIDE] = weight;
                    totals[i] += weight;
                    UNROLLED(slice, SLICES) sums[slice][i][j] *= shrink;
                }
            }
            UNROLLED(slice, SLICES) {
                if (slice * TILE < args.dv) add_values(sums[slice], tile, keys, slice * TILE, row, column);
            }
        }

        UNROLLED(i, SHARE) {
            const int query = tile.first + row + i;
            const float total = across_lanes<SIDE>(totals[i], Sum()) + expf(tile.sink() - largest[i]);
            if (query >= args.tokens) continue;
            UNROLLED(slice, SLICES) UNROLLED(j, SHARE) {
                int dimension = slice * TILE + column + j * SIDE;
                if (dimension < args.dv) store_float(args.out, tile.out(query) + dimension, sums[slice][i][j] / total);
            }
        }
    }
}

KERNEL(attention_exact_256, AttentionArgs, THREADS) { attend<256>(args); }
KERNEL(attention_exact_512, AttentionArgs, THREADS) { attend<512>(args); }
