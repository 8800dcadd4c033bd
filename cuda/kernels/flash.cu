// Flash-style attention on the tensor cores, for 16-bit heads whose sizes are multiples of 8, up to D and DV.
// Each of four warps keeps 16 queries and their sums in registers. The next operand
// streams into shared memory while the current one is multiplied.
//
// Of a 16x8 tile of sums, lane 4g+t holds columns 2t and 2t+1 of row g, then of row g+8.
// Two such tiles side by side, rounded to 16 bits, are just what the next product takes as its left operand.
#include "attention.cuh"

constexpr int FLASH_THREADS = TILE / 16 * WARP;
constexpr float LOG2_E = 1.44269504f;

// The padding moves each row on by four banks, so that load_matrices has no conflicts.
template <int D, int DV> struct alignas(16) FlashTiles {
    uint16_t keys[TILE][D + 8], values[TILE][DV + 8];
};

// fetch starts to copy the first `tokens` rows of a tile, `pitch` apart, and zeros for the rest.
template <int D>
DEVICE void fetch(uint16_t (&to)[TILE][D + 8], Array source, Index start, Index pitch, Index tokens, Index width) {
    constexpr int pieces = D / 8;
    const uint16_t *rows = reinterpret_cast<const uint16_t *>(source.data) + start;
    UNROLLED(i, TILE * pieces / FLASH_THREADS) {
        const int piece = i * FLASH_THREADS + threadIdx.x, token = piece / pieces, dimension = piece % pieces * 8;
        bool present = token < tokens && dimension < width;
        copy_async(&to[token][dimension], present ? rows + token * pitch + dimension : rows, present);
    }
}

template <bool bf16> DEVICE uint32_t pack(float low, float high) {
    return bf16 ? uint32_t(to_bf16(high)) << 16 | to_bf16(low) : uint32_t(to_f16(high)) << 16 | to_f16(low);
}

// FlashWarp is one lane's share of its warp's 16 queries: rows `query` and `query + 8`.
template <int D, int DV, bool bf16> struct FlashWarp {
    const QueryTile &tile;
    const int lane = threadIdx.x % WARP, column = lane % 4 * 2;
    const int query = tile.first + threadIdx.x / WARP * 16 + lane / 4;
    uint32_t queries[D / 16][4];
    float sums[DV / 8][4] = {}, totals[2] = {}, largest[2] = {-INFINITY, -INFINITY};

    DEVICE explicit FlashWarp(const QueryTile &tile) : tile(tile) {
        const uint16_t *q = reinterpret_cast<const uint16_t *>(tile.args.q.data);
        UNROLLED(step, D / 16) UNROLLED(i, 4) {
            int token = query + i % 2 * 8, dimension = step * 16 + i / 2 * 8 + column;
            bool present = token < tile.args.tokens && dimension < tile.args.d;
            queries[step][i] = present ? read(reinterpret_cast<const uint32_t *>(q + tile.q(token) + dimension)) : 0;
        }
    }

    DEVICE void score(float (&scores)[TILE / 8][4], const FlashTiles<D, DV> &tiles) const {
        UNROLLED(step, D / 16) UNROLLED(pair, TILE / 16) {
            uint32_t keys[4];
            load_matrices<false>(keys, &tiles.keys[pair * 16 + lane / 16 * 8 + lane % 8][step * 16 + lane / 8 % 2 * 8]);
            multiply_tiles<bf16>(scores[2 * pair], queries[step], keys[0], keys[1]);
            multiply_tiles<bf16>(scores[2 * pair + 1], queries[step], keys[2], keys[3]);
        }
    }

    // weigh turns scores into weights, in powers of two, and rescales what was summed before.
    DEVICE void weigh(float (&scores)[TILE / 8][4], int keys, float scale) {
        UNROLLED(j, TILE / 8) UNROLLED(i, 4) scores[j][i] *= scale;
        if (!tile.sees(tile.first, keys + TILE - 1) || !tile.sees(tile.first + TILE - 1, keys)) {
            UNROLLED(j, TILE / 8) UNROLLED(i, 4) {
                if (!tile.sees(query + i / 2 * 8, keys + j * 8 + column + i % 2)) scores[j][i] = -INFINITY;
            }
        }
        UNROLLED(half, 2) {
            float top = largest[half];
            UNROLLED(j, TILE / 8) UNROLLED(i, 2) top = fmaxf(top, scores[j][2 * half + i]);
            top = across_lanes<4>(top, Max());
            const float base = exp_base(top), shrink = exp2f(largest[half] - base);
            largest[half] = top;
            totals[half] *= shrink;
            UNROLLED(j, DV / 8) UNROLLED(i, 2) sums[j][2 * half + i] *= shrink;
            UNROLLED(j, TILE / 8) UNROLLED(i, 2) {
                scores[j][2 * half + i] = exp2f(scores[j][2 * half + i] - base);
                totals[half] += scores[j][2 * half + i];
            }
        }
    }

    DEVICE void add_values(const float (&weights)[TILE / 8][4], const FlashTiles<D, DV> &tiles) {
        UNROLLED(step, TILE / 16) {
            uint32_t left[4];
            UNROLLED(i, 4) {
                const float(&source)[4] = weights[2 * step + i / 2];
                left[i] = pack<bf16>(source[i % 2 * 2], source[i % 2 * 2 + 1]);
            }
            UNROLLED(pair, DV / 16) {
                uint32_t values[4];
                load_matrices<true>(values, &tiles.values[step * 16 + lane % 16][pair * 16 + lane / 16 * 8]);
                multiply_tiles<bf16>(sums[2 * pair], left, values[0], values[1]);
                multiply_tiles<bf16>(sums[2 * pair + 1], left, values[2], values[3]);
            }
        }
    }

    DEVICE void finish() const {
        // Naming the one 16-bit type that can occur lets the compiler drop the other's stores.
        const Array out = {tile.args.out.data, bf16 ? (tile.args.out.type == F32 ? F32 : BF16) : F16};
        UNROLLED(half, 2) {
            const int token = query + half * 8;
            const float sink_weight = exp2f(tile.sink() * LOG2_E - largest[half]);
            const float inverse = 1.0f / (across_lanes<4>(totals[half], Sum()) + sink_weight);
            if (token >= tile.args.tokens) continue;
            UNROLLED(j, DV / 8) {
                float pair[2] = {sums[j][2 * half] * inverse, sums[j][2 * half + 1] * inverse};
                if (j * 8 < tile.args.dv) store(out, tile.out(token) + j * 8 + column, pair);
            }
        }
    }
};

