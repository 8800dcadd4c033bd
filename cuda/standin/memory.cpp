// Device and pinned memory. An allocation can be used from its place in one stream to its free's place in another.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "standin.h"

using namespace standin;

namespace {

constexpr size_t ALIGNMENT = 256;

size_t card_bytes(int card) { return size_t(setting("STANDIN_MIB", 8192, card)) << 20; }

// room is what neither this process nor another holds.
size_t room(int card, size_t used) { return card_bytes(card) - (size_t(setting("STANDIN_TAKEN_MIB", 0, card)) << 20) - used; }

using Ranges = std::map<uintptr_t, size_t>;

Ranges usable[MAX_CARDS], pinned;
int working_card;
Range recent[8];  // of that GPU's usable memory, to spare kernels a search at every access
unsigned recent_count;

Range find(const Ranges &ranges, uintptr_t address) {
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return {};
    --after;
    return {after->first, after->second};
}

}  // namespace

// A pool's memory counts as used until its free has run.
struct CUmemPoolHandle_st {
    Ranges allocated;
    size_t used;
};

static std::map<int, CUmemPoolHandle_st> pools;

void standin::work_on(int card) {
    if (card != working_card) memset(recent, 0, sizeof recent);
    working_card = card;
}

Range standin::usable_range(uintptr_t address) {
    for (const Range &range : recent) {
        if (range.holds(address, 1)) return range;
    }
    return recent[recent_count++ % std::size(recent)] = find(usable[working_card], address);
}

void standin::check_access(const void *pointer, size_t size, size_t alignment) {
    const uintptr_t address = uintptr_t(pointer);
    if (address & (alignment - 1)) die("misaligned access to %zu bytes at %p", size, pointer);
    if (!usable_range(address).holds(address, size)) die("access to %zu bytes at %p: %s", size, pointer, NOT_USABLE);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = card_bytes(device);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    Call call(__func__);
    *total = card_bytes(call.card);
    *free = room(call.card, pools[call.card].used);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    Call call(__func__);
    *pool = &pools[device];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) { return CUDA_SUCCESS; }

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) { return CUDA_SUCCESS; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *result, size_t size, CUmemoryPool pool, CUstream stream) {
    Call call(__func__);
    if (pool != &pools[call.card]) die("allocation from another GPU's pool");
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    if (has_failed(call.card)) return CUDA_ERROR_LAUNCH_FAILED;
    if (size > room(call.card, pool->used)) return CUDA_ERROR_OUT_OF_MEMORY;
    if (Counts *counted = counts(call.card)) {
        static uintptr_t next = PHANTOM;
        pool->used += pool->allocated[*result = next] = size;
        next += (size / ALIGNMENT + 1) * ALIGNMENT;
        counted->peak_bytes = std::max<int64_t>(counted->peak_bytes, pool->used);
        return CUDA_SUCCESS;
    }
    void *memory = aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 1) * ALIGNMENT);
    pool->used += pool->allocated[*result = uintptr_t(memory)] = size;
    track(call.card, "device memory", 1);
    enqueue(call, stream, [=] {
        memset(memory, 0xff, size);  // NaN in every float type
        usable[working_card][uintptr_t(memory)] = size;
    });
    return CUDA_SUCCESS;
}

// Frees are early, so that one on the wrong stream overtakes the kernels that still need the memory.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    Call call(__func__);
    CUmemoryPool pool = &pools[call.card];
    const auto allocation = pool->allocated.extract(address);
    if (!allocation) die("free of memory that is not allocated on this GPU");
    if (address >= PHANTOM) {
        pool->used -= allocation.mapped();
        return CUDA_SUCCESS;
    }
    enqueue(call, stream, [=, card = call.card] {
        if (!usable[card].count(address)) die("a free is not ordered after its allocation");
        pool->used -= usable[card].extract(address).mapped();
        memset(recent, 0, sizeof recent);
        free((void *)address);
        track(card, "device memory", -1);
    }, EARLY);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    Call call(__func__);
    pinned[uintptr_t(*memory = malloc(size))] = size;
    track(call.card, "pinned memory", 1);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory) {
    Call call(__func__);
    if (!pinned.erase(uintptr_t(memory))) die("free of memory that is not pinned");
    free(memory);
    track(call.card, "pinned memory", -1);
    return CUDA_SUCCESS;
}

// The host's bytes are read when the copy runs, so reusing a staging slot too soon corrupts them.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    Call call(__func__);
    if (Counts *counted = counts(call.card)) counted->bytes_up += size;
    enqueue(call, stream, [=] {
        if (!find(pinned, uintptr_t(from)).holds(uintptr_t(from), size)) die("asynchronous copy from memory that is not pinned");
        check_access((void *)to, size, 1);
        memcpy((void *)to, from, size);
    });
    return CUDA_SUCCESS;
}

// This is on the default stream, which does not wait for non-blocking ones.
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    Call call(__func__);
    if (Counts *counted = counts(call.card)) {
        counted->bytes_down += size;
        memset(to, 0, size);
        return CUDA_SUCCESS;
    }
    work_on(call.card);
    check_access((void *)from, size, 1);
    memcpy(to, (void *)from, size);
    return CUDA_SUCCESS;
}

// The source's stream is not waited for, so its work must have been.
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size, CUstream stream) {
    Call call(__func__);
    if (card_of(to_context) != call.card) die("a copy between GPUs is queued on the wrong one");
    if (Counts *counted = counts(call.card); counted && from_context != to_context) counted->bytes_from_peers += size;
    enqueue(call, stream, [=, card = call.card, source = card_of(from_context)] {
        work_on(source);
        check_access((void *)from, size, 1);
        work_on(card);
        check_access((void *)to, size, 1);
        memcpy((void *)to, (void *)from, size);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    Call call(__func__);
    enqueue(call, stream, [=] {
        check_access((void *)to, count * sizeof value, sizeof value);
        std::fill_n((unsigned *)to, count, value);
    });
    return CUDA_SUCCESS;
}
