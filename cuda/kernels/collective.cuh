// Reductions across threads. Each has one fixed order, so it gives the same bits on every run.
#pragma once

#include "storage.cuh"

constexpr int WARP = 32;

DEVICE float exchange(float value, int lanes) { return as_float(shuffle_xor(as_bits(value), lanes)); }

DEVICE uint64_t exchange(uint64_t value, int lanes) {
    uint64_t high = shuffle_xor(Word(value >> 32), lanes);
    return high << 32 | shuffle_xor(Word(value), lanes);
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};

// Max skips NaN. A softmax still passes it on, through its sum.
struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// across_lanes gives each run of `lanes` neighbours their combined value. The whole warp calls it.
template <int lanes, class T, class Combine> DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) value = combine(value, exchange(value, distance));
    return value;
}

// across_block gives every thread the combined value of a block of whole warps.
template <class T, class Combine> DEVICE T across_block(T value, Combine combine) {
    value = across_lanes<WARP>(value, combine);
    if (blockDim.x == WARP) return value;
    auto &partial = shared<Vector<T, THREADS / WARP>>().at;
    sync_block();  // the previous call's readers are done
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    sync_block();
    value = partial[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, partial[warp]);
    return value;
}
