package gradient

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// pass is one model's trip forward and back.
type pass struct {
	name  string
	model *model.Stored
	// verify holds each step against central differences.
	verify bool
	// gradient receives the loss's gradient at each block's input, last block first.
	gradient func(layer int, gradient []float32) error
}

func (p pass) requireFinite(values []float32, what string, layer int, part string) error {
	if quant.Fast.FirstBeyond(values, tensor.F32) < 0 {
		return nil
	}
	return nonFinite(fmt.Sprintf("block %d, %s: the %s's %s is not finite", layer, part, p.name, what))
}

// backpropagate keeps only the blocks' inputs, in a temporary file, and recomputes each block on the way
// back, so a deep model takes no more memory than a shallow one. It returns the last block's input.
func (c *checker) backpropagate(ctx context.Context, p pass) (lastInput []float32, err error) {
	inputs, err := c.newStateFile()
	if err != nil {
		return nil, err
	}
	defer inputs.close()
	headInput, err := c.runForward(ctx, p, inputs)
	if err != nil {
		return nil, err
	}
	last := p.model.Layers - 1
	if lastInput, err = inputs.get(last); err != nil {
		return nil, err
	}

	var gradient []float32
	err = c.withLosses(p.model, func(loss model.Layer) (err error) {
		mean := slices.Repeat([]float32{1 / float32(len(c.targets))}, len(c.targets))
		gradient, err = c.backward(ctx, p, c.newStep(last, "the head after it", loss, nil, headInput), mean)
		c.advance()
		return err
	})
	if err != nil {
		return nil, err
	}

	order := p.model.Places()
	slices.Reverse(order)
	return lastInput, model.Stream(ctx, order, func(place model.Place, block *model.Block) error {
		layer := place.Layer
		input, err := inputs.get(layer)
		if err != nil {
			return err
		}
		if p.verify {
			c.prepare(layer, block)
		}
		// Each sublayer is checked alone, so that a fault in one is not diluted by another.
		var steps []step
		for i, sublayer := range block.Sublayers {
			if i > 0 {
				input = steps[i-1].output.Float32s()
			}
			steps = append(steps, c.newStep(layer, sublayer.Kind, sublayer, sublayer.Update, input))
		}
		freezeRouting(block)
		for _, step := range slices.Backward(steps) {
			if gradient, err = c.backward(ctx, p, step, gradient); err != nil {
				return err
			}
		}
		c.advance()
		return p.gradient(layer, gradient)
	})
}

// freezeRouting holds a block that has run to the experts that it chose. A small change
// that gave a token other experts would be a jump, which has no derivative.
func freezeRouting(block *model.Block) {
	if block.Mixture != nil {
		block.Mixture.Frozen = true
	}
}

func (c *checker) newStateFile() (*stateFile, error) {
	return newStateFile(len(c.inputs) * c.candidate.StateWidth())
}

// runForward saves the input of each block, and returns that of the head.
func (c *checker) runForward(ctx context.Context, p pass, inputs *stateFile) ([]float32, error) {
	embedded, err := p.model.Embed(c.inputs)
	if err != nil {
		return nil, err
	}
	state := embedded.Float32s()
	embedded.Free()
	err = model.Stream(ctx, p.model.Places(), func(place model.Place, block *model.Block) error {
		if err := inputs.put(place.Layer, state); err != nil {
			return err
		}
		state = block.Forward(c.upload(state)).Float32s()
		c.advance()
		return p.requireFinite(state, "output", place.Layer, "forward pass")
	})
	return state, err
}

// step is one recorded piece of the model, whose input is a variable of its own.
type step struct {
	layer int
	part  string
	// whole gives the output. If update is set, that is the input plus update's result.
	whole, update model.LayerFunc

	state         []float32
	input, output *tensor.Tensor
}

func (c *checker) newStep(layer int, part string, whole model.Layer, update model.LayerFunc, state []float32) step {
	input := c.upload(state).Variable()
	return step{layer, part, whole.Forward, update, state, input, whole.Forward(input)}
}

// upload puts a hidden state on the device, as a batch of one window.
func (c *checker) upload(state []float32) *tensor.Tensor {
	return tensor.FromSlice(c.dev, state, 1, len(c.inputs), c.candidate.StateWidth())
}

// backward turns the gradient at a step's output into that at its input.
func (c *checker) backward(ctx context.Context, p pass, s step, outputGradient []float32) ([]float32, error) {
	s.output.BackwardWith(tensor.FromSlice(c.dev, outputGradient, s.output.Shape()...))
	gradient := s.input.Grad().Float32s()
	if err := p.requireFinite(gradient, "gradient", s.layer, s.part); err != nil || !p.verify {
		return gradient, err
	}

	// Differences of x + update(x) would lose the update to the rounding of a large x, and
	// the skip connection's share of the derivative would drown a fault in the rest.
	function := s.whole
	claim := claim{tokens: len(c.inputs), input: s.state, inputGradient: gradient, outputGradient: outputGradient}
	claim.movable = []int{p.model.Hidden, p.model.SharedChannels}
	if s.update != nil {
		function, claim.skipped = s.update, outputGradient
	} else if !c.source.Headless {
		claim.intermediateSize = logitSize
	}
	claim.evaluate = func(state []float32) (output []float32, err error) {
		err = c.dev.Scope(func() error {
			output = function(c.upload(state)).Float32s()
			return ctx.Err()
		})
		return output, cmp.Or(err, p.requireFinite(output, "output near the input", s.layer, s.part))
	}
	derivative, err := claim.verify(c.random, p.model.FinalNorm.Epsilon)
	if err == nil {
		c.record(s.layer, s.part, derivative)
	}
	return gradient, err
}

// logitSize is about the largest logit of a trained model. A loss is a difference of two
// numbers of that size, and carries their rounding however small it is itself.
const logitSize = 32
