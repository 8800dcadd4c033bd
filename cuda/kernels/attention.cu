// Tiled attention in true F32, for any dtype and for value heads of up to WIDTH.
#include "exact_tiles.cuh"

template <int WIDTH> DEVICE void attend(const AttentionArgs &args) {
    EACH_BLOCK(task, QueryTile::count(args)) {
        const QueryTile tile(args, task);
        WeightedRows<WIDTH> out;
        RunningSoftmax softmax;
        for (int keys = tile.first_key; keys <= tile.first; keys += TILE) {
            Part scores = {};
            add_dots(scores, query_rows(tile, args.q, args.d, tile.first), key_rows(tile, args.k, args.d, keys));
            cap_scores(scores, args);
            UNROLLED(i, SHARE) out.scale_row(i, softmax.weigh(scores, i, tile, keys));
            out.add(scores, key_rows(tile, args.v, args.dv, keys));
        }
        UNROLLED(i, SHARE) out.scale_row(i, 1.0f / (softmax.weight_of_keys(i) + softmax.weight_of_sink(i, tile)));
        out.store(query_rows(tile, args.out, args.dv, tile.first));
    }
}

KERNEL(attention_exact_256, AttentionArgs, THREADS) { attend<256>(args); }
KERNEL(attention_exact_512, AttentionArgs, THREADS) { attend<512>(args); }
