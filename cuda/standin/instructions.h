// The templates from which translate/forms.go builds a module's instructions.
#pragma once

#include "warp.h"

namespace standin {

// to_register extends an integer by its sign, and gives F32 arithmetic the GPU's one NaN.
template <class T> auto to_register(T value) {
    if constexpr (__is_same(T, f32)) return value != value ? 0x7fffffff : as_bits(value);
    else if constexpr (sizeof(T) == 8) return __builtin_bit_cast(u64, value);
    else return u32(value);
}

template <class Result, class A, class B = void, class C = void, class D = void, class Function>
void lanewise(Warp &warp, Operands operands, Function function) {
    alignas(64) decltype(to_register(Result())) results[WARP];
    EACH_LANE(lane) {
        const A a = warp.get<A>(operands[1], lane);
        Result result;
        if constexpr (__is_same(B, void)) {
            result = function(a);
        } else if constexpr (__is_same(C, void)) {
            result = function(a, warp.get<B>(operands[2], lane));
        } else if constexpr (__is_same(D, void)) {
            result = function(a, warp.get<B>(operands[2], lane), warp.get<C>(operands[3], lane));
        } else {
            result = function(a, warp.get<B>(operands[2], lane), warp.get<C>(operands[3], lane), warp.get<D>(operands[4], lane));
        }
        results[lane] = to_register(result);
    }
    warp.set(operands[0], results);
}

inline void unpack(Warp &warp, Operands operands, int count, int bits) {
    u32 parts[4][WARP];
    for (int i = 0; i < count; i++) EACH_LANE(lane) parts[i][lane] = warp.get<u64>(operands[count], lane) >> i * bits;
    for (int i = 0; i < count; i++) warp.set(operands[i], parts[i]);
}

// loaded keeps a float's bits, and extends an integer to the widest register.
template <class T> auto loaded(const char *place) {
    if constexpr (__is_same(T, f32)) return *(const u32 *)place;
    else if constexpr (__is_same(T, f64)) return *(const u64 *)place;
    else return u64(*(const T *)place);
}

template <class T, int count> void load(Warp &warp, Operands operands, Space space) {
    char *places[WARP];
    locate(warp, warp.active, operands + count, space, count * sizeof(T), READ, places);
    for (int i = 0; i < count; i++) {
        alignas(64) decltype(loaded<T>(nullptr)) values[WARP];
        EACH_LANE_OF(lane, warp.active) values[lane] = loaded<T>(places[lane] + i * sizeof(T));
        warp.set(operands[i], values);
    }
}

template <class T, int count> void load_argument(Warp &warp, Operands operands) {
    const char *place = locate_argument(warp, operands + count, count * sizeof(T));
    for (int i = 0; i < count; i++) {
        alignas(64) decltype(loaded<T>(nullptr)) values[WARP];
        EACH_LANE(lane) values[lane] = loaded<T>(place + i * sizeof(T));
        warp.set(operands[i], values);
    }
}

template <class T, int count> void store(Warp &warp, Operands operands, Space space) {
    char *places[WARP];
    locate(warp, warp.active, operands, space, count * sizeof(T), WRITE, places);
    EACH_LANE_OF(lane, warp.active) {
        T values[count];
        for (int i = 0; i < count; i++) values[i] = warp.get<T>(operands[2 + i], lane);
        if (__builtin_memcmp(places[lane], values, sizeof values) == 0) continue;
        note_write(warp, lane, places[lane]);
        __builtin_memcpy(places[lane], values, sizeof values);
    }
}

template <class T> void update(Warp &warp, int target, Operands operands, Space space, T combine(T, T)) {
    char *places[WARP];
    locate(warp, warp.active, operands, space, sizeof(T), ATOMIC, places);
    u64 before[WARP];
    EACH_LANE_OF(lane, warp.active) {
        T &value = *(T *)places[lane];
        before[lane] = value;
        value = combine(value, warp.get<T>(operands[2], lane));
    }
    warp.set(target, before);
}

template <class T> void reduce(Warp &warp, Operands operands, T combine(T, T)) {
    if (!meet_members(warp, operands[2])) return;
    u32 results[WARP];
    EACH_LANE_OF(lane, warp.active) {
        T result = warp.get<T>(operands[1], lane);
        EACH_LANE_OF(other, warp.get<u32>(operands[2], lane) & ~(1u << lane)) {
            result = combine(result, warp.get<T>(operands[1], other));
        }
        results[lane] = result;
    }
    warp.set(operands[0], results);
}

}  // namespace standin
