package round

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// These methods are collectives. They add up what the members of a group have observed of the same input or layer.

// AllReduce leaves every member with the statistics of all.
func (m *Statistics) AllReduce() { m.combine(m.hessian.Device().AllReduce) }

// Reduce is AllReduce for an input that only the root rounds with. On the other members it frees m, and returns nil.
func (m *Statistics) Reduce(root int) *Statistics {
	dev := m.hessian.Device()
	m.combine(func(t *tensor.Tensor) *tensor.Tensor { return dev.Reduce(t, root) })
	if dev.Rank() != root {
		m.Free()
		return nil
	}
	return m
}

func (m *Statistics) combine(add func(*tensor.Tensor) *tensor.Tensor) {
	dev := m.hessian.Device()
	if dev.GroupSize() == 1 {
		return
	}
	m.Tokens = sumOfAll(dev, m.Tokens)
	m.heldOut.allGather(m.hessian)
	m.magnitudes.allGather(m.hessian)
	m.hessian = chain(m.hessian, add)
	if !slices.Contains(tensor.AllGatherValue(dev, m.weighted != nil), true) {
		return
	}
	if m.weighted == nil { // none of the input's readers runs here
		m.weighted = dev.Zeros(tensor.F32, m.width, m.width)
	}
	m.weighted = chain(m.weighted, add)
}

// Reduce leaves the root with the gradients of all. The other members must not use f again.
func (f *Fisher) Reduce(root int) {
	dev := f.input.hessian.Device()
	if dev.GroupSize() == 1 {
		return
	}
	f.tokens = sumOfAll(dev, f.tokens)
	f.readHeldOut()
	f.heldOut = slices.Concat(tensor.AllGatherValue(dev, f.heldOut)...)
	f.heldOutInputs = slices.Concat(tensor.AllGatherValue(dev, f.heldOutInputs)...)
	for i, block := range f.blocks {
		f.blocks[i] = dev.Reduce(block, root)
		block.Free()
	}
	if dev.Rank() != root {
		f.input.readers = slices.DeleteFunc(f.input.readers, func(reader *Fisher) bool { return reader == f })
	}
}

// allGather gives the log the rows of all the members.
func (l *rowLog) allGather(owner *tensor.Tensor) {
	own := l.take()
	defer own.Free()
	if all := owner.Device().AllGather(own); all != nil {
		l.parts, l.count = []*tensor.Tensor{all.KeepWith(owner)}, all.Dim(0)
	}
}

func sumOfAll(dev *tensor.Device, count int) (sum int) {
	for _, term := range tensor.AllGatherValue(dev, count) {
		sum += term
	}
	return sum
}
