// The kernels of recurrent layers, as tensor.Recurrent defines them.
#include "collective.cuh"

// Sequences is an operand [batch, tokens, heads, n], or [batch, tokens, heads] with a last stride of zero.
// The host reverses a scan by giving the last token's address and a negative stride.
struct Sequences {
    Array array;
    Index strides[4];
    Index group;  // how many of the output's heads share each of its heads
};

DEVICE Index place(const Sequences &operand, Index sequence, Index token, Index head, Index i) {
    return sequence * operand.strides[0] + token * operand.strides[1] + head / operand.group * operand.strides[2] +
           i * operand.strides[3];
}

DEVICE float element(const Sequences &operand, Index sequence, Index token, Index head, Index i) {
    return load_float(operand.array, place(operand, sequence, token, head, i));
}

struct ScanArgs {
    Sequences q, k, v, decay, rate, out;
    Index batch, tokens, heads, d, dv, is_delta, is_exclusive;
};

// A scan goes token by token with the state in registers. Its columns do not mix, so each belongs to
// COLUMN_LANES threads, which share out its rows. STAGE tokens at a time wait in shared memory.
constexpr int COLUMN_LANES = 8, STAGE = 16, PIECE = 4;

template <int D> struct Stage {
    Vector<float, PIECE> q[STAGE][D / PIECE], k[STAGE][D / PIECE];
    float v[STAGE][THREADS / COLUMN_LANES], decay[STAGE], rate[STAGE];
};

// ScanTask is a block's share of the work: some columns of one head.
struct ScanTask {
    Index sequence, head, first_column;
    int columns;
};

// fill_stage pads queries, keys and values with zeros, which leave the state's spare rows and columns at zero.
template <int D> DEVICE void fill_stage(Stage<D> &stage, const ScanArgs &args, ScanTask task, Index first, int count) {
    auto fetch = [&](const Sequences &operand, int step, Index i, Index width) {
        return i < width ? element(operand, task.sequence, first + step, task.head, i) : 0.0f;
    };
    for (int item = threadIdx.x; item < count * D; item += blockDim.x) {
        const int step = item / D, i = item % D;
        stage.q[step][i / PIECE].at[i % PIECE] = fetch(args.q, step, i, args.d);
        stage.k[step][i / PIECE].at[i % PIECE] = fetch(args.k, step, i, args.d);
    }
    for (int item = threadIdx.x; item < count * task.columns; item += blockDim.x) {
        const int step = item / task.columns, column = item % task.columns;
        stage.v[step][column] = fetch(args.v, step, task.first_column + column, args.dv);
    }
    if (int(threadIdx.x) < count) {
        stage.decay[threadIdx.x] = fetch(args.decay, threadIdx.x, 0, 1);
        stage.rate[threadIdx.x] = fetch(args.rate, threadIdx.x, 0, 1);
    }
}

// own_rows reads the elements of a query or key that meet this thread's rows of the state.
template <int ROWS> DEVICE void own_rows(float (&to)[ROWS], const Vector<float, PIECE> *pieces) {
    UNROLLED(i, ROWS / PIECE) {
        const Vector<float, PIECE> piece = pieces[i * COLUMN_LANES + threadIdx.x % COLUMN_LANES];
        UNROLLED(j, PIECE) to[i * PIECE + j] = piece.at[j];
    }
}

template <int ROWS> DEVICE float column_dot(const float (&state)[ROWS], const float (&x)[ROWS]) {
    float total = 0.0f;
    UNROLLED(i, ROWS) total = fmaf(state[i], x[i], total);
    return across_lanes<COLUMN_LANES>(total, Sum());
}

template <int D> DEVICE void scan(const ScanArgs &args) {
    constexpr int ROWS = D / COLUMN_LANES;
    auto &stage = shared<Stage<D>>();
    const int columns = blockDim.x / COLUMN_LANES, column = threadIdx.x / COLUMN_LANES;
    const Index parts = (args.dv + columns - 1) / columns;
    EACH_BLOCK(index, args.batch * args.heads * parts) {
        const ScanTask task{index / parts / args.heads, index / parts % args.heads, index % parts * columns, columns};
        const bool writes = threadIdx.x % COLUMN_LANES == 0 && task.first_column + column < args.dv;
        const Index origin = place(args.out, task.sequence, 0, task.head, task.first_column + column);
        float state[ROWS] = {}, q[ROWS], k[ROWS];
        for (Index first = 0; first < args.tokens; first += STAGE) {
            const int count = args.tokens - first < STAGE ? int(args.tokens - first) : STAGE;
            sync_block();  // the last stage's readers are done
            fill_stage(stage, args, task, first, count);
            sync_block();
            for (int step = 0; step < count; step++) {
                own_rows(q, stage.q[step]);
                own_rows(k, stage.k[step]);
                UNROLLED(i, ROWS) state[i] *= stage.decay[step];
                float out = args.is_exclusive ? column_dot(state, q) : 0.0f;
                const float predicted = args.is_delta ? column_dot(state, k) : 0.0f;
                const float written = stage.rate[step] * (stage.v[step][column] - predicted);
                UNROLLED(i, ROWS) state[i] = fmaf(k[i], written, state[i]);
                if (!args.is_exclusive) out = column_dot(state, q);
                if (writes) store_float(args.out.array, origin + (first + step) * args.out.strides[1], out);
            }
        }
    }
}

KERNEL(scan_128, ScanArgs, THREADS) { scan<128>(args); }
KERNEL(scan_256, ScanArgs, THREADS) { scan<256>(args); }

// A convolution's channels are its operands' heads.
struct ConvolutionArgs {
    Sequences x, out;
    Array weight;
    Index batch, tokens, channels, taps;
};

KERNEL(causal_conv, ConvolutionArgs, THREADS) {
    EACH_ITEM(item, args.batch * args.tokens * args.channels) {
        const Index channel = item % args.channels, row = item / args.channels;
        const Index sequence = row / args.tokens, token = row % args.tokens;
        const Index newest = place(args.x, sequence, token, channel, 0);
        float total = 0.0f;
        for (Index back = 0; back < args.taps && back <= token; back++) {
            const float tap = load_float(args.weight, (args.taps - 1 - back) * args.channels + channel);
            total = fmaf(load_float(args.x.array, newest - back * args.x.strides[1]), tap, total);
        }
        store_float(args.out.array, place(args.out, sequence, token, channel, 0), total);
    }
}
