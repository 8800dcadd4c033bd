//go:build cuda

package cublas

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
*/
import "C"

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"gorgonia.org/cu"
)

// library holds the addresses of cuBLAS's functions.
type library struct {
	create, destroy, setStream, setMathMode, statusString, gemm, gemmBatched unsafe.Pointer
}

// load opens the newest cuBLAS that the driver can run. It stays loaded.
var load = sync.OnceValues(func() (*library, error) {
	names := []string{"libcublas.so.13", "libcublas.so.12"}
	if cu.Version() < 13000 {
		names = names[1:]
	}
	runtime.LockOSThread() // dlerror is per thread
	defer runtime.UnlockOSThread()
	var causes []string
	for _, folder := range []string{"", "/usr/local/cuda/lib64/"} {
		for _, name := range names {
			path := C.CString(folder + name)
			handle := C.dlopen(path, C.RTLD_NOW|C.RTLD_LOCAL)
			C.free(unsafe.Pointer(path))
			if handle != nil {
				return bind(handle, name)
			}
			causes = append(causes, C.GoString(C.dlerror()))
		}
	}
	return nil, fmt.Errorf("cannot load cuBLAS; install it or add its folder to LD_LIBRARY_PATH (%s)",
		strings.Join(causes[:len(names)], "; "))
})

func bind(handle unsafe.Pointer, file string) (*library, error) {
	var lib library
	for name, address := range map[string]*unsafe.Pointer{
		"cublasCreate_v2":            &lib.create,
		"cublasDestroy_v2":           &lib.destroy,
		"cublasSetStream_v2":         &lib.setStream,
		"cublasSetMathMode":          &lib.setMathMode,
		"cublasGetStatusString":      &lib.statusString,
		"cublasGemmEx":               &lib.gemm,
		"cublasGemmStridedBatchedEx": &lib.gemmBatched,
	} {
		symbol := C.CString(name)
		*address = C.dlsym(handle, symbol)
		C.free(unsafe.Pointer(symbol))
		if *address == nil {
			return nil, fmt.Errorf("%s has no %s", file, name)
		}
	}
	return &lib, nil
}
