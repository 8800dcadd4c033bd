//go:build cuda

// Package cublas multiplies row-major matrices with whichever of cuBLAS 12 and 13 the host has.
// Every call needs the handle's context to be current.
package cublas

/*
#include <stdint.h>
#include "abi.h"

typedef struct {
	uintptr_t address;
	int op, type, pitch;
	long long stride;
} matrix;

static int create(void *f, void **handle) { return ((blas_create *)f)(handle); }
static int destroy(void *f, void *handle) { return ((blas_destroy *)f)(handle); }
static int set_stream(void *f, void *handle, void *stream) { return ((blas_set_stream *)f)(handle, stream); }
static int set_math_mode(void *f, void *handle, int mode) { return ((blas_set_math_mode *)f)(handle, mode); }
static const char *status_string(void *f, int status) { return ((blas_status_string *)f)(status); }

// Unless each is null, it is called, and the addresses are those of tables.
static int gemm(void *single, void *batched, void *each, void *handle, int batch, int m, int n, int k,
                matrix a, matrix b, float beta, matrix c, int compute) {
	const float alpha = 1;
	if (each) {
		return ((blas_gemm_each *)each)(handle, a.op, b.op, m, n, k, &alpha,
			(void *)a.address, a.type, a.pitch, (void *)b.address, b.type, b.pitch, &beta,
			(void *)c.address, c.type, c.pitch, batch, compute, BLAS_GEMM_DEFAULT);
	}
	if (batch == 1) {
		return ((blas_gemm *)single)(handle, a.op, b.op, m, n, k, &alpha,
			(void *)a.address, a.type, a.pitch, (void *)b.address, b.type, b.pitch, &beta,
			(void *)c.address, c.type, c.pitch, compute, BLAS_GEMM_DEFAULT);
	}
	return ((blas_gemm_batched *)batched)(handle, a.op, b.op, m, n, k, &alpha,
		(void *)a.address, a.type, a.pitch, a.stride, (void *)b.address, b.type, b.pitch, b.stride, &beta,
		(void *)c.address, c.type, c.pitch, c.stride, batch, compute, BLAS_GEMM_DEFAULT);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

// Handle queues products on one stream.
type Handle struct {
	lib    *library
	handle unsafe.Pointer
}

// Open returns a handle that keeps all its partial sums in F32. Load must have succeeded.
func Open(stream cu.Stream) (*Handle, error) {
	lib := loaded
	var handle unsafe.Pointer
	if err := lib.status(C.create(lib.create, &handle)); err != nil {
		return nil, err
	}
	h := &Handle{lib, handle}
	err := errors.Join(
		lib.status(C.set_stream(lib.setStream, handle, driver.StreamHandle(stream))),
		lib.status(C.set_math_mode(lib.setMathMode, handle, C.BLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)))
	if err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

// Close releases the handle.
func (h *Handle) Close() error { return h.lib.status(C.destroy(h.lib.destroy, h.handle)) }

func (l *library) status(code C.int) error {
	switch code {
	case 0:
		return nil
	case C.BLAS_STATUS_ALLOC_FAILED:
		return driver.ErrOutOfMemory
	}
	return fmt.Errorf("cuBLAS error %d: %s", code, C.GoString(C.status_string(l.statusString, code)))
}

// Matrix is a batch of matrices in device memory. Distances count elements.
type Matrix struct {
	Address cu.DevicePtr
	DType   tensor.DType
	// Transposed says that a column's elements are adjacent, not a row's.
	Transposed bool
	// Pitch is the distance between rows or, if Transposed, columns. Stride is that between matrices.
	Pitch, Stride int
}

var dataTypes = [...]C.int{tensor.F32: C.BLAS_R_32F, tensor.BF16: C.BLAS_R_16BF, tensor.F16: C.BLAS_R_16F}

func (m Matrix) c() C.matrix {
	op := C.int(C.BLAS_OP_N)
	if m.Transposed {
		op = C.BLAS_OP_T
	}
	return C.matrix{C.uintptr_t(m.Address), op, dataTypes[m.DType], C.int(m.Pitch), C.longlong(m.Stride)}
}

// Product is Result [M, N] = Left [M, K] x Right [K, N], Batch times. The operands share
// a dtype. Result has that or F32, and is not transposed.
type Product struct {
	Result, Left, Right Matrix
	Batch, M, N, K      int
	Options
}

// Options change how a product is made.
type Options struct {
	// Accumulate adds to Result, which is otherwise not read.
	Accumulate bool
	// InTF32 lets the tensor cores round F32 operands to F16's precision.
	InTF32 bool
}

// Multiply queues a product: by default on the tensor cores for 16-bit operands, and in true F32 for F32 ones.
func (h *Handle) Multiply(p Product) error { return h.multiply(p, false) }

func (h *Handle) multiply(p Product, isInTables bool) error {
	if longest := max(p.Batch, p.M, p.N, p.K, p.Result.Pitch, p.Left.Pitch, p.Right.Pitch); longest > math.MaxInt32 {
		return fmt.Errorf("cuBLAS cannot multiply along an axis of %d elements", longest)
	}
	compute := C.int(C.BLAS_COMPUTE_32F)
	if p.InTF32 {
		compute = C.BLAS_COMPUTE_32F_FAST_TF32
	} else if p.Left.DType == tensor.F32 {
		compute = C.BLAS_COMPUTE_32F_PEDANTIC // rules out TF32 and emulation
	}
	var beta C.float
	if p.Accumulate {
		beta = 1
	}
	var each unsafe.Pointer
	if isInTables {
		each = h.lib.gemmEach
	}
	// Being column-major, cuBLAS sees each matrix as its transpose, and Resultᵀ = Rightᵀ x Leftᵀ.
	return h.lib.status(C.gemm(h.lib.gemm, h.lib.gemmBatched, each, h.handle,
		C.int(p.Batch), C.int(p.N), C.int(p.M), C.int(p.K), p.Right.c(), p.Left.c(), beta, p.Result.c(), compute))
}
