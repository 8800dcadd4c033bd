// What the kernels ask of the GPU beyond C++ and <math.h>.
#pragma once

#include <math.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__

// KERNEL opens an entry point that runs in blocks of at most `threads` and takes one struct.
#define KERNEL(name, Args, threads) extern "C" __global__ __launch_bounds__(threads) void name(const Args args)

// read and write mark the accesses to global memory.
template <class T> DEVICE T read(const T *from) { return *from; }
template <class T> DEVICE void write(T *to, T value) { *to = value; }

// shared is the block's one T in shared memory, of undefined content.
template <class T> DEVICE T &shared() {
    __shared__ T storage;
    return storage;
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE uint32_t shuffle_xor(uint32_t value, int lanes) { return __shfl_xor_sync(0xffffffffu, value, lanes); }

DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }

// truncate_to_int saturates, and turns NaN into zero.
DEVICE int32_t truncate_to_int(float value) { return __float2int_rz(value); }

DEVICE uint16_t to_bf16(float value) {
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE uint16_t to_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float from_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint32_t shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// copy_async starts to copy 16 aligned bytes to shared memory, or zeros if `present` is false.
DEVICE void copy_async(void *to, const void *from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
}

// wait_copies waits for this thread's copies. Other threads see them after sync_block.
DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// load_matrices reads four 8x8 matrices from shared memory. Lane 8i+r points at row r of matrix i.
template <bool transposed> DEVICE void load_matrices(uint32_t (&to)[4], const uint16_t *row) {
#define LDMATRIX(layout)                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [%4];"   \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
                 : "r"(shared_address(row))                                                  \
                 : "memory")
    if constexpr (transposed) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
}

// multiply_tiles adds A (16x16) times B (16x8) to the warp's F32 tile, on the tensor cores.
template <bool bf16> DEVICE void multiply_tiles(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(type)                                                                            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "              \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                     \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (bf16) MMA("bf16");
    else MMA("f16");
#undef MMA
}
