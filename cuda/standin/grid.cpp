// Runs a grid, one block at a time, with a fiber for each thread. A warp runs all the way to
// the next block barrier before another starts, so that a missing barrier gives wrong results.
#include <setjmp.h>
#include <ucontext.h>

#include <map>
#include <string>
#include <vector>

#include "intrinsics.h"

Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

uint64_t blocks_run;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10;

enum State { AT_WARP, AT_BLOCK, FINISHED };

struct Copy {
    void *to;
    const void *from;
};

struct Fiber {
    jmp_buf resume;
    char *stack;
    State state;
    std::vector<Copy> copies;
};

Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
const Kernel *running;
const void *running_args;

// Lanes write one set of offers while slower ones still read the other.
Offer offers[2][WARP];
unsigned rounds;

std::map<std::string, Kernel> &kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

// Unlike swapcontext, these jumps make no system call.
__attribute__((noinline)) void yield(State state) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.state = state;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        running->run(running_args);
        if (!fibers[threadIdx.x].copies.empty()) die("%s ends with copies in flight", running->name);
        yield(FINISHED);
    }
}

__attribute__((noinline)) void step(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    Fiber &fiber = fibers[threadIdx.x];
    if (fiber.stack) _longjmp(fiber.resume, 1);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fiber.stack = new char[STACK_BYTES];
    start.uc_stack.ss_size = STACK_BYTES;
    start.uc_link = nullptr;
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

State run_warp(unsigned first) {
    do {
        rounds++;
        for (unsigned thread = first; thread < first + WARP; thread++) {
            step(thread);
            if (fibers[thread].state != fibers[first].state) die("%s: a warp's lanes part ways at a collective", running->name);
        }
    } while (fibers[first].state == AT_WARP);
    return fibers[first].state;
}

void run_block() {
    const unsigned warps = blockDim.x / WARP;
    const bool backwards = ++blocks_run % 2;
    for (unsigned finished = 0; finished < warps;) {
        for (unsigned i = 0; i < warps; i++) finished += run_warp((backwards ? warps - 1 - i : i) * WARP) == FINISHED;
        if (finished % warps) die("%s: some warps end while others wait at a barrier", running->name);
    }
}

}  // namespace

Registration::Registration(const Kernel &kernel) { kernels().emplace(kernel.name, kernel); }

const Kernel *find_kernel(const char *name) {
    auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

void run_grid(const Kernel &kernel, unsigned blocks, unsigned threads, const void *args) {
    running = &kernel;
    running_args = args;
    gridDim.x = blocks;
    blockDim.x = threads;
    // Last block first: kernels must not count on any order.
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

void wait_for_block() { yield(AT_BLOCK); }

const Offer *meet_warp(const Offer &offer) {
    Offer *lanes = offers[rounds % 2];
    lanes[threadIdx.x % WARP] = offer;
    yield(AT_WARP);
    return lanes;
}

// The target is poisoned at once and filled at the wait, so that reading it in between shows.
void start_copy(void *to, const void *from) {
    memset(to, 0xff, 16);
    fibers[threadIdx.x].copies.push_back({to, from});
}

void finish_copies() {
    static const char zeros[16] = {};
    for (Copy copy : fibers[threadIdx.x].copies) memcpy(copy.to, copy.from ? copy.from : zeros, sizeof zeros);
    fibers[threadIdx.x].copies.clear();
}

}  // namespace standin
