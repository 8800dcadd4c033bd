// GPUs, contexts, modules and launches. There is no GPU if CUDA_VISIBLE_DEVICES is empty. A test may set these at any time:
//
//   STANDIN_CARDS=4     There are four GPUs, and not two.
//   STANDIN_FAIL=1:500  GPU 1 takes 500 more kernels and products. From the next one on, its launches,
//                               allocations and waits fail, until the variable changes.
//
// The variables that `setting` reads describe the driver and the GPUs.
#include <cuda.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "standin.h"
#include "warp.h"

using namespace standin;

struct CUctx_st {
    int card, retained;
    std::map<std::string, int> held;
};

struct CUfunc_st {
    const Kernel *kernel;
    int card;
};

struct CUmod_st {
    const Kernel *kernels;
    int card;
    std::map<std::string, CUfunc_st> functions;
};

namespace {

std::mutex lock;  // one for everything: kernels run inside the calls that wait for them
bool initialized;
CUctx_st contexts[MAX_CARDS];
thread_local CUcontext current;

// translations are the modules that the stand-in was built with, by the digest of their PTX.
std::map<uint64_t, const Kernel *> &translations() {
    static std::map<uint64_t, const Kernel *> all;
    return all;
}

uint64_t fnv1a(const char *text) {
    uint64_t digest = 0xcbf29ce484222325;
    while (*text) digest = (digest ^ uint8_t(*text++)) * 0x100000001b3;
    return digest;
}

int count_cards() {
    const char *setting = getenv("STANDIN_CARDS");
    const int count = setting ? atoi(setting) : 2;
    if (count < 1 || count > MAX_CARDS) die("STANDIN_CARDS must be 1 to %d", MAX_CARDS);
    return count;
}

struct Failure {
    std::string setting;
    int card = -1;
    long launches_left = 0;
};

Failure &planned_failure() {
    static Failure failure;
    const char *setting = getenv("STANDIN_FAIL");
    if (!setting) setting = "";
    if (failure.setting == setting) return failure;
    failure = {setting};
    if (*setting && sscanf(setting, "%d:%ld", &failure.card, &failure.launches_left) != 2) {
        die("STANDIN_FAIL must be ORDINAL:LAUNCHES");
    }
    return failure;
}

CUresult check_card(int card) {
    if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return card >= 0 && card < count_cards() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

void standin::die(const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("stand-in driver: ", stderr);
    vfprintf(stderr, format, args);
    fputs("\n", stderr);
    _Exit(70);
}

Registration::Registration(uint64_t digest, const Kernel *kernels) { translations()[digest] = kernels; }

Call::Call(const char *name) : name(name) {
    lock.lock();
    if (!current || !current->retained) die("%s without a current context", name);
    card = current->card;
}

Call::~Call() { lock.unlock(); }

int standin::card_of(const CUctx_st *context) { return context->card; }

void standin::track(int card, const char *kind, int change) { contexts[card].held[kind] += change; }

int standin::setting(const char *variable, int otherwise, int card) {
    const char *value = getenv(variable);
    if (!value) return otherwise;
    for (; card > 0 && strchr(value, ','); card--) value = strchr(value, ',') + 1;
    return atoi(value);
}

bool standin::count_launch(int card) {
    note_launch(card);
    if (Failure &failure = planned_failure(); failure.card == card) failure.launches_left--;
    return has_failed(card);
}

bool standin::has_failed(int card) {
    const Failure &failure = planned_failure();
    return failure.card == card && failure.launches_left < 0;
}

CUresult cuInit(unsigned flags) {
    if (int error = setting("STANDIN_INIT_ERROR", 0)) return CUresult(error);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    initialized = !visible || *visible;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("STANDIN_DRIVER_VERSION", 12000);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in";
    if (error == CUDA_ERROR_LAUNCH_FAILED) *text = "unspecified launch failure";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = count_cards();
    return check_card(0);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return check_card(ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "stand-in driver, no GPU");
    return check_card(device);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    const int capability = setting("STANDIN_CAPABILITY", 80, device);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) *value = setting("STANDIN_POOLS", 1, device);
    else die("attribute %d is not modelled", attribute);
    return check_card(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (CUresult error = check_card(device)) return error;
    if (int error = setting("STANDIN_CONTEXT_ERROR", 0, device)) return CUresult(error);
    std::lock_guard<std::mutex> guard(lock);
    *context = &contexts[device];
    (*context)->card = device;
    (*context)->retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    std::lock_guard<std::mutex> guard(lock);
    CUctx_st &context = contexts[device];
    if (--context.retained < 0) die("a context is released too often");
    if (context.retained > 0) return CUDA_SUCCESS;
    for (const auto &[kind, count] : context.held) {
        if (count) die("leak: %d of kind '%s' outlive their context", count, kind.c_str());
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    Call call(__func__);
    if (!strstr((const char *)image, ".version 8.0\n.target sm_80")) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    const Kernel *kernels = translations()[fnv1a((const char *)image)];
    if (!kernels) die("it was built from other PTX than this program: run make cuda-standin");
    *module = new CUmod_st{kernels, call.card, {}};
    track(call.card, "module", 1);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    Call call(__func__);
    track(module->card, "module", -1);
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    Call call(__func__);
    const Kernel *kernel = module->kernels;
    while (kernel->name && strcmp(kernel->name, name) != 0) kernel++;
    if (!kernel->name) return CUDA_ERROR_NOT_FOUND;
    *function = &(module->functions[name] = {kernel, module->card});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned grid_z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **params, void **extra) {
    Call call(__func__);
    const Kernel &kernel = *function->kernel;
    if (function->card != call.card) die("%s belongs to another GPU", kernel.name);
    if (grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || params || !extra ||
        extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END) {
        die("%s: this form of launch is not modelled", kernel.name);
    }
    if (blocks < 1 || blocks > INT32_MAX || rows < 1 || rows > 65535 || threads < 32 || threads % 32 || threads > kernel.max_threads) {
        die("%s cannot run in %u x %u blocks of %u", kernel.name, blocks, rows, threads);
    }
    const size_t size = *(size_t *)extra[3], wanted = kernel.bytes[PARAMETERS];
    if (size != wanted || size > 4096) die("%s takes %zu bytes of arguments, not %zu", kernel.name, wanted, size);
    if (count_launch(call.card)) return CUDA_ERROR_LAUNCH_FAILED;
    std::vector<char> args((char *)extra[1], (char *)extra[1] + size);
    enqueue(call, stream, [=, &kernel] { run_grid(kernel, blocks, rows, threads, args.data()); });
    return CUDA_SUCCESS;
}
