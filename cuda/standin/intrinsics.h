// The host twin of ../kernels/intrinsics.cuh. The warp-wide instructions follow the
// fragment layouts in NVIDIA's PTX manual, element by element.
#pragma once

#include <cmath>
#include <cstring>

#include "standin.h"

#define DEVICE inline
#define OUT_OF_LINE inline

#define KERNEL(name, Args, threads)                                                                       \
    static void kernel_##name(const Args &args);                                                          \
    static standin::Registration registration_##name(                                                     \
        {#name, sizeof(Args), threads, [](const void *args) { kernel_##name(*(const Args *)args); }});    \
    static void kernel_##name(const Args &args)

struct Coordinate {
    unsigned x;
};
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;

template <class T> T read(const T *from) {
    standin::check_access(from, sizeof(T), alignof(T));
    return *from;
}

template <class T> void write(T *to, T value) {
    standin::check_access(to, sizeof(T), alignof(T));
    *to = value;
}

template <class T> T &shared() {
    static_assert(sizeof(T) <= 48 << 10, "static shared memory is limited to 48 KiB");
    static T storage;
    static uint64_t block;
    if (block != standin::blocks_run) memset((void *)&storage, 0xff, sizeof storage);
    block = standin::blocks_run;
    return storage;
}

inline void sync_block() { standin::wait_for_block(); }

inline uint32_t shuffle_xor(uint32_t value, int lanes) { return standin::meet_warp({value})[(threadIdx.x % 32) ^ lanes].word; }

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

inline int32_t truncate_to_int(float value) {
    if (value != value) return 0;
    return value >= 0x1p31f ? INT32_MAX : value <= -0x1p31f ? INT32_MIN : int32_t(value);
}

// Like the GPU's, these conversions give one NaN whatever the payload.
inline uint16_t to_bf16(float value) {
    uint32_t bits = as_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline uint16_t to_f16(float value) { return value != value ? 0x7fff : __builtin_bit_cast(uint16_t, _Float16(value)); }
inline float from_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

inline void copy_async(void *to, const void *from, bool present) {
    standin::check_access(from, present ? 16 : 0, 16);
    if (uintptr_t(to) % 16) standin::die("cp.async to a misaligned address");
    standin::start_copy(to, present ? from : nullptr);
}

inline void wait_copies() { standin::finish_copies(); }

template <bool transposed> void load_matrices(uint32_t (&to)[4], const uint16_t *row) {
    if (uintptr_t(row) % 16) standin::die("ldmatrix from a misaligned address");
    standin::Offer mine;
    mine.row = row;
    const standin::Offer *lanes = standin::meet_warp(mine);
    const unsigned group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](unsigned i) -> uint32_t {
            return transposed ? lanes[8 * matrix + i].row[group] : lanes[8 * matrix + group].row[i];
        };
        to[matrix] = element(first) | element(first + 1) << 16;
    }
}

template <bool bf16> void multiply_tiles(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    auto widen = [](uint32_t pair, int i) {
        uint16_t bits = pair >> (i % 2 * 16);
        return bf16 ? as_float(uint32_t(bits) << 16) : from_f16(bits);
    };
    standin::Offer mine;
    for (int i = 0; i < 8; i++) mine.factors.a[i] = widen(a[i / 2], i);
    for (int i = 0; i < 4; i++) mine.factors.b[i] = widen(i < 2 ? b0 : b1, i);
    const standin::Offer *lanes = standin::meet_warp(mine);
    for (int i = 0; i < 4; i++) {
        const unsigned row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            sum[i] += lanes[row % 8 * 4 + k % 8 / 2].factors.a[k / 8 * 4 + row / 8 * 2 + k % 2] *
                      lanes[column * 4 + k % 8 / 2].factors.b[k / 8 * 2 + k % 2];
        }
    }
}
