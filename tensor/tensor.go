package tensor

import (
	"fmt"
	"slices"
)

// Tensor is a strided array on a Device.
type Tensor struct {
	device  *Device
	storage *storage // nil once freed
	dtype   DType
	layout
	node *node // nil unless the tensor needs gradients

	scope *scope
	slot  int
}

// Device is where the tensor lives.
func (t *Tensor) Device() *Device { return t.device }

// DType is how the elements are stored.
func (t *Tensor) DType() DType { return t.dtype }

// Shape returns the length of each axis. A scalar has none.
func (t *Tensor) Shape() []int { return slices.Clone(t.shape) }

// Rank is the number of axes.
func (t *Tensor) Rank() int { return len(t.shape) }

// Dim is the length of one axis.
func (t *Tensor) Dim(axis int) int { return t.shape[t.axis("Dim", axis)] }

// Len is the number of elements.
func (t *Tensor) Len() int { return product(t.shape) }

// String gives the dtype and shape, as in "F32[2 3]".
func (t *Tensor) String() string { return fmt.Sprint(t.dtype.String(), t.shape) }

// Keep lets a tensor of the innermost scope outlive it, by moving it to the enclosing
// scope. A tensor that already outlives the innermost scope stays where it is.
func (t *Tensor) Keep() *Tensor {
	checkLive("Keep", t)
	if t.scope == t.device.scope && t.scope.parent != nil {
		t.moveTo(t.scope.parent)
	}
	return t
}

// KeepUntilFree lets a tensor outlive every scope. Only Free or the device's Close ends it.
func (t *Tensor) KeepUntilFree() *Tensor {
	checkLive("KeepUntilFree", t)
	outermost := t.device.scope
	for outermost.parent != nil {
		outermost = outermost.parent
	}
	return t.moveTo(outermost)
}

// KeepWith lets a tensor outlive any number of scopes, by moving it to the one that holds other.
func (t *Tensor) KeepWith(other *Tensor) *Tensor {
	checkLive("KeepWith", t, other)
	return t.moveTo(other.scope)
}

// Free ends the tensor's life before its scope does. That is always safe: storage goes
// back to the device once no view or tape needs it, and a freed or nil tensor is left alone.
func (t *Tensor) Free() {
	if t == nil || t.storage == nil {
		return
	}
	t.moveTo(nil)
	t.device.release(t.storage)
	t.node.release()
	t.storage, t.node = nil, nil
}

// Detach returns the same values as a constant, without copying them.
func (t *Tensor) Detach() *Tensor {
	checkLive("Detach", t)
	return t.view(t.layout)
}

func (d *Device) newTensor(s *storage, dtype DType, l layout) *Tensor {
	s.references++
	return (&Tensor{device: d, storage: s, dtype: dtype, layout: l}).moveTo(d.scope)
}

// view lays another layout over t's storage, unrecorded.
func (t *Tensor) view(l layout) *Tensor { return t.device.newTensor(t.storage, t.dtype, l) }

// writable reports whether t can be overwritten without any other tensor noticing.
func (t *Tensor) writable() bool {
	return t.storage.references == 1 && t.storage.size > 0 && t.contiguous()
}

// axis resolves an axis that may count from the end.
func (t *Tensor) axis(op string, axis int) int {
	if axis < -len(t.shape) || axis >= len(t.shape) {
		panic(shapeError(op, fmt.Sprintf("a tensor with an axis %d", axis), t.shape))
	}
	return (axis + len(t.shape)) % len(t.shape)
}

// wideType is the dtype that sums and statistics of this one are kept in.
func wideType(dtype DType) DType {
	if dtype == F64 {
		return F64
	}
	return F32
}

// wide spares a formula of several steps from rounding to 16 bits at each.
func (t *Tensor) wide() *Tensor { return t.Cast(wideType(t.dtype)) }
