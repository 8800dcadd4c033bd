package model

import (
	"cmp"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// resident holds weights that stay on a GPU once they are loaded, as far as there is room.
type resident struct {
	loaded loadedWeights
	byName map[string]any
	room   int64
}

func newResident(model *Stored, room int64) *resident {
	return &resident{loaded: loadedWeights{model: model}, byName: map[string]any{}, room: room}
}

// expertRoom leaves most of a GPU to other work. The CPU has no room, and needs none: it reads weights in place.
func expertRoom(dev *tensor.Device) int64 { return dev.Capacity() / 3 }

// loadOnce returns a weight that is resident, or loads one that fits. r may be nil.
func loadOnce[T any](r *resident, name string, load func(*loadedWeights, string) T) (loaded T, isResident bool) {
	if r == nil {
		return loaded, false
	}
	if loaded, isResident = r.byName[name].(T); isResident {
		return loaded, true
	}
	// A packed weight counts as a dense one, which it becomes on a GPU that has no kernel for its format.
	weight := r.loaded.model.weight(name)
	size := int64(weight.Elements() * weight.DType.Size())
	if size > r.room {
		return loaded, false
	}
	if loaded = load(&r.loaded, name); r.loaded.err != nil {
		return loaded, false // the caller meets the error when it loads the weight itself
	}
	r.byName[name], r.room = loaded, r.room-size
	return loaded, true
}

// free also ends the loading of weights. r may be nil.
func (r *resident) free() {
	if r != nil {
		r.loaded.free()
		*r = resident{loaded: loadedWeights{model: r.loaded.model}}
	}
}

// LoadExperts implements parts.ExpertLoader. An expert stays as long as its block, if there is room.
func (l *loadedWeights) LoadExperts(count int, build func(int, Weights) *parts.MLP, visit func(int, *parts.MLP)) error {
	buildOne := func(i int, weights *loadedWeights) *parts.MLP {
		weights.resident = cmp.Or(l.resident, l.experts)
		return build(i, weights)
	}
	return loadInTurn(l.ctx, count, func(int) *Stored { return l.model }, buildOne, func(i int, expert *parts.MLP) error {
		visit(i, expert)
		return nil
	})
}

// keptBlock is a block whose weights outlast its streams, on each device of a group.
type keptBlock struct {
	layer int
	on    map[*tensor.Device]*resident
}

// KeepBlock returns the same model, in which one block's weights stay on each GPU that loads them, until free is called.
// They are thus uploaded once, however often the block is streamed or its rows are read. They leave reserved bytes free.
func (s *Stored) KeepBlock(layer int, reserved int64) (keeping *Stored, free func()) {
	keeping = s.On(s.Group()...)
	keeping.kept = keptBlock{layer, map[*tensor.Device]*resident{}}
	for _, dev := range s.Group() {
		keeping.kept.on[dev] = newResident(s.On(dev), dev.Capacity()-reserved)
	}
	return keeping, func() {
		for _, r := range keeping.kept.on {
			r.free()
		}
	}
}

// KeptRows returns count rows of one of the kept block's linear layers, from first on, in F32.
// It returns nil if the device does not keep that weight.
func (s *Stored) KeptRows(linear Linear, first, count int) *tensor.Tensor {
	m, isResident := loadOnce(s.kept.on[s.Device], linear.Weight().Name, (*loadedWeights).matrix)
	switch {
	case !isResident:
		return nil
	case m.packed != nil:
		return m.packed.Unpack(first, count)
	}
	rows := m.dense.Narrow(0, first, count)
	defer rows.Free()
	return rows.Cast(tensor.F32)
}
