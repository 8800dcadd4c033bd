// Decodes quant.FP8, through F16, because compute capability 8.0 has no FP8 instructions.
#include "decode.cuh"

// GridAxis follows quant.GridAxis.
struct GridAxis {
    Index length, block, stride;
};

// The formats follow quant.FP8Format.
enum { E4M3, E5M2, E4M3FNUZ, E5M2FNUZ };

// Axes are listed innermost first.
struct FP8Args {
    DecodeRun run;
    const uint8_t *codes;
    const float *scales;
    Index format, rank;
    GridAxis axes[MAX_RANK];
};

DEVICE float from_fp8(Word code, Index format) {
    if (format == E5M2) return from_f16(uint16_t(code << 8));
    if (format == E4M3 ? (code & 0x7f) == 0x7f : code == 0x80) return NAN;
    // In an F16 the largest exponent would mean infinity, so those codes are read one exponent lower.
    if (format == E5M2FNUZ)
        return (code & 0x7c) == 0x7c ? from_f16(uint16_t((code - 4) << 8)) : from_f16(uint16_t(code << 8)) * 0.5f;
    // In an F16's fields the exponent is eight too small, or seven, for subnormals too.
    return from_f16(uint16_t((code & 0x80) << 8 | (code & 0x7f) << 7)) * (format == E4M3 ? 256.0f : 128.0f);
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
        UNROLLED(i, N) values[i] = from_fp8(codes.at[i], args.format) * scale;
    });
}
WIDTHS(decode_fp8, FP8Args, decode_fp8, 8)
