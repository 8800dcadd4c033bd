// Decodes quant.Int4.
#include "decode.cuh"

// column_groups is null where groups are consecutive columns.
struct Int4Args {
    DecodeRun run;
    const uint8_t *codes, *zeros;
    const float *scales;
    const Word *column_groups;
    Index columns, row_bytes, group_size, groups;
};

template <int N> DEVICE void decode_int4(const Int4Args &args) {
    decode_run<N>(args.run, [&](float (&values)[N], Index element) {
        const Index row = element / args.columns, column = element - row * args.columns;
        const auto codes = read_vector<uint8_t, (N + 1) / 2>(args.codes, row * args.row_bytes + (column >> 1));
        const Index group =
            row * args.groups +
            (args.column_groups ? Index(read(args.column_groups + column)) : column / args.group_size);
        const int zero = read(args.zeros + group) & 15;
        const float scale = read(args.scales + group);
        UNROLLED(i, N) {
            bool high = N == 1 ? column & 1 : i & 1;
            values[i] = float((high ? codes.at[i / 2] >> 4 : codes.at[i / 2] & 15) - zero) * scale;
        }
    });
}
WIDTHS(decode_int4, Int4Args, decode_int4, 8)
