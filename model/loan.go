package model

import (
	"cmp"
	"context"
	"sync"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/tensor"
)

// loan is a few of a stored model's weights, lent to its device. Layers that were built
// from a loan must not run if err is set.
type loan struct {
	model *Stored
	// ctx is that of the stream, for the experts that a block borrows as it runs.
	ctx context.Context
	err error

	weights  []*codec.Weight
	onDevice []interface{ Free() }
	reading  sync.WaitGroup
}

// lendInTurn builds and visits count things. Each is built from a loan of its own while the one
// before it is still held, so that disk reads and uploads overlap the arithmetic.
func lendInTurn[T any](ctx context.Context, count int, lender func(i int) *Stored, build func(i int, weights Weights) T, visit func(i int, built T) error) error {
	var current, next *loan
	defer func() {
		current.end()
		next.end()
	}()
	var built, upcoming T
	for i := -1; i < count; i++ {
		if err := ctx.Err(); err != nil {
			return err
		}
		current.end()
		current, built, next = next, upcoming, nil
		if i+1 < count {
			next = &loan{model: lender(i + 1), ctx: ctx}
			if upcoming = build(i+1, next); next.err != nil {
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
func (l *loan) Vector(p Parameter) *tensor.Tensor { return l.decode(l.take(p)) }

// Matrix implements Weights.
func (l *loan) Matrix(p Parameter) Layer {
	weight, dev := l.take(p), l.model.Device
	l.reading.Go(weight.Parts[0].Warm)
	if data, isDense := weight.Dense(); isDense {
		if weight.DType == tensor.F64 {
			return dense(l.decode(weight))
		}
		borrowed := dev.Borrow(data, weight.DType, weight.Shape...)
		l.onDevice = append(l.onDevice, borrowed)
		return dense(borrowed)
	}
	packed, err := weight.Packed()
	if err != nil {
		l.err = cmp.Or(l.err, err)
		return nil
	}
	borrowed := dev.BorrowPacked(packed)
	l.onDevice = append(l.onDevice, borrowed)
	return LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.LinearPacked(borrowed) })
}

func (l *loan) take(p Parameter) *codec.Weight {
	weight := l.model.weight(p.Name)
	l.weights = append(l.weights, weight)
	return weight
}

func (l *loan) decode(weight *codec.Weight) *tensor.Tensor {
	values, err := l.model.decode(weight)
	l.err = cmp.Or(l.err, err)
	l.onDevice = append(l.onDevice, values)
	return values
}

// end takes the weights off the device and out of resident memory. A nil loan has none.
func (l *loan) end() {
	if l == nil {
		return
	}
	l.reading.Wait()
	for _, held := range l.onDevice {
		held.Free()
	}
	for _, weight := range l.weights {
		weight.Release()
	}
}
