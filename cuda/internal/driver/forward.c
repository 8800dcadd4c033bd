//go:build cuda

// A program that links libcuda.so.1 cannot start on a host without it. So this file defines the driver's
// functions itself, each as a jump through a pointer, and bind_driver aims those at the loaded library.
#include <cuda.h>
#include <dlfcn.h>

#include "functions.h"

// A jump leaves the arguments where they are, whatever their types.
#if defined(__x86_64__)
#define JUMP(pointer) "jmp *" pointer "(%rip)"
#elif defined(__aarch64__)
#define JUMP(pointer) "adrp x16, " pointer "\n ldr x16, [x16, :lo12:" pointer "]\n br x16"
#else
#error "the CUDA back end is for x86-64 and arm64"
#endif

// The symbols are hidden, so that cuBLAS and the driver never take them for the driver's own.
#define FORWARD(name, initially) \
	__attribute__((used, visibility("hidden"))) void *target_##name = initially; \
	__asm__(".pushsection .text\n .balign 4\n .globl " #name "\n .hidden " #name "\n .type " #name ", %function\n" \
	        #name ": " JUMP("target_" #name) "\n .popsection");
#define AIM(name) aim(&target_##name, library, #name);

// Passing a name on expands the macros of cuda.h, which turn cuMemAlloc into cuMemAlloc_v2.
#define DEFINE(name) FORWARD(name, unavailable)
#define BIND(name) AIM(name)

static CUresult unavailable(void) { return CUDA_ERROR_NOT_INITIALIZED; }

// The init function of package cu calls cuInit, and ends the process if that fails.
static CUresult postponed(void) { return CUDA_SUCCESS; }

FORWARD(cuInit, postponed)
DRIVER_FUNCTIONS(DEFINE)

static void aim(void **target, void *library, const char *name) {
	void *function = dlsym(library, name);
	*target = function ? function : (void *)unavailable;
}

void bind_driver(void *library) {
	BIND(cuInit)
	DRIVER_FUNCTIONS(BIND)
}
