//go:build cuda

// Package driver loads the CUDA driver at run time, and holds the calls to it that gorgonia.org/cu lacks.
// Those need a current context.
package driver

/*
#include <cuda.h>

static CUresult launch(CUfunction kernel, unsigned blocks, unsigned rows, unsigned threads, CUstream stream,
                       void *args, size_t size) {
	void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, args, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
	return cuLaunchKernel(kernel, blocks, rows, 1, threads, 1, 1, 0, stream, NULL, extra);
}
*/
import "C"

import (
	"fmt"
	"unsafe"

	"gorgonia.org/cu"
)

// Error is a driver's status code.
type Error int

// The errors that callers tell apart.
const (
	ErrNoDevice    Error = C.CUDA_ERROR_NO_DEVICE
	ErrOutOfMemory Error = C.CUDA_ERROR_OUT_OF_MEMORY
)

func (e Error) Error() string {
	switch e {
	case C.CUDA_ERROR_STUB_LIBRARY:
		return "libcuda.so.1 is the toolkit's stub, not a driver" // the stub has no texts
	case C.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
		return "CUDA error 803: its library and its kernel module differ in version, as after an upgrade without a reboot"
	}
	var text *C.char // stays nil for a code that the driver does not know
	C.cuGetErrorString(C.CUresult(e), &text)
	return fmt.Sprintf("CUDA error %d: %s", int(e), C.GoString(text))
}

func status(code C.CUresult) error {
	if code == C.CUDA_SUCCESS {
		return nil
	}
	return Error(code)
}

// MemoryPoolsSupported is the attribute that says whether a GPU can have a Pool.
const MemoryPoolsSupported cu.DeviceAttribute = C.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED

// StreamHandle is the CUstream behind a stream.
func StreamHandle(stream cu.Stream) unsafe.Pointer { return unsafe.Pointer(stream.C()) }

func raw(stream cu.Stream) C.CUstream { return C.CUstream(StreamHandle(stream)) }

// Grid is the size of a launch: rows of blocks of threads.
type Grid struct{ Blocks, Rows, Threads int }

// Launch queues a kernel, given the bytes of its one parameter.
// The launcher of package cu passes only parameters of eight bytes.
func Launch(kernel cu.Function, grid Grid, stream cu.Stream, args []byte) error {
	handle := *(*C.CUfunction)(unsafe.Pointer(&kernel)) // its one field is unexported
	return status(C.launch(handle, C.uint(grid.Blocks), C.uint(grid.Rows), C.uint(grid.Threads), raw(stream),
		unsafe.Pointer(&args[0]), C.size_t(len(args))))
}

// AllocPinned returns page-locked host memory, which cu.MemFreeHost releases.
func AllocPinned(size int) ([]byte, error) {
	var memory unsafe.Pointer
	if err := status(C.cuMemHostAlloc(&memory, C.size_t(size), 0)); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(memory), size), nil
}

// Pool is a GPU's stream-ordered allocator, shared by the whole process.
type Pool struct{ handle C.CUmemoryPool }

// OpenPool returns a GPU's default pool, set to keep freed memory until Trim.
func OpenPool(device cu.Device) (Pool, error) {
	var handle C.CUmemoryPool
	if err := status(C.cuDeviceGetDefaultMemPool(&handle, C.CUdevice(device))); err != nil {
		return Pool{}, err
	}
	keep := ^C.cuuint64_t(0)
	code := C.cuMemPoolSetAttribute(handle, C.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, unsafe.Pointer(&keep))
	return Pool{handle}, status(code)
}

// Alloc returns memory for the stream's later work. Other streams must wait for this one first.
func (p Pool) Alloc(size int, stream cu.Stream) (cu.DevicePtr, error) {
	var address C.CUdeviceptr
	err := status(C.cuMemAllocFromPoolAsync(&address, C.size_t(size), p.handle, raw(stream)))
	return cu.DevicePtr(address), err
}

// Free gives memory back once the stream's earlier work is done.
func (p Pool) Free(address cu.DevicePtr, stream cu.Stream) error {
	return status(C.cuMemFreeAsync(C.CUdeviceptr(address), raw(stream)))
}

// Trim hands the pool's unused memory back to the GPU.
func (p Pool) Trim() error { return status(C.cuMemPoolTrimTo(p.handle, 0)) }
