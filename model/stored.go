package model

import (
	"context"
	"fmt"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Stored runs a checkpoint on a device without ever holding the whole of it. Weights stay as
// they are stored, packed or not, and activations are F32. Its methods make tensors, so they
// belong inside a Device.Scope.
type Stored struct {
	*Spec
	Device *tensor.Device

	// others are the devices that can share the model's work with Device.
	others  tensor.Group
	kept    keptBlock
	weights *codec.Model
}

// Open parses a checkpoint's config and checks its weights against it. It reads no weight.
func Open(dev *tensor.Device, m *codec.Model) (*Stored, error) {
	m = PerExpert(m)
	spec, err := SpecOf(m)
	if err != nil {
		return nil, err
	}
	return &Stored{Spec: spec, Device: dev, weights: m}, nil
}

// On returns the same model on some devices. The first is its Device, on which all its methods work.
func (s *Stored) On(devices ...*tensor.Device) *Stored {
	return &Stored{Spec: s.Spec, Device: devices[0], others: devices[1:], kept: s.kept, weights: s.weights}
}

// Group lists the devices among which a pass over many windows is shared.
func (s *Stored) Group() tensor.Group { return append(tensor.Group{s.Device}, s.others...) }

// DType is the type that loaders would compute in.
func (s *Stored) DType() tensor.DType { return s.weights.DType }

// Overlay returns the same model with a shard's weights in place of its own.
func (s *Stored) Overlay(shard *codec.Model) *Stored {
	return &Stored{Spec: s.Spec, Device: s.Device, others: s.others, weights: view.Overlay(s.weights, shard)}
}

// OpenPair opens two checkpoints whose hidden states and logits can be compared.
func OpenPair(dev *tensor.Device, source, candidate *codec.Model) (pair [2]*Stored, err error) {
	if pair[0], err = Open(dev, source); err != nil {
		return pair, fmt.Errorf("source: %w", err)
	}
	if pair[1], err = Open(dev, view.NamedLike(candidate, source)); err != nil {
		return pair, fmt.Errorf("candidate: %w", err)
	}
	outline := func(s *Stored) string {
		sizes := fmt.Sprintf("%d layers of width %d and a vocabulary of %d", s.Layers, s.Hidden, s.Vocabulary)
		if carried := s.StateWidth() - s.Hidden; carried > 0 {
			sizes += fmt.Sprintf(", with %d channels for shared keys and per-layer inputs", carried)
		}
		return sizes
	}
	if outline(pair[0]) != outline(pair[1]) {
		return pair, job.Refuse("the source has %s, but the candidate %s", outline(pair[0]), outline(pair[1]))
	}
	return pair, nil
}

// Embed looks up windows of one length, reading only the rows that they name.
// It returns the first block's input, [windows, tokens, StateWidth].
func (s *Stored) Embed(windows ...[]int32) (state *tensor.Tensor, err error) {
	tokens := len(windows[0])
	for _, window := range windows {
		if len(window) != tokens {
			return nil, fmt.Errorf("windows of %d and %d tokens cannot share a batch", tokens, len(window))
		}
	}
	if err := s.CheckTokens(windows...); err != nil {
		return nil, err
	}
	ids := slices.Concat(windows...)
	values, err := readRows(s.weight(s.Embedding().Name), ids, 0, s.Hidden)
	if err != nil {
		return nil, err
	}
	err = s.Device.Scope(func() error {
		rows := tensor.FromSlice(s.Device, values, len(windows), tokens, s.Hidden)
		state = s.FirstState(tensor.FromSlice(s.Device, ids, len(windows), tokens), rows).Keep()
		return nil
	})
	return state, err
}

// Place is one block of a stored model.
type Place struct {
	Model *Stored
	Layer int
}

// Places lists the model's blocks from first to last.
func (s *Stored) Places() []Place {
	places := make([]Place, s.Layers)
	for layer := range places {
		places[layer] = Place{s, layer}
	}
	return places
}

// Stream visits blocks in the given order. Each is loaded while the one before it computes,
// so that disk reads and uploads overlap the arithmetic, and afterwards leaves both the device
// and resident memory. Routed experts come and go likewise while their block runs, except those that fit on a GPU.
// A visit runs in a scope of its own: Keep hands a tensor to the caller.
//
// The members of a group must all stream the same blocks, since each runs a share of the experts for all.
func Stream(ctx context.Context, order []Place, visit func(Place, *Block) error) error {
	modelOf := func(i int) *Stored { return order[i].Model }
	build := func(i int, weights *loadedWeights) *Block {
		s, layer := order[i].Model, order[i].Layer
		if weights.experts = newResident(s, expertRoom(s.Device)); layer == s.kept.layer {
			weights.resident = s.kept.on[s.Device]
		}
		return s.NewBlock(layer, weights)
	}
	return loadInTurn(ctx, len(order), modelOf, build, func(i int, block *Block) error {
		dev := modelOf(i).Device
		return dev.Scope(func() error {
			err := visit(order[i], block)
			if err == nil && block.Mixture != nil {
				dev.ServeExperts(block.Mixture.Experts)
			}
			return err
		})
	})
}

// Run takes windows of one length through every block, and returns the head's input.
func (s *Stored) Run(ctx context.Context, windows ...[]int32) (*tensor.Tensor, error) {
	hidden, err := s.Embed(windows...)
	if err != nil {
		return nil, err
	}
	err = Stream(ctx, s.Places(), func(_ Place, block *Block) error {
		defer hidden.Free()
		hidden = block.Forward(hidden).Keep()
		return nil
	})
	return hidden, err
}

// Variables decodes the whole model into F32 variables, for training every weight.
func (s *Stored) Variables() (Tensors, error) {
	variables := Tensors{}
	for _, p := range s.Parameters() {
		values, err := s.decode(s.weight(p.Name))
		if err != nil {
			return nil, err
		}
		variables[p.Name] = values.Variable()
		values.Free()
	}
	return variables, nil
}

// weight returns one that checkWeights has found.
func (s *Stored) weight(name string) *codec.Weight {
	weight, _ := find(s.Spec, s.weights, name)
	return weight
}

// decode copies a whole weight to the device as F32.
func (s *Stored) decode(weight *codec.Weight) (*tensor.Tensor, error) {
	decode, err := decoderOf(weight)
	if err != nil {
		return nil, err
	}
	values := make([]float32, weight.Elements())
	decode(values, 0)
	return tensor.FromSlice(s.Device, values, weight.Shape...), nil
}

// decoderOf gives a weight's values as a loader would: a packed weight's are rounded to its dtype.
func decoderOf(weight *codec.Weight) (func(dst []float32, first int), error) {
	if weight.IsPacked() {
		packed, err := weight.Packed()
		if err != nil {
			return nil, err
		}
		return packed.Decode, nil
	}
	decoder, err := weight.Decoder()
	return func(dst []float32, first int) { decoder.Decode(quant.Fast, dst, first) }, err
}
