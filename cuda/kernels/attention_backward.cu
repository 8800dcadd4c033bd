// Attention's backward pass in true F32. With S the scores and P their softmax,
//
//   dP = dOut Vᵀ    dS = P * (dP - sum(P * dP))    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dOut
//
// One kernel takes each softmax again. In the other, a block owns a tile of one gradient, so no atomics are needed.
#include "exact_tiles.cuh"

// Softmax describes one query's: P is exp(S - largest) * inverse_total, and mean is sum(P * dP).
struct Softmax {
    float largest, inverse_total, mean;
};

// forward.out is dOut. softmaxes and sink_terms, which may be null, are [batch, tokens, heads].
struct BackwardArgs {
    AttentionArgs forward;
    Array dq, dk, dv;
    Softmax *softmaxes;
    float *sink_terms;
};

KERNEL(attention_softmaxes, BackwardArgs, THREADS) {
    const AttentionArgs &at = args.forward;
    EACH_BLOCK(task, QueryTile::count(at)) {
        const QueryTile tile(at, task);
        RunningSoftmax softmax;
        float sums[SHARE] = {};
        for (int keys = tile.first_key; keys <= tile.first; keys += TILE) {
            Part scores = {}, dp = {};
            add_dots(scores, query_rows(tile, at.q, at.d, tile.first), key_rows(tile, at.k, at.d, keys));
            add_dots(dp, query_rows(tile, at.out, at.dv, tile.first), key_rows(tile, at.v, at.dv, keys));
            cap_scores(scores, at);
            UNROLLED(i, SHARE) {
                sums[i] *= softmax.weigh(scores, i, tile, keys);
                UNROLLED(j, SHARE) sums[i] += scores[i][j] * dp[i][j];
            }
        }
        UNROLLED(i, SHARE) {
            const float keys = softmax.weight_of_keys(i), sink = softmax.weight_of_sink(i, tile);
            const float inverse = 1.0f / (keys + sink), mean = across_lanes<SIDE>(sums[i], Sum()) * inverse;
            const int query = tile.first + own_row(i);
            if (query >= at.tokens || own_column(0) != 0) continue;
            write(args.softmaxes + tile.query_row(query), Softmax{softmax.largest[i], inverse, mean});
            // A sink has no value, so its dP is zero. Its weight may be infinite.
            if (args.sink_terms) write(args.sink_terms + tile.query_row(query), -mean / (1.0f + keys / sink));
        }
    }
}

enum Gradient { OF_QUERIES, OF_KEYS, OF_VALUES, GRADIENTS };

// add_term adds what a tile of queries and a tile of keys give to a gradient, whose tokens are the rows.
template <int WIDTH>
DEVICE void add_term(WeightedRows<WIDTH> &sum, Gradient wanted, const BackwardArgs &args, const QueryTile &tile, int keys) {
    const AttentionArgs &at = args.forward;
    const bool by_query = wanted == OF_QUERIES;
    const HeadRows q = query_rows(tile, at.q, at.d, tile.first), dout = query_rows(tile, at.out, at.dv, tile.first);
    const HeadRows k = key_rows(tile, at.k, at.d, keys), v = key_rows(tile, at.v, at.dv, keys);
    Part scores = {}, dp = {};
    add_dots(scores, by_query ? q : k, by_query ? k : q);
    if (wanted != OF_VALUES) add_dots(dp, by_query ? dout : v, by_query ? v : dout);
    cap_scores(scores, at);
    const float scale = float(at.scale), to_tanh = at.soft_cap == 0.0 ? 0.0f : scale / float(at.soft_cap);
    UNROLLED(i, SHARE) UNROLLED(j, SHARE) {
        const int query = tile.first + (by_query ? own_row(i) : own_column(j));
        const int key = keys + (by_query ? own_column(j) : own_row(i));
        float weight = 0.0f;
        if (query < at.tokens && tile.sees(query, key)) {
            const Softmax softmax = read(args.softmaxes + tile.query_row(query));
            // The product is rounded as it was for the largest score, so that the two cancel exactly.
            weight = expf(__fmul_rn(scores[i][j], scale) - softmax.largest) * softmax.inverse_total;
            const float capped = scores[i][j] * to_tanh;
            if (wanted != OF_VALUES) weight *= (dp[i][j] - softmax.mean) * (1.0f - capped * capped) * scale;
        }
        scores[i][j] = weight;
    }
    sum.add(scores, by_query ? k : wanted == OF_KEYS ? q : dout);
}

// Each task of the forward pass comes once for each Gradient. Of the heads that share keys, the first takes those.
template <int WIDTH> DEVICE void differentiate(const BackwardArgs &args) {
    const AttentionArgs &at = args.forward;
    const Index tasks = QueryTile::count(at), sharing = at.heads / at.kv_heads;
    EACH_BLOCK(task, GRADIENTS * tasks) {
        // The keys' and the values' tasks are the longest, so they start first.
        const Gradient wanted = Gradient(GRADIENTS - 1 - task / tasks);
        const QueryTile own(at, task % tasks);
        const bool by_query = wanted == OF_QUERIES;
        if (!by_query && own.head % sharing != 0) continue;
        const Index last_query = own.first + TILE - 1 + at.window - 1;
        const int from = by_query ? own.first_key : own.first;
        const int last = by_query ? own.first : int(last_query < at.tokens ? last_query : at.tokens - 1);
        WeightedRows<WIDTH> sum;
        for (QueryTile queries = own; queries.head < own.head + (by_query ? 1 : sharing); queries.head++) {
            for (int other = from; other <= last; other += TILE) {
                queries.first = by_query ? own.first : other;
                add_term(sum, wanted, args, queries, by_query ? other : own.first);
            }
        }
        sum.store(by_query             ? query_rows(own, args.dq, at.d, own.first)
                  : wanted == OF_KEYS ? key_rows(own, args.dk, at.d, own.first)
                                      : key_rows(own, args.dv, at.dv, own.first));
    }
}

KERNEL(attention_backward_256, BackwardArgs, THREADS) { differentiate<256>(args); }
KERNEL(attention_backward_512, BackwardArgs, THREADS) { differentiate<512>(args); }
