// What the decoders of packed weights share. They match package quant bit for bit, which
// rests on nvcc's -fmad=false: every product and sum rounds on its own.
#pragma once

#include "storage.cuh"

// DecodeRun asks for `count` row-major elements from `first` on. The result is F32, or has the type `rounding`.
struct DecodeRun {
    Array result;
    DType rounding;
    Index first, count;
};

// decode_run stores what decode(values, element) gives for each N elements.
template <int N, class Decode> DEVICE void decode_run(const DecodeRun &run, Decode decode) {
    EACH_ITEM(item, run.count / N) {
        float values[N];
        decode(values, run.first + item * N);
        if (run.rounding != run.result.type) {
            UNROLLED(i, N)
                values[i] = run.rounding == BF16 ? from_bf16(to_bf16(values[i])) : from_f16(to_f16(values[i]));
        }
        store(run.result, item * N, values);
    }
}
