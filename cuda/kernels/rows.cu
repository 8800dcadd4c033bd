// Kernels over the rows of [rows, n]. A block takes a row, and later passes find it in the cache.
#include "collective.cuh"

struct RowArgs {
    Array result, x, other;
    const float *lse_x, *lse_other;
    Index rows, n;
    double epsilon;
};

#define EACH_VECTOR(j) for (Index j = Index(threadIdx.x) * N; j < args.n; j += Index(blockDim.x) * N)

// fold combines term(x) over a row, for the whole block.
template <int N, class Term, class Combine>
DEVICE float fold(const RowArgs &args, Index row, float total, Term term, Combine combine) {
    EACH_VECTOR(j) {
        float x[N];
        load(x, args.x, row * args.n + j);
        UNROLLED(i, N) total = combine(total, term(x[i]));
    }
    return across_block(total, combine);
}

// rms_norm's other operand is the weight.
template <int N> DEVICE void rms_norm(const RowArgs &args) {
    EACH_BLOCK(row, args.rows) {
        float squares = fold<N>(args, row, 0.0f, [](float x) { return x * x; }, Sum());
        float scale = 1.0f / sqrtf(squares / float(args.n) + float(args.epsilon));
        EACH_VECTOR(j) {
            float x[N], weight[N];
            load(x, args.x, row * args.n + j);
            load(weight, args.other, j);
            UNROLLED(i, N) x[i] = x[i] * scale * weight[i];
            store(args.result, row * args.n + j, x);
        }
    }
}
WIDTHS(rms_norm, RowArgs, rms_norm, 4)

// Exponentials holds the sum of exp(x - base) over a row.
struct Exponentials {
    float base, sum;
};

template <int N> DEVICE Exponentials exponentials(const RowArgs &args, Index row) {
    float base = exp_base(fold<N>(args, row, -INFINITY, [](float x) { return x; }, Max()));
    return {base, fold<N>(args, row, 0.0f, [base](float x) { return expf(x - base); }, Sum())};
}

template <int N> DEVICE void softmax(const RowArgs &args) {
    EACH_BLOCK(row, args.rows) {
        Exponentials total = exponentials<N>(args, row);
        EACH_VECTOR(j) {
            float x[N];
            load(x, args.x, row * args.n + j);
            UNROLLED(i, N) x[i] = expf(x[i] - total.base) / total.sum;
            store(args.result, row * args.n + j, x);
        }
    }
}
WIDTHS(softmax, RowArgs, softmax, 4)

template <int N> DEVICE void log_sum_exp(const RowArgs &args) {
    EACH_BLOCK(row, args.rows) {
        Exponentials total = exponentials<N>(args, row);
        if (threadIdx.x == 0) store_float(args.result, row, total.base + logf(total.sum));
    }
}
WIDTHS(log_sum_exp, RowArgs, log_sum_exp, 4)

// divergence_term is P*log(P/Q) - P + Q. Over a row the last two cancel, but with them no term is
// negative, and the rounding of the log-sum-exps matters only in the second order.
OUT_OF_LINE float divergence_term(float log_p, float log_q, float log_ratio) {
    const float mass = expf(log_p);
    if (mass == 0.0f) return expf(log_q);
    if (fabsf(log_ratio) < 1.0f) return mass * (expm1f(-log_ratio) + log_ratio);
    return mass * log_ratio - mass + expf(log_q);
}

template <int N> DEVICE void kl(const RowArgs &args) {
    EACH_BLOCK(row, args.rows) {
        const float lse_p = read(args.lse_x + row), lse_q = read(args.lse_other + row);
        float total = 0.0f;
        EACH_VECTOR(j) {
            float p[N], q[N];
            load(p, args.x, row * args.n + j);
            load(q, args.other, row * args.n + j);
            UNROLLED(i, N) {
                // Differences of near neighbours are exact, which keeps a small divergence accurate.
                total += divergence_term(p[i] - lse_p, q[i] - lse_q, (p[i] - q[i]) - (lse_p - lse_q));
            }
        }
        total = across_block(total, Sum());
        if (threadIdx.x == 0) store_float(args.result, row, total);
    }
}
WIDTHS(kl, RowArgs, kl, 4)
