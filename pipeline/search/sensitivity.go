package search

import (
	"math/rand/v2"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// roundingCosts estimates, for each of the meter's modules, the mean KL that rounding it alone would cause.
//
// To second order, a small change d in a token's logits costs a KL of dᵀFd/2, where F is the Fisher matrix of
// the source's prediction. That is the mean of (g·d)²/2 over random vectors g whose covariance is F. Backpropagating
// such vectors gives g·d at every linear layer at once, as the gradient at its output times what rounding changes there.
func (m *meter) roundingCosts() ([]float64, error) {
	return remember(m, "costs", func() ([]float64, error) {
		layers, costs, moduleOf := m.source.Layers, make([]float64, len(m.modules)), map[string]int{}
		for i, module := range m.modules {
			for _, linear := range module.Linears {
				moduleOf[linear.Module] = i
			}
		}
		add := func(linear model.Linear, squares float64) {
			costs[moduleOf[linear.Module]] += squares / float64(2*m.tokens())
		}
		backward := pass{name: "costs", cost: backwardPasses, sums: costs, start: m.headGradient}
		backward.step = func(done int, gradient *tensor.Tensor) (*tensor.Tensor, error) {
			return m.backward(layers-1-done, gradient, add)
		}
		if _, err := m.run(backward, layers); err != nil {
			return nil, err
		}
		for layer := range layers {
			if err := m.Store.RemoveAll(m.ctx, m.statePath(m.sourcePass(), layer)); err != nil {
				return nil, err
			}
		}
		return costs, m.requireFinite(costs...)
	})
}

// headGradient takes a random vector for each token back to the head's input. For probabilities p and random
// signs s, √p∘s - p(√p·s) has the covariance of a sampled label's gradient, but not its rare large values.
func (m *meter) headGradient() (*tensor.Tensor, error) {
	source := m.sourcePass()
	source.cost = 1
	hidden, err := m.run(source, m.source.Layers)
	if err != nil {
		return nil, err
	}
	random := rand.New(rand.NewPCG(1, 1))
	signs := func(shape ...int) *tensor.Tensor {
		return m.dev.Uniform(random, tensor.F32, shape...).SubScalar(0.5).Sign()
	}
	// Slices share one table, and a sign for each token keeps their vectors uncorrelated.
	table := signs(m.sliceTokens(), m.source.Vocabulary)
	gradient, err := m.inSlices(func(head *model.Head, slice cutter) *tensor.Tensor {
		input := slice(hidden).Variable()
		logits, tokens := head.Forward(input), input.Dim(0)
		probabilities := logits.Detach().Softmax()
		noise := probabilities.Sqrt().Mul(table.Narrow(0, 0, tokens))
		logits.BackwardWith(noise.Sub(probabilities.Mul(noise.Sum(-1).Unsqueeze(-1))))
		return input.Grad().Mul(signs(tokens, 1))
	})
	if err != nil {
		return nil, err
	}
	return gradient.Reshape(hidden.Shape()...), nil
}

// backward takes a gradient through one of the source's blocks, and adds up (g·d)² over the tokens for each rounded layer.
func (m *meter) backward(layer int, gradient *tensor.Tensor, add func(model.Linear, float64)) (*tensor.Tensor, error) {
	hidden, err := m.run(m.sourcePass(), layer)
	if err != nil {
		return nil, err
	}
	rounded, err := m.roundedLinears(layer)
	if err != nil {
		return nil, err
	}
	wrap := func(linear model.Linear, exact model.Layer) model.Layer {
		if rounded[linear.Module] == nil {
			return exact
		}
		return watch(exact, func(input, output, gradient *tensor.Tensor) {
			effects := rounded[linear.Module].Forward(input).Sub(output).Mul(gradient).Sum(-1)
			add(linear, effects.Mul(effects).Sum().Item())
		})
	}
	return m.inBatches(model.Place{Model: m.source, Layer: layer}, wrap, func(block *model.Block, batch cutter) *tensor.Tensor {
		input := batch(hidden).Variable()
		block.Forward(input).BackwardWith(batch(gradient))
		return input.Grad()
	})
}

// watch returns a layer that computes the same, and calls see when a gradient comes back to its output.
func watch(layer model.Layer, see func(input, output, gradient *tensor.Tensor)) model.Layer {
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		y := layer.Forward(x)
		return tensor.Apply("watch", []*tensor.Tensor{y}, func(tape *tensor.Tape) (*tensor.Tensor, tensor.Rule) {
			input, output := tape.Save(x), tape.Save(y)
			return y, func(gradient *tensor.Tensor) []*tensor.Tensor {
				see(input, output, gradient)
				return []*tensor.Tensor{gradient}
			}
		})
	})
}