template <int D, int DV, bool bf16> DEVICE void flash(const AttentionArgs &args) {
    FlashTiles<D, DV> &tiles = shared<FlashTiles<D, DV>>();
    const float scale = float(args.scale) * LOG2_E;
    EACH_BLOCK(task, QueryTile::count(args)) {
        const QueryTile tile(args, task);
        auto fetch_keys = [&](int keys) {
            fetch<D>(tiles.keys, args.k, tile.k(keys), args.kv_heads * args.d, args.tokens - keys, args.d);
        };
        fetch_keys(tile.first_key);
        FlashWarp<D, DV, bf16> warp(tile);
        for (int keys = tile.first_key; keys <= tile.first; keys += TILE) {
            wait_copies();
            sync_block();  // the keys are here, and every warp is done with the old values
            fetch<DV>(tiles.values, args.v, tile.v(keys), args.kv_heads * args.dv, args.tokens - keys, args.dv);
            float scores[TILE / 8][4] = {};
            warp.score(scores, tiles);
            wait_copies();
            sync_block();  // the values are here, and every warp is done with the keys
            if (keys < tile.first) fetch_keys(keys + TILE);
            cap_scores(scores, args);
            warp.weigh(scores, keys, scale);
            warp.add_values(scores, tiles);
        }
        warp.finish();
    }
}

KERNEL(flash_BF16_64, AttentionArgs, FLASH_THREADS) { flash<64, 64, true>(args); }
KERNEL(flash_BF16_128, AttentionArgs, FLASH_THREADS) { flash<128, 128, true>(args); }
KERNEL(flash_BF16_192, AttentionArgs, FLASH_THREADS) { flash<192, 128, true>(args); }
KERNEL(flash_F16_64, AttentionArgs, FLASH_THREADS) { flash<64, 64, false>(args); }
KERNEL(flash_F16_128, AttentionArgs, FLASH_THREADS) { flash<128, 128, false>(args); }
KERNEL(flash_F16_192, AttentionArgs, FLASH_THREADS) { flash<192, 128, false>(args); }
