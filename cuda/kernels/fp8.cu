// Decodes quant.FP8, through F16, because compute capability 8.0 has no FP8 instructions.
#include "decode.cuh"

// GridAxis follows quant.GridAxis.
struct GridAxis {
    Index length, block, stride;
};

// Axes are listed innermost first.
struct FP8Args {
    DecodeRun run;
    const uint8_t *codes;
    const float *scales;
    Index is_e5m2, rank;
    GridAxis axes[MAX_RANK];
};

DEVICE float from_e4m3(Word code) {
    if ((code & 0x7f) == 0x7f) return NAN;
    // In an F16's fields the exponent is eight too small, for subnormals too.
    return from_f16(uint16_t((code & 0x80) << 8 | (code & 0x7f) << 7)) * 256.0f;
}

DEVICE float scale_of(const FP8Args &args, Index element) {
    Index at = 0;
    UNROLLED(i, MAX_RANK) {
        if (i >= args.rank) break;
        const GridAxis axis = args.axes[i];
        const Index outer = i + 1 < args.rank ? element / axis.length : 0;
        if (axis.stride) at += (element - outer * axis.length) / axis.block * axis.stride;
        element = outer;
    }
    return read(args.scales + at);
}

template <int N> DEVICE void decode_fp8(const FP8Args &args) {
    decode_run<N>(args.run, [&](float (&values)[N], Index element) {
        const auto codes = read_vector<uint8_t, N>(args.codes, element);
        const float scale = scale_of(args, element);
        UNROLLED(i, N) values[i] = (args.is_e5m2 ? from_f16(uint16_t(codes.at[i] << 8)) : from_e4m3(codes.at[i])) * scale;
    });
}
WIDTHS(decode_fp8, FP8Args, decode_fp8, 8)
