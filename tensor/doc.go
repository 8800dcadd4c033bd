// Package tensor is a small tensor library with reverse-mode gradients, written
// once over a Backend that supplies memory and kernels.
//
// A Device holds one job's tensors and settings. Tensors are immutable values: an op
// returns a new tensor, which may share storage with its input. Negative axes count
// from the end, and no axis has length zero.
//
// Ops return no error. Misuse and device faults panic with an *Error, and
// Device.Scope turns that into an ordinary error. A scope also frees the tensors made
// inside it, except those marked with Keep; nothing is left to the garbage collector.
//
// A float tensor is a constant, a variable (see Tensor.Variable) or the result of an
// op. An op is recorded when recording is on and an input needs gradients, and
// Tensor.Backward plays the record in reverse.
package tensor
