// A translated kernel, and the warps that run it. An instruction runs for all the active lanes of a warp at once.
#pragma once

#include "numbers.h"

namespace standin {

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;

#define EACH_LANE(lane) for (int lane = 0; lane < WARP; lane++)
#define EACH_LANE_OF(lane, mask) \
    for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

// Each state space has a window among the lowest addresses, where the host has nothing.
// Global memory is the host's own, so an address is the same in its space and as a generic one.
enum Window { GLOBAL, SHARED, LOCAL, PARAMETERS, CONSTANTS, WINDOWS };
constexpr u64 WINDOW_BYTES = 1 << 18;

enum SpecialRegister { DISCARD, THREAD, THREADS, BLOCK, BLOCKS, GRID_ROW, GRID_ROWS, LANE };

struct Warp;

// Operands are registers' numbers. An address is a register and an offset, and a label is a place in the code.
using Operands = const s32 *;

struct Instruction {
    void (*run)(Warp &, Operands);
    s32 line;   // in the PTX
    s32 guard;  // a predicate's register, negative if it must be false, or zero
    s32 operands[14];
};

// A literal has a register, which is filled at the launch.
struct Literal {
    s32 holder;
    u64 value;
};

struct Kernel {
    const char *name;
    unsigned max_threads;
    int start, registers;
    const Instruction *code;
    const Literal *literals;  // up to one without a holder
    const u8 *constants;
    size_t bytes[WINDOWS];
};

// Registration names the kernels, up to one without a name, of the PTX that has this FNV-1a digest.
struct Registration {
    Registration(u64 digest, const Kernel *kernels);
};

struct alignas(64) Lanes {
    u32 of[WARP];
};

struct Warp {
    const Kernel *kernel;
    int number;
    Lanes *low, *high;      // the halves of each register
    char *memory[WINDOWS];  // the lanes' local memories lie end to end

    // The lanes of `group` run together from `next`, and those that pass an instruction's guard are `active`.
    // The others wait at their `place`: the `ready` ones for their turn, the `blocked` ones for more lanes.
    u32 group, active, ready, blocked;
    int next, rejoin, place[WARP];
    bool at_barrier;

    template <class T> T get(int source, int lane) const {
        if constexpr (sizeof(T) == 8) return __builtin_bit_cast(T, u64(high[source].of[lane]) << 32 | low[source].of[lane]);
        else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, low[source].of[lane]);
        else return T(low[source].of[lane]);
    }

    // set writes the active lanes.
    void set(int target, const u32 (&values)[WARP]);
    void set(int target, const u64 (&values)[WARP]);
};

// grid.cpp

[[noreturn]] void fault(const Warp &warp, const char *format, ...) __attribute__((format(printf, 2, 3)));

void jump(Warp &warp, u32 lanes, int target);
void call(Warp &warp, int target, int return_to);
void return_from_call(Warp &warp, int return_to);
void leave(Warp &warp);

// meet holds the active lanes back until all of a warp are at this instruction, or all that a register
// names. It returns whether they are, and then they are all active.
bool meet(Warp &warp);
bool meet_members(Warp &warp, int members);
void wait_for_block(Warp &warp);

// access.cpp

// A Space is the windows that an instruction may reach. in_ is that of a generic address.
enum Space {
    in_global = 1 << GLOBAL | 1 << CONSTANTS,
    in_shared = 1 << SHARED,
    in_local = 1 << LOCAL,
    in_param = 1 << PARAMETERS | 1 << LOCAL,
    in_const = 1 << CONSTANTS,
    in_ = in_global | in_shared | in_local | in_param,
};

enum Use { READ, WRITE, ATOMIC };

// locate checks where each of some lanes points, and gives the host's addresses.
void locate(Warp &warp, u32 lanes, Operands address, Space space, size_t size, Use use, char *(&places)[WARP]);
const char *locate_argument(Warp &warp, Operands address, size_t size);

// note_write precedes a write that changes memory. order_lanes says that what lanes did so far is known to them all.
void note_write(Warp &warp, int lane, const char *place);
void order_lanes();

void start_copies(Warp &warp, Operands operands, int source_size);
void commit_copies(Warp &warp);
void finish_copies(Warp &warp, u32 groups_left);
bool has_copies(const Warp &warp);

// collectives.cpp

enum class Shuffle { up, down, bfly, idx };
enum class Vote { all, any, ballot };
enum class Half { f16, bf16 };

void shuffle(Warp &warp, int target, int in_range, Operands sources, Shuffle mode);
void vote(Warp &warp, Operands operands, Vote mode);
void load_matrices(Warp &warp, Operands operands, int count, bool transposed);
void multiply_tiles(Warp &warp, Operands operands, int depth, Half type);

}  // namespace standin
