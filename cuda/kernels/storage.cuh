// Loads and stores of any dtype. The dtype is an argument, not a template parameter: every
// thread takes the same branch, and the PTX stays small enough to compile at start-up.
//
// Each argument struct in this folder has a Go twin with the same fields in the same order.
#pragma once

#include "intrinsics.cuh"

using Index = int64_t;

// DType follows tensor.DType. Bits16 moves 16-bit floats without touching their NaNs.
enum DType : Index { F32, BF16, F16, F64, I32, Bool, Bits16 };

struct Array {
    char *data;
    DType type;
};

// Word is an element in a register: a float widened to F32, or else an integer.
using Word = uint32_t;

// MAX_RANK follows tensor.MaxRank.
constexpr int MAX_RANK = 6;

// THREADS is the block size of every kernel but flash attention.
constexpr int THREADS = 256;

// WIDTHS opens the scalar and the vector entry point of body<N>.
#define WIDTHS(name, Args, body, wide)                  \
    KERNEL(name##_1, Args, THREADS) { body<1>(args); }  \
    KERNEL(name##_##wide, Args, THREADS) { body<wide>(args); }

// MERGEABLE is KERNEL with a second entry point, name_each, in which each row of the grid takes one call from a table.
#define MERGEABLE(name, Args)                                                                            \
    DEVICE void name##_call(const Args &args);                                                           \
    KERNEL(name, Args, THREADS) { name##_call(args); }                                                   \
    extern "C" __global__ __launch_bounds__(THREADS) void name##_each(const Args *__restrict__ calls) {  \
        name##_call(calls[blockIdx.y]);                                                                  \
    }                                                                                                    \
    DEVICE void name##_call(const Args &args)

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// EACH_ITEM shares out [0, count) among the threads of a grid of any size.
#define EACH_ITEM(i, count) \
    for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += Index(gridDim.x) * blockDim.x)

// EACH_BLOCK shares out [0, count) among the blocks of a grid of any size.
#define EACH_BLOCK(i, count) for (Index i = blockIdx.x; i < (count); i += gridDim.x)

// Vector is N elements, aligned so that they move in the widest accesses.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
};

template <class T, int N> DEVICE Vector<T, N> read_vector(const void *data, Index first) {
    return read(reinterpret_cast<const Vector<T, N> *>(static_cast<const T *>(data) + first));
}

template <class T, int N, class Widen> DEVICE void load_as(Word (&to)[N], Array from, Index first, Widen widen) {
    Vector<T, N> stored = read_vector<T, N>(from.data, first);
    UNROLLED(i, N) to[i] = widen(stored.at[i]);
}

template <class T, int N, class Narrow>
DEVICE void store_as(Array to, Index first, const Word (&from)[N], Narrow narrow) {
    Vector<T, N> stored;
    UNROLLED(i, N) stored.at[i] = T(narrow(from[i]));
    write(reinterpret_cast<Vector<T, N> *>(reinterpret_cast<T *>(to.data) + first), stored);
}

DEVICE float from_bf16(uint16_t bits) { return as_float(Word(bits) << 16); }

template <int N> DEVICE void load(float (&to)[N], Array from, Index first) {
    if (from.type == F32) {
        Vector<float, N> stored = read_vector<float, N>(from.data, first);
        UNROLLED(i, N) to[i] = stored.at[i];
    } else {
        Vector<uint16_t, N> stored = read_vector<uint16_t, N>(from.data, first);
        UNROLLED(i, N) to[i] = from.type == BF16 ? from_bf16(stored.at[i]) : from_f16(stored.at[i]);
    }
}

template <int N> DEVICE void load(Word (&to)[N], Array from, Index first) {
    auto same = [](Word word) { return word; };
    if (from.type == F32 || from.type == I32) load_as<Word>(to, from, first, same);
    else if (from.type == BF16) load_as<uint16_t>(to, from, first, [](uint16_t x) { return as_bits(from_bf16(x)); });
    else if (from.type == F16) load_as<uint16_t>(to, from, first, [](uint16_t x) { return as_bits(from_f16(x)); });
    else if (from.type == Bits16) load_as<uint16_t>(to, from, first, same);
    else load_as<uint8_t>(to, from, first, same);
}

template <int N> DEVICE void store(Array to, Index first, const float (&from)[N]) {
    Word words[N];
    UNROLLED(i, N) words[i] = as_bits(from[i]);
    if (to.type == BF16) store_as<uint16_t>(to, first, words, [](Word x) { return to_bf16(as_float(x)); });
    else if (to.type == F16) store_as<uint16_t>(to, first, words, [](Word x) { return to_f16(as_float(x)); });
    else store_as<Word>(to, first, words, [](Word x) { return x; });
}

template <int N> DEVICE void store(Array to, Index first, const Word (&from)[N]) {
    auto same = [](Word word) { return word; };
    if (to.type == Bits16) {
        store_as<uint16_t>(to, first, from, same);
    } else if (to.type == Bool) {
        store_as<uint8_t>(to, first, from, same);
    } else {
        float values[N];
        UNROLLED(i, N) values[i] = as_float(from[i]);
        store(to, first, values);
    }
}

DEVICE float load_float(Array from, Index at) {
    float value[1];
    load(value, from, at);
    return value[0];
}

DEVICE void store_float(Array to, Index at, float value) {
    float values[1] = {value};
    store(to, at, values);
}

DEVICE bool is_nan(float x) { return x != x; }

// exp_base is what a softmax subtracts from its inputs: their maximum, unless that is infinite.
DEVICE float exp_base(float largest) { return fabsf(largest) == INFINITY ? 0.0f : largest; }
