package model

import (
	"cmp"
	"context"
	"sync"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/tensor"
)

// loadedWeights holds a few of a stored model's weights on its device. Layers that were built
// from it must not run if err is set.
type loadedWeights struct {
	model *Stored
	// ctx is that of the stream, for the experts that a block loads as it runs.
	ctx context.Context
	err error

	weights  []*codec.Weight
	onDevice []interface{ Free() }
	reading  sync.WaitGroup

	// resident, unless nil, takes the weights that it has room for. experts is the same for a block's experts alone.
	resident, experts *resident
}

// loadInTurn builds and visits count blocks or experts. It loads each one before it visits the previous one,
// so that disk reads and uploads overlap the arithmetic.
func loadInTurn[T any](
	ctx context.Context, count int, modelOf func(i int) *Stored,
	build func(i int, weights *loadedWeights) T, visit func(i int, built T) error,
) error {
	var current, next *loadedWeights
	defer func() {
		current.free()
		next.free()
	}()
	var built, upcoming T
	for i := -1; i < count; i++ {
		if err := ctx.Err(); err != nil {
			return err
		}
		current.free()
		current, built, next = next, upcoming, nil
		if i+1 < count {
			next = &loadedWeights{model: modelOf(i + 1), ctx: ctx}
			upcoming = build(i+1, next)
			if next.err != nil {
				return next.err
			}
		}
		if i >= 0 {
			if err := visit(i, built); err != nil {
				return err
			}
		}
	}
	return nil
}

// Vector implements Weights.
func (l *loadedWeights) Vector(p Parameter) *tensor.Tensor {
	if vector, isResident := loadOnce(l.resident, p.Name, (*loadedWeights).vector); isResident {
		return vector
	}
	return l.vector(p.Name)
}

// Matrix implements Weights.
func (l *loadedWeights) Matrix(p Parameter) Layer {
	if m, isResident := loadOnce(l.resident, p.Name, (*loadedWeights).matrix); isResident {
		return m
	}
	return l.matrix(p.Name)
}

// matrix is a linear layer's weight on a device, in one of two forms.
type matrix struct {
	dense  *tensor.Tensor
	packed *tensor.PackedWeight
}

func (m matrix) Forward(x *tensor.Tensor) *tensor.Tensor {
	if m.packed != nil {
		return x.LinearPacked(m.packed)
	}
	return x.Linear(m.dense)
}

func (l *loadedWeights) vector(name string) *tensor.Tensor { return l.decode(l.take(name)) }

func (l *loadedWeights) matrix(name string) matrix {
	weight, dev := l.take(name), l.model.Device
	l.reading.Go(func() { paging.Warm(weight.Parts[0].View()) })
	if data, shape, first, isTransposed := weight.DenseColumns(); isTransposed {
		columns := l.hold(l.hold(dev.Borrow(data, weight.DType, shape...)).Narrow(1, first, weight.Shape[0]))
		return matrix{dense: l.hold(columns.Transpose(0, 1))}
	}
	if data, isDense := weight.Dense(); isDense && weight.DType != tensor.F64 {
		return matrix{dense: l.hold(dev.Borrow(data, weight.DType, weight.Shape...))}
	}
	if !weight.IsPacked() {
		return matrix{dense: l.decode(weight)}
	}
	packed, err := weight.Packed()
	if err != nil {
		l.err = cmp.Or(l.err, err)
		return matrix{}
	}
	borrowed := dev.BorrowPacked(packed).KeepUntilFree()
	l.onDevice = append(l.onDevice, borrowed)
	return matrix{packed: borrowed}
}

func (l *loadedWeights) take(name string) *codec.Weight {
	weight := l.model.weight(name)
	beginReading(weight)
	l.weights = append(l.weights, weight)
	return weight
}

func (l *loadedWeights) decode(weight *codec.Weight) *tensor.Tensor {
	values, err := l.model.decode(weight)
	if err != nil {
		l.err = cmp.Or(l.err, err)
		return nil
	}
	return l.hold(values)
}

// hold keeps a tensor until free, whatever scope it was loaded in.
func (l *loadedWeights) hold(t *tensor.Tensor) *tensor.Tensor {
	l.onDevice = append(l.onDevice, t.KeepUntilFree())
	return t
}

// free takes the weights off the device and out of resident memory. l may be nil.
func (l *loadedWeights) free() {
	if l == nil {
		return
	}
	l.experts.free()
	l.reading.Wait()
	for _, held := range l.onDevice {
		held.Free()
	}
	for _, weight := range l.weights {
		endReading(weight)
	}
}
