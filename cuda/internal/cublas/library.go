//go:build cuda

package cublas

/*
#include "abi.h"

static int get_property(void *f, int property) {
	int value = 0;
	((blas_get_property *)f)(property, &value);
	return value;
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
)

// library holds the addresses of cuBLAS's functions.
type library struct {
	version driver.Version

	getProperty, create, destroy, setStream, setMathMode, statusString, gemm, gemmBatched, gemmEach unsafe.Pointer
}

var (
	loading sync.Mutex
	loaded  *library // set once: a process has room for one cuBLAS
)

// Load finds a cuBLAS of at least a version that the driver can run, and keeps it loaded.
func Load(oldest driver.Version) error {
	loading.Lock()
	defer loading.Unlock()
	if loaded != nil && loaded.version < oldest {
		return fmt.Errorf("cuBLAS %v or newer is needed, and %v was loaded for another GPU", oldest, loaded.version)
	}
	if loaded != nil {
		return nil
	}
	names := []string{"libcublas.so.13", "libcublas.so.12"}
	if cu.Version() < 13000 {
		names = names[1:]
	}
	var rejected string
	for _, path := range candidates(names) {
		var err error
		if loaded, err = open(path, oldest); err == nil {
			return nil
		}
		if !strings.HasPrefix(err.Error(), path+": cannot open shared object file") {
			rejected = cmp.Or(rejected, fmt.Sprintf(" (%v)", err))
		}
	}
	return fmt.Errorf("found no %s of cuBLAS %v or newer%s: activate an environment that has "+
		"PyTorch's nvidia-cublas package, or add the library's folder to LD_LIBRARY_PATH",
		strings.Join(names, " or "), oldest, rejected)
}

func open(path string, oldest driver.Version) (_ *library, err error) {
	file, err := driver.OpenLibrary(path)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			file.Close() // or the next copy would share this one's libcublasLt
		}
	}()
	var lib library
	for name, address := range map[string]*unsafe.Pointer{
		"cublasGetProperty":          &lib.getProperty,
		"cublasCreate_v2":            &lib.create,
		"cublasDestroy_v2":           &lib.destroy,
		"cublasSetStream_v2":         &lib.setStream,
		"cublasSetMathMode":          &lib.setMathMode,
		"cublasGetStatusString":      &lib.statusString,
		"cublasGemmEx":               &lib.gemm,
		"cublasGemmBatchedEx":        &lib.gemmEach,
		"cublasGemmStridedBatchedEx": &lib.gemmBatched,
	} {
		if *address = file.Function(name); *address == nil {
			return nil, fmt.Errorf("%s has no %s", path, name)
		}
	}
	major := C.get_property(lib.getProperty, C.BLAS_MAJOR_VERSION)
	minor := C.get_property(lib.getProperty, C.BLAS_MINOR_VERSION)
	if lib.version = driver.Version(1000*major + 10*minor); lib.version < oldest {
		return nil, fmt.Errorf("%s is %v", path, lib.version)
	}
	return &lib, nil
}
