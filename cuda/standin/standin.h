// A test-only libcuda and libcublas for hosts without a GPU. It runs the committed PTX,
// as ./translate gives it, and is stricter than a GPU: work runs as late as the API allows,
// new memory is poisoned, and any misuse ends the process with a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

struct CUctx_st;
struct CUstream_st;

namespace standin {

constexpr int MAX_CARDS = 16;

[[noreturn]] void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

// driver.cpp

// Call is held for the length of an API call that needs a current context, and gives the GPU's number.
struct Call {
    explicit Call(const char *name);
    ~Call();
    const char *name;
    int card;
};

int card_of(const CUctx_st *context);

// setting reads a number from the environment. A list such as 75,90 gives each GPU its own, and the rest the last.
int setting(const char *variable, int otherwise, int card = 0);

// track counts a GPU's handles and allocations, which must all be gone when its context is.
void track(int card, const char *kind, int change);

// count_launch counts a kernel or a product, and returns whether the GPU has failed, as has_failed does.
bool count_launch(int card);
bool has_failed(int card);

// counting.cpp

// Counts has a twin in pipeline/calibrate/calls_test.go.
struct Counts {
    int64_t launches, syncs, bytes_up, bytes_down, bytes_from_peers, peak_bytes;
    // idle_nanoseconds runs from each wait for the GPU to its next launch.
    int64_t idle_nanoseconds;
};

// counts returns a GPU's counters, or null if work is to be run.
Counts *counts(int card);
void note_launch(int card);
void note_sync(int card);

// streams.cpp

// Late work waits until the host needs it. Early work runs as soon as its stream allows.
enum Timing { LATE, EARLY };

void enqueue(const Call &call, CUstream_st *stream, std::function<void()> work, Timing timing = LATE);

// memory.cpp

// PHANTOM is where the addresses begin that are handed out while calls are only counted.
constexpr uintptr_t PHANTOM = uintptr_t(1) << 60;

// work_on names the GPU whose work runs next. No GPU can reach another's memory.
void work_on(int card);

struct Range {
    uintptr_t start;
    size_t size;

    bool holds(uintptr_t address, size_t bytes) const { return address >= start && bytes <= size && address - start <= size - bytes; }
};

// usable_range is the only allocation that can hold an address for the running stream, or is empty.
Range usable_range(uintptr_t address);

constexpr char NOT_USABLE[] = "out of bounds, freed, not yet allocated, or another GPU's";

// check_access dies unless the bytes are aligned and lie in memory that the running stream may use.
void check_access(const void *address, size_t size, size_t alignment);

// grid.cpp

struct Kernel;

void run_grid(const Kernel &kernel, unsigned blocks, unsigned rows, unsigned threads, const void *args);

}  // namespace standin
