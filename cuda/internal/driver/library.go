//go:build cuda

package driver

/*
#cgo LDFLAGS: -ldl
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

void bind_driver(void *library);
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

// ErrNotInstalled is wrapped by the error of Init if the driver's library cannot be loaded.
var ErrNotInstalled = errors.New("the NVIDIA driver cannot be loaded")

// Init loads and starts the driver, once. It must succeed before any other call, to package cu too.
var Init = sync.OnceValue(func() error {
	library, err := OpenLibrary("libcuda.so.1")
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNotInstalled, err)
	}
	C.bind_driver(library.handle)
	return status(C.cuInit(0))
})

// Version is a version of CUDA or cuBLAS, as the driver writes it: 12080 for 12.8.
type Version int

func (v Version) String() string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }

// Library is a shared library that was loaded at run time.
type Library struct{ handle unsafe.Pointer }

// OpenLibrary loads a library by its path, or by its name from wherever the system keeps libraries.
func OpenLibrary(path string) (Library, error) {
	runtime.LockOSThread() // dlerror is per thread
	defer runtime.UnlockOSThread()
	text := C.CString(path)
	defer C.free(unsafe.Pointer(text))
	handle := C.dlopen(text, C.RTLD_NOW|C.RTLD_LOCAL)
	if handle == nil {
		return Library{}, errors.New(C.GoString(C.dlerror()))
	}
	return Library{handle}, nil
}

// Function returns a function's address, or nil if the library has none of that name.
func (l Library) Function(name string) unsafe.Pointer {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.dlsym(l.handle, text)
}

// Close unloads the library.
func (l Library) Close() { C.dlclose(l.handle) }
