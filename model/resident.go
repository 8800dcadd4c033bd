package model

import (
	"cmp"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// ExpertRoom is how many bytes of a block's routed experts stay on a device once they are loaded: a quarter of a
// GPU's memory. The CPU keeps none, since it reads them in place.
func ExpertRoom(dev *tensor.Device) int64 { return dev.Capacity() / 4 }

// LoadExperts implements parts.ExpertLoader.
func (l *loadedWeights) LoadExperts(count int, build func(int, Weights) *parts.MLP, visit func(int, *parts.MLP)) error {
	buildOne := func(i int, passing *loadedWeights) *parts.MLP {
		expert := build(i, expertWeights{passing, l})
		passing.err = cmp.Or(passing.err, l.err)
		return expert
	}
	return loadInTurn(l.ctx, count, func(int) *Stored { return l.model }, buildOne, func(i int, expert *parts.MLP) error {
		visit(i, expert)
		return nil
	})
}

// expertWeights loads an expert's weights for as long as its block lasts or, once the room is full, for one visit.
type expertWeights struct {
	*loadedWeights
	block *loadedWeights
}

// Matrix implements Weights.
func (e expertWeights) Matrix(p Parameter) Layer { return loadOnce(e, p, (*loadedWeights).Matrix) }

// Vector implements Weights.
func (e expertWeights) Vector(p Parameter) *tensor.Tensor {
	return loadOnce(e, p, (*loadedWeights).Vector)
}

func loadOnce[T any](e expertWeights, p Parameter, load func(*loadedWeights, Parameter) T) T {
	block := e.block
	if loaded, isResident := block.resident[p.Name].(T); isResident {
		return loaded
	}
	// A packed weight counts as a dense one, which it becomes on a GPU that has no kernel for its format.
	weight := block.model.weight(p.Name)
	size := int64(weight.Elements() * weight.DType.Size())
	if block.residentBytes+size > ExpertRoom(block.model.Device) {
		return load(e.loadedWeights, p)
	}
	loaded := load(block, p)
	block.resident[p.Name] = loaded
	block.residentBytes += size
	return loaded
}
