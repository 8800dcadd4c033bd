// Kernels that work along the middle axis of [outer, n, inner]. A column is one (outer, inner) pair.
#include "collective.cuh"

// ReduceOp follows tensor.ReduceOp.
enum class ReduceOp : Index { Sum, Min, Max, ArgMin, ArgMax };

// A block reduces one segment of `width` neighbouring columns. With several segments, values
// and places are [outer, segments, inner], and a second launch reduces those.
struct ReduceArgs {
    Array values, source;
    int32_t *places;
    const int32_t *source_places;
    ReduceOp op;
    Index columns, n, inner, width, segments;
};

// Candidate is a partial result. A place below zero marks one that has seen no element.
struct Candidate {
    float value;
    int32_t place;
};

DEVICE Candidate merge(ReduceOp op, Candidate a, Candidate b) {
    if (op == ReduceOp::Sum) return {a.value + b.value, 0};
    if (a.place < 0 || b.place < 0) return a.place < 0 ? b : a;
    if (is_nan(a.value) != is_nan(b.value)) return is_nan(a.value) ? a : b;
    if (is_nan(a.value) || a.value == b.value) return a.place < b.place ? a : b;
    bool smallest = op == ReduceOp::Min || op == ReduceOp::ArgMin;
    return (a.value < b.value) == smallest ? a : b;
}

MERGEABLE(reduce, ReduceArgs) {
    auto &partial = shared<Vector<Candidate, THREADS>>().at;
    const int width = int(args.width), depth = THREADS / width, row = threadIdx.x / width;
    const Index groups = (args.columns + width - 1) / width, length = (args.n + args.segments - 1) / args.segments;
    EACH_BLOCK(task, groups * args.segments) {
        const Index column = task % groups * width + threadIdx.x % width, segment = task / groups;
        const Index outer = column / args.inner, inner = column % args.inner;
        const bool active = column < args.columns;
        Candidate best = {0.0f, -1};
        for (Index j = segment * length + row; active && j < (segment + 1) * length && j < args.n; j += depth) {
            Index at = (outer * args.n + j) * args.inner + inner;
            int32_t place = args.source_places ? read(args.source_places + at) : int32_t(j & INT32_MAX);
            best = merge(args.op, best, {load_float(args.source, at), place});
        }
        for (int half = depth / 2; half > 0; half /= 2) {
            partial[threadIdx.x] = best;
            sync_block();
            if (row < half) best = merge(args.op, best, partial[threadIdx.x + half * width]);
            sync_block();
        }
        if (active && row == 0) {
            Index at = (outer * args.segments + segment) * args.inner + inner;
            if (args.values.data) store_float(args.values, at, best.value);
            if (args.places) write(args.places + at, best.place);
        }
    }
}

// `table` is [outer, rows, inner]; `picked` and `index` are [outer, picks, inner].
struct IndexArgs {
    Array table, picked;
    const int32_t *index;
    Index strides[3];
    Index outer, rows, picks, inner, owners;
    int32_t *fault;
};

// row_of is the row that an index names. One out of range raises the fault and gives -1.
DEVICE Index row_of(const IndexArgs &args, Index outer, Index pick, Index inner) {
    Index row = read(args.index + outer * args.strides[0] + pick * args.strides[1] + inner * args.strides[2]);
    if (row >= 0 && row < args.rows) return row;
    write(args.fault, 1);
    return -1;
}

MERGEABLE(gather, IndexArgs) {
    EACH_ITEM(item, args.outer * args.picks * args.inner) {
        const Index inner = item % args.inner, line = item / args.inner, outer = line / args.picks;
        const Index row = row_of(args, outer, line % args.picks, inner);
        Word word[1] = {0};
        if (row >= 0) load(word, args.table, (outer * args.rows + row) * args.inner + inner);
        store(args.picked, item, word);
    }
}

// Each element of the table has one owner, which adds to it in order, so no atomics are needed.
// A column's rows are dealt out among `owners` threads, a power of two.
MERGEABLE(scatter_add, IndexArgs) {
    EACH_ITEM(item, args.outer * args.owners * args.inner) {
        const Index inner = item % args.inner, line = item / args.inner;
        const Index owner = line % args.owners, outer = line / args.owners;
        for (Index pick = 0; pick < args.picks; pick++) {
            const Index row = row_of(args, outer, pick, inner);
            if (row < 0 || (row & (args.owners - 1)) != owner) continue;
            const Index at = (outer * args.rows + row) * args.inner + inner;
            Word sum[1], term[1];
            load(sum, args.table, at);
            load(term, args.picked, (outer * args.picks + pick) * args.inner + inner);
            sum[0] = args.table.type == I32 ? sum[0] + term[0] : as_bits(as_float(sum[0]) + as_float(term[0]));
            store(args.table, at, sum);
        }
    }
}

struct TopKArgs {
    int32_t *places;
    Array source;
    Index rows, n, k;
};

// rank_key orders a row's elements as TopK does, and no two of them have the same key.
DEVICE uint64_t rank_key(float value, Index place) {
    Word bits = value == 0.0f ? 0 : as_bits(value);
    Word order = is_nan(value) ? 0xfffffffeu : bits >> 31 ? ~bits : bits | 0x80000000u;
    return uint64_t(order) << 32 | Word(~place);
}

// A block passes over its row k times, each time for the largest key below the last.
MERGEABLE(top_k, TopKArgs) {
    EACH_BLOCK(row, args.rows) {
        uint64_t last = UINT64_MAX;
        for (Index rank = 0; rank < args.k; rank++) {
            uint64_t best = 0;
            for (Index j = threadIdx.x; j < args.n; j += blockDim.x) {
                uint64_t key = rank_key(load_float(args.source, row * args.n + j), j);
                if (key < last && key > best) best = key;
            }
            last = across_block(best, Max());
            if (threadIdx.x == 0) write(args.places + row * args.k + rank, int32_t(~Word(last)));
        }
    }
}
