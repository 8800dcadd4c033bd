// Package cuda is the tensor back end for NVIDIA GPUs of compute capability 8.0 and up.
//
// It is empty without the build tag cuda, because compiling it needs cuda.h. The driver and cuBLAS
// are loaded when a GPU is first asked for. Matrix products go to cuBLAS; the other kernels are in
// kernels/*.cu, and the driver compiles their committed PTX when a GPU is opened.
//
// Count and Describe list the GPUs, and Open returns one as a tensor.Backend. A Context keeps
// a GPU open for one back end after another.
package cuda
