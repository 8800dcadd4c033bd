// Decodes quant.NF4.
#include "decode.cuh"

// The block size is 1 << block_shift. Without double quantization the nested tables are null.
struct NF4Args {
    DecodeRun run;
    const uint8_t *codes, *absmax;
    const float *codebook, *nested_codebook, *nested_absmax;
    Index block_shift, nested_block_size;
    double nested_offset;
};

DEVICE float absmax_of(const NF4Args &args, Index block) {
    if (!args.nested_absmax) return read(reinterpret_cast<const float *>(args.absmax) + block);
    float share = read(args.nested_codebook + read(args.absmax + block));
    return share * read(args.nested_absmax + block / args.nested_block_size) + float(args.nested_offset);
}

template <int N> DEVICE void decode_nf4(const NF4Args &args) {
    decode_run<N>(args.run, [&](float (&values)[N], Index element) {
        const auto codes = read_vector<uint8_t, (N + 1) / 2>(args.codes, element >> 1);
        const float absmax = absmax_of(args, element >> args.block_shift);
        UNROLLED(i, N) {
            bool low = N == 1 ? element & 1 : i & 1;
            values[i] = read(args.codebook + (low ? codes.at[i / 2] & 15 : codes.at[i / 2] >> 4)) * absmax;
        }
    });
}
WIDTHS(decode_nf4, NF4Args, decode_nf4, 8)
