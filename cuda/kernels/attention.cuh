// What the attention kernels share. A block takes TILE queries of one head and walks
// their keys a TILE at a time, keeping a running softmax in place of the score matrix.
#pragma once

#include "collective.cuh"

constexpr int TILE = 64;

// The window is between 1 and tokens. Without sinks their data is null, and without a soft cap it is zero.
struct AttentionArgs {
    Array q, k, v, out, sinks;
    Index batch, tokens, heads, kv_heads, d, dv, window;
    double scale, soft_cap;
};

// QueryTile is one block's work. Its functions give the element at which a token's row starts.
struct QueryTile {
    const AttentionArgs &args;
    Index sequence, head, kv_head;
    int first, first_key;

    static DEVICE Index tiles(const AttentionArgs &args) { return (args.tokens + TILE - 1) / TILE; }
    static DEVICE Index count(const AttentionArgs &args) { return tiles(args) * args.batch * args.heads; }

    // The last queries have the most keys, so they start first.
    DEVICE QueryTile(const AttentionArgs &args, Index task) : args(args) {
        head = task % args.heads;
        kv_head = head / (args.heads / args.kv_heads);
        sequence = task / args.heads % args.batch;
        first = int(tiles(args) - 1 - task / args.heads / args.batch) * TILE;
        first_key = first < args.window ? 0 : int(first - args.window + 1) / TILE * TILE;
    }

    DEVICE Index query_row(int token) const { return (sequence * args.tokens + token) * args.heads + head; }
    DEVICE Index key_row(int token) const { return (sequence * args.tokens + token) * args.kv_heads + kv_head; }
    DEVICE Index q(int token) const { return query_row(token) * args.d; }
    DEVICE Index k(int token) const { return key_row(token) * args.d; }
    DEVICE Index v(int token) const { return key_row(token) * args.dv; }
    DEVICE Index out(int token) const { return query_row(token) * args.dv; }
    DEVICE bool sees(int query, int key) const { return key <= query && query - key < int(args.window); }
    DEVICE float sink() const { return args.sinks.data ? load_float(args.sinks, head) : -INFINITY; }
};

// cap_scores applies any soft cap to scores that are still to be multiplied by args.scale.
template <int rows, int columns> DEVICE void cap_scores(float (&scores)[rows][columns], const AttentionArgs &args) {
    if (args.soft_cap == 0.0) return;
    const float limit = float(args.soft_cap) / float(args.scale), inverse = 1.0f / limit;
    UNROLLED(i, rows) UNROLLED(j, columns) scores[i][j] = limit * tanhf(scores[i][j] * inverse);
}
