// The fused AdamW step: each array is read once and written at most once.
#include "storage.cuh"

// The host works out 1 - beta, in F64: in F32 that difference would lose most of its digits.
struct AdamWArgs {
    Array parameter, gradient;
    float *mean, *variance;
    Index count;
    float beta1, rest1, beta2, rest2, epsilon, decay, step_size, root_correction;
};

template <int N> DEVICE void adamw(const AdamWArgs &args) {
    using Moments = Vector<float, N>;
    EACH_ITEM(item, args.count / N) {
        // The moments come first: nothing converts them, so their loads overlap the others.
        Moments mean = read_vector<float, N>(args.mean, item * N);
        Moments variance = read_vector<float, N>(args.variance, item * N);
        float parameter[N], gradient[N];
        load(parameter, args.parameter, item * N);
        load(gradient, args.gradient, item * N);
        UNROLLED(i, N) {
            mean.at[i] = args.beta1 * mean.at[i] + args.rest1 * gradient[i];
            variance.at[i] = args.beta2 * variance.at[i] + args.rest2 * gradient[i] * gradient[i];
            float denominator = sqrtf(variance.at[i]) / args.root_correction + args.epsilon;
            parameter[i] = parameter[i] * args.decay - args.step_size * mean.at[i] / denominator;
        }
        write(reinterpret_cast<Moments *>(args.mean) + item, mean);
        write(reinterpret_cast<Moments *>(args.variance) + item, variance);
        store(args.parameter, item * N, parameter);
    }
}
WIDTHS(adamw, AdamWArgs, adamw, 4)
