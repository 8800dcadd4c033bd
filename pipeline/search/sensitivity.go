package search

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/tensor"
)

// logitsAtOnce bounds the logits that the backward pass holds.
const logitsAtOnce = 1 << 24

// roundingCosts estimates, for each of the meter's modules, the mean KL that rounding it alone would cause.
//
// To second order, a small change d in a token's logits costs a KL of dᵀFd/2, where F is the Fisher matrix of the
// source's prediction. That is the mean of (g·d)²/2 over random vectors g whose covariance is F. Backpropagating such
// vectors gives g·d at every linear layer at once, as the gradient at its output times what rounding changes there.
func (m *meter) roundingCosts() ([]float64, error) {
	return cached(m, "costs", func() ([]float64, error) {
		// Step 0 goes back through the head, and step n through the nth block from the end.
		// A step's input is deleted only once its costs are saved.
		layers := m.source.Layers
		var blockCosts map[string]float64
		backward := m.newPass("gradient", func(step int, run func(pass.Step) error) error {
			if step == 0 {
				return m.backwardThroughHead(run)
			}
			blockCosts = map[string]float64{}
			return m.backwardThroughBlock(layers-step, blockCosts, run)
		})
		costs := make([]float64, len(m.modules))
		for step := 1; step <= layers; step++ {
			byLinear, err := cached(m, fmt.Sprint("costs-", step), func() (map[string]float64, error) {
				err := backward.Run(m.ctx, step, backward.Load, pass.Options{Save: true})
				saveErr := backward.Wait()
				return blockCosts, cmp.Or(err, saveErr)
			})
			if err != nil {
				return nil, err
			}
			for i, module := range m.modules {
				for _, linear := range module.Linears {
					costs[i] += byLinear[linear.Module]
				}
			}
			m.advance(backwardCost)
			if err := errors.Join(m.removeInput(backward, step), m.removeInput(m.sourcePass, layers-step)); err != nil {
				return nil, err
			}
		}
		return costs, m.removeInput(backward, layers+1)
	})
}

func (m *meter) tokens() int { return len(m.Plan.Search.Windows) * len(m.Plan.Search.Windows[0]) }

// backwardThroughHead takes a random vector for each token back to the head's input. For probabilities p and random
// signs s, √p∘s - p(√p·s) has the covariance of a sampled label's gradient, but not its rare large values.
func (m *meter) backwardThroughHead(run func(pass.Step) error) error {
	return m.dev.Scope(func() error {
		batches, err := m.sourcePass.Inputs(m.ctx, m.source.Layers)
		if err != nil {
			return err
		}
		random := rand.New(rand.NewPCG(1, 1))
		signs := func(shape ...int) *tensor.Tensor {
			return m.dev.Uniform(random, tensor.F32, shape...).SubScalar(0.5).Sign()
		}
		// Slices of tokens share one table, and a sign for each token keeps their vectors uncorrelated.
		size := min(m.tokens(), max(1, logitsAtOnce/m.source.Vocabulary))
		table := signs(size, m.source.Vocabulary)
		hidden := tensor.Cat(0, batches...).Reshape(m.tokens(), -1)
		return m.source.WithHead(func(head *model.Head) (err error) {
			var gradients []*tensor.Tensor
			for first := 0; first < m.tokens() && err == nil; first += size {
				err = m.dev.Scope(func() error {
					count := min(size, m.tokens()-first)
					input := hidden.Narrow(0, first, count).Variable()
					logits := head.Forward(input)
					probabilities := logits.Detach().Softmax()
					noise := probabilities.Sqrt().Mul(table.Narrow(0, 0, count))
					logits.BackwardWith(noise.Sub(probabilities.Mul(noise.Sum(-1).Unsqueeze(-1))))
					gradients = append(gradients, input.Grad().Mul(signs(count, 1)).Keep())
					return m.ctx.Err()
				})
			}
			if err != nil {
				return err
			}
			whole := tensor.Cat(0, gradients...).Reshape(-1, batches[0].Dim(1), m.source.StateWidth())
			return run(func(batch int, _ *tensor.Tensor) (*tensor.Tensor, error) {
				return whole.Narrow(0, batch*batches[0].Dim(0), batches[batch].Dim(0)), nil
			})
		})
	})
}

// backwardThroughBlock takes gradients through one of the source's blocks. It adds the mean of (g·d)²/2 over the
// tokens to the cost of each linear layer that the baseline rounds.
func (m *meter) backwardThroughBlock(layer int, costs map[string]float64, run func(pass.Step) error) error {
	return m.dev.Scope(func() error {
		inputs, err := m.sourcePass.Inputs(m.ctx, layer)
		if err != nil {
			return err
		}
		rounded, err := m.roundedLinears(layer)
		if err != nil {
			return err
		}
		var total float64
		addHook := func(linear model.Linear, exact model.Layer) model.Layer {
			if rounded[linear.Module] == nil {
				return exact
			}
			return withBackwardHook(exact, func(input, output, gradient *tensor.Tensor) {
				effects := rounded[linear.Module].Forward(input).Sub(output).Mul(gradient).Sum(-1)
				cost := effects.Mul(effects).Sum().Item() / float64(2*m.tokens())
				costs[linear.Module] += cost
				total += cost
			})
		}
		return pass.WithBlock(m.ctx, m.source, layer, func(block *model.Block) error {
			block.WrapLinears(addHook)
			return run(func(batch int, gradient *tensor.Tensor) (*tensor.Tensor, error) {
				input := inputs[batch].Variable()
				block.Forward(input).BackwardWith(gradient)
				if !(total <= math.MaxFloat64) {
					return nil, m.notFinite()
				}
				return input.Grad(), nil
			})
		})
	})
}

// withBackwardHook returns a layer that computes the same, and calls hook when a gradient comes back to its output.
func withBackwardHook(layer model.Layer, hook func(input, output, gradient *tensor.Tensor)) model.Layer {
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		y := layer.Forward(x)
		return tensor.Apply("hook", []*tensor.Tensor{y}, func(tape *tensor.Tape) (*tensor.Tensor, tensor.Rule) {
			input, output := tape.Save(x), tape.Save(y)
			return y, func(gradient *tensor.Tensor) []*tensor.Tensor {
				hook(input, output, gradient)
				return []*tensor.Tensor{gradient}
			}
		})
	})
}
