// PTX's types, and the arithmetic of one lane. Every translated module includes this, so it includes little.
#pragma once

#include <cstddef>
#include <cstdint>

namespace standin {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;
using pred = u32;

inline f32 as_float(u32 bits) { return __builtin_bit_cast(f32, bits); }
inline u32 as_bits(f32 value) { return __builtin_bit_cast(u32, value); }

// Like the GPU's, these conversions give one NaN whatever the payload.
inline u16 to_bf16(f32 value) {
    const u32 bits = as_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u16 to_f16(f32 value) { return value != value ? 0x7fff : __builtin_bit_cast(u16, _Float16(value)); }
inline f32 from_bf16(u16 bits) { return as_float(u32(bits) << 16); }
inline f32 from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

template <class T> T high_product(T a, T b) { return (unsigned __int128)a * (unsigned __int128)b >> 8 * sizeof a; }

// A GPU does not trap on a division, and idle lanes divide whatever they hold.
template <class T> T quotient(T a, T b) { return b == 0 ? -1 : T(-1) < 0 && b == T(-1) ? -a : a / b; }

inline u32 bit_length(u64 bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }

template <class T> T reversed(T bits) {
    T result = 0;
    for (size_t i = 0; i < 8 * sizeof bits; i++) result = result << 1 | (bits >> i & 1);
    return result;
}

// A signed field is extended by its top bit.
template <class T> T extract_bits(T from, u32 first, u32 count) {
    if (count == 0) return 0;
    const __int128 field = __int128(from) >> (first < 64 ? first : 64);
    const u32 above = count < 64 ? 64 - count : 0;
    return T(-1) < 0 ? s64(u64(field) << above) >> above : u64(field) << above >> above;
}

template <class T> T insert_bits(T field, T into, u32 first, u32 count) {
    if (first >= 64) return into;
    const u64 mask = (count < 64 ? (u64(1) << count) - 1 : ~u64(0)) << first;
    return (into & ~mask) | (u64(field) << first & mask);
}

// Each nibble of the choices picks a byte or, with its top bit, that byte's sign.
inline u32 permute_bytes(u64 bytes, u32 choices) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        const s8 byte = bytes >> 8 * (choices & 7);
        result |= u32(u8(choices & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
}

inline u32 look_up_bits(u32 a, u32 b, u32 c, u8 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++) {
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
}

template <class T> T combine_add(T a, T b) { return a + b; }
template <class T> T combine_min(T a, T b) { return a < b ? a : b; }
template <class T> T combine_max(T a, T b) { return a > b ? a : b; }
template <class T> T combine_and(T a, T b) { return a & b; }
template <class T> T combine_or(T a, T b) { return a | b; }
template <class T> T combine_xor(T a, T b) { return a ^ b; }

inline f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
inline f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }

// precedes is <, with -0 before +0.
template <class T> bool precedes(T a, T b) { return a < b || (a == b && __builtin_signbit(a)); }

// approximate cuts a result off at F32's precision without rounding, so that no test can count on its last bit.
inline f64 approximate(f64 exact) { return __builtin_bit_cast(f64, __builtin_bit_cast(u64, exact) >> 29 << 29); }

inline f64 rni(f64 value) { return __builtin_roundeven(value); }
inline f64 rzi(f64 value) { return __builtin_trunc(value); }
inline f64 rmi(f64 value) { return __builtin_floor(value); }
inline f64 rpi(f64 value) { return __builtin_ceil(value); }

// saturate turns NaN into zero. A long double holds every 64-bit integer.
template <class T> T saturate(long double value) {
    constexpr T least = T(-1) < 0 ? T(u64(1) << (8 * sizeof(T) - 1)) : 0, most = ~least;
    return value != value ? 0 : value <= least ? least : value >= most ? most : T(value);
}

// FloatMode changes the host's rounding, or flushes its subnormal numbers, for as long as it lives.
class FloatMode {
  public:
    enum Bits : u32 { rm = 0x2000, rp = 0x4000, rz = 0x6000, ftz = 0x8040 };  // of x86's MXCSR
    explicit FloatMode(Bits bits);
    ~FloatMode();

  private:
    u32 before;
};

}  // namespace standin
