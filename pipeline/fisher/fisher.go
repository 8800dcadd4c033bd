// Package fisher backpropagates the random gradients that tell how much each layer's errors matter.
//
// To second order, a small change d in a token's logits costs a KL of dᵀFd/2, where F is the Fisher matrix of the
// source's prediction. That is the mean of (g·d)²/2 over random vectors g whose covariance is F. Backpropagating such
// vectors gives g·d at every linear layer at once, as the gradient at its output times what changes there.
package fisher

import (
	"context"
	"math/rand/v2"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/tensor"
)

// LogitsAtOnce bounds the logits that are held.
const LogitsAtOnce = 1 << 24

// Backward describes a pass from a model's head back to its first block.
type Backward struct {
	// Forward has the model, the tokens and the hidden states.
	Forward *pass.Pass
	Seed    uint64
	// Prepare, unless nil, may add hooks to a block before it runs.
	Prepare func(layer int, block *model.Block) error
}

// StepOf returns the step of the pass that goes back through a block. Its input is the gradient at that block's
// output. Step 0 goes back through the head.
func StepOf(spec *model.Spec, layer int) int { return spec.Layers - layer }

// Loader returns the pass's steps, for a model that is on one device.
func (b Backward) Loader(ctx context.Context) pass.Loader {
	stored := b.Forward.Model
	return func(_ *tensor.Device, step int, run func(pass.Step) error) error {
		return stored.Device.Scope(func() error {
			layer := stored.Layers - step
			inputs, err := b.Forward.Inputs(ctx, layer)
			if err != nil {
				return err
			}
			if step == 0 {
				return b.throughHead(ctx, inputs, run)
			}
			return pass.WithBlock(ctx, stored, layer, func(block *model.Block) error {
				if b.Prepare != nil {
					if err := b.Prepare(layer, block); err != nil {
						return err
					}
				}
				return run(func(batch int, gradient *tensor.Tensor) (*tensor.Tensor, error) {
					input := inputs[batch].Variable()
					block.Forward(input).BackwardWith(gradient)
					return input.Grad(), nil
				})
			})
		})
	}
}

func (b Backward) throughHead(ctx context.Context, batches []*tensor.Tensor, run func(pass.Step) error) error {
	stored, random := b.Forward.Model, rand.New(rand.NewPCG(b.Seed, 1))
	draw := logitGradients
	if stored.Headless {
		draw = hiddenGradients
	}
	gradients, err := draw(ctx, stored, tensor.Cat(0, batches...).Reshape(-1, stored.StateWidth()), random)
	if err != nil {
		return err
	}
	gradients = gradients.Reshape(-1, batches[0].Dim(1), stored.StateWidth())
	return run(func(batch int, _ *tensor.Tensor) (*tensor.Tensor, error) {
		return gradients.Narrow(0, batch*batches[0].Dim(0), batches[batch].Dim(0)), nil
	})
}

func randomSigns(dev *tensor.Device, random *rand.Rand, shape ...int) *tensor.Tensor {
	return dev.Uniform(random, tensor.F32, shape...).SubScalar(0.5).Sign()
}

// logitGradients takes a random vector for each token back to the head's input. For probabilities p and random
// signs s, √p∘s - p(√p·s) has the covariance of a sampled label's gradient, but not its rare large values.
func logitGradients(
	ctx context.Context, stored *model.Stored, hidden *tensor.Tensor, random *rand.Rand,
) (all *tensor.Tensor, err error) {
	dev, tokens := stored.Device, hidden.Dim(0)
	// Slices of tokens share one table, and a sign for each token keeps their vectors uncorrelated.
	size := min(tokens, max(1, LogitsAtOnce/stored.Vocabulary))
	table := randomSigns(dev, random, size, stored.Vocabulary)
	defer table.Free()
	err = stored.WithHead(func(head *model.Head) error {
		var gradients []*tensor.Tensor
		for first := 0; first < tokens; first += size {
			err := dev.Scope(func() error {
				count := min(size, tokens-first)
				input := hidden.Narrow(0, first, count).Variable()
				logits := head.Forward(input)
				probabilities := logits.Detach().Softmax()
				noise := probabilities.Sqrt().Mul(table.Narrow(0, 0, count))
				logits.BackwardWith(noise.Sub(probabilities.Mul(noise.Sum(-1).Unsqueeze(-1))))
				gradients = append(gradients, input.Grad().Mul(randomSigns(dev, random, count, 1)).Keep())
				return ctx.Err()
			})
			if err != nil {
				return err
			}
		}
		all = tensor.Cat(0, gradients...).Keep()
		return nil
	})
	return all, err
}

// hiddenGradients is for a model without logits, whose loss is the squared error of its last hidden states.
func hiddenGradients(
	_ context.Context, stored *model.Stored, hidden *tensor.Tensor, random *rand.Rand,
) (*tensor.Tensor, error) {
	input := hidden.Variable()
	err := stored.WithFinalNorm(func(norm model.Layer) error {
		output := norm.Forward(input)
		output.BackwardWith(randomSigns(stored.Device, random, output.Shape()...))
		return nil
	})
	return input.Grad(), err
}

// Hooked returns a layer that computes the same, and calls hook when a gradient comes back to its output.
func Hooked(layer model.Layer, hook func(input, gradient *tensor.Tensor)) model.Layer {
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		y := layer.Forward(x)
		defer y.Free()
		return tensor.Apply("hook", []*tensor.Tensor{y}, func(tape *tensor.Tape) (*tensor.Tensor, tensor.Rule) {
			input := tape.Save(x)
			return y, func(gradient *tensor.Tensor) []*tensor.Tensor {
				hook(input, gradient)
				return []*tensor.Tensor{gradient}
			}
		})
	})
}
