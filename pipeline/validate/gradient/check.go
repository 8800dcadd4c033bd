// Package gradient proves that a checkpoint can be trained through. It backpropagates
// a loss through the weights as they are stored, one block at a time, and holds
// every step against central differences.
package gradient

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/tensor"
)

const (
	// MaxTokens is the length that the window is cut to.
	MaxTokens = 128
	// Tolerance is the most by which a derivative may differ from central differences, relative to its size.
	Tolerance = 1e-3
)

// Check runs the gradient check on the candidate, in true F32, and compares its gradients with
// the source's. A mismatch or a non-finite value is a result that has not Passed, not an error.
// The head and the loss are checked too, and count towards the last block's error. progress may be nil.
//
// The work is that of eight forward passes over the window: for each model one to save the
// blocks' inputs, one to recompute and one backward, and two for the candidate's differences.
// The adapter adds nine over the last block and the head, at the device's own precision.
// Routed experts are on no tape, and run once more in each backward pass.
func Check(
	ctx context.Context, models [2]*model.Stored, window []int32, seed uint64, progress stream.Progress,
) (*report.GradientCheck, error) {
	c, err := newChecker(models, window, seed)
	if err != nil {
		return nil, err
	}
	if progress != nil {
		c.progress = progress
	}
	return c.run(ctx)
}

type checker struct {
	dev               *tensor.Device
	source, candidate *model.Stored
	// inputs and targets are the window without its last token, and without its first.
	inputs, targets []int32
	random          *rand.Rand
	// prepare sees each of the candidate's blocks before it is checked. Tests plant faults with it.
	prepare func(layer int, block *model.Block)

	result   *report.GradientCheck
	progress func(done, total int64)
	done     int64
}

func newChecker(models [2]*model.Stored, window []int32, seed uint64) (*checker, error) {
	window = window[:min(len(window), MaxTokens)]
	if len(window) < 2 {
		return nil, job.Refuse("the gradient check needs at least 2 tokens, and has %d", len(window))
	}
	if err := models[0].CheckTokens(window); err != nil {
		return nil, err
	}
	return &checker{
		dev: models[0].Device, source: models[0], candidate: models[1],
		inputs: window[:len(window)-1], targets: window[1:],
		random:   rand.New(rand.NewPCG(seed, 0)),
		prepare:  func(int, *model.Block) {},
		progress: func(int64, int64) {},
		result: &report.GradientCheck{
			Tolerance: Tolerance, Tokens: len(window),
			Blocks: make([]report.BlockGradient, models[1].Layers), AdapterLoss: []float64{},
		},
	}, nil
}

// nonFinite ends a check early. It says what was not finite, and where.
type nonFinite string

func (n nonFinite) Error() string { return string(n) }

func (c *checker) run(ctx context.Context) (*report.GradientCheck, error) {
	err := c.dev.Scope(func() error {
		lastInput, err := c.compareGradients(ctx)
		if err != nil {
			return err
		}
		return c.trainAdapter(ctx, lastInput)
	})
	if fault, found := errors.AsType[nonFinite](err); found {
		// The blocks' figures are incomplete, and a report can hold no NaN.
		c.result.Reason = string(fault)
		c.result.MaxRelativeError = 1
		c.result.Blocks = []report.BlockGradient{}
	} else if err != nil {
		return nil, err
	}
	c.result.Passed = c.result.Reason == ""
	return c.result, nil
}

// compareGradients fills in the blocks' figures, and returns the input of the candidate's last block.
func (c *checker) compareGradients(ctx context.Context) ([]float32, error) {
	defer c.dev.SetPrecision(c.dev.Precision())
	c.dev.SetPrecision(tensor.Exact)
	sourceGradients, err := c.newStateFile()
	if err != nil {
		return nil, err
	}
	defer sourceGradients.close()
	_, err = c.backpropagate(ctx, pass{name: "source", model: c.source, gradient: sourceGradients.put})
	if err != nil {
		return nil, err
	}
	return c.backpropagate(ctx, pass{
		name: "candidate", model: c.candidate, verify: true,
		gradient: func(layer int, gradient []float32) error {
			sourceGradient, err := sourceGradients.get(layer)
			if err == nil {
				c.result.Blocks[layer].Cosine = cosine(c.hiddenChannels(sourceGradient), c.hiddenChannels(gradient))
			}
			return err
		},
	})
}

// record keeps the worst of the derivatives, which is the one that a failure names.
func (c *checker) record(layer int, part string, d derivative) {
	block, relative := &c.result.Blocks[layer], d.relativeError()
	block.RelativeError = max(block.RelativeError, relative)
	if relative <= c.result.MaxRelativeError {
		return
	}
	c.result.MaxRelativeError = relative
	if relative > Tolerance {
		c.result.Reason = fmt.Sprintf("block %d, %s: backpropagation gives a derivative of %.6g "+
			"and central differences %.6g, a relative error of %.2g where %g is allowed",
			layer, part, d.backpropagated, d.measured, relative, Tolerance)
	}
}

// advance counts one step: a block forward, a block or a head backward, or one loss of the adapter.
func (c *checker) advance() {
	c.done++
	c.progress(c.done, int64(2*(2*c.candidate.Layers+1)+adapterSteps+1))
}

// hiddenChannels leaves out of a state, or its gradient, whatever is carried beside the hidden state.
func (c *checker) hiddenChannels(state []float32) (hidden []float32) {
	for token := range slices.Chunk(state, c.candidate.StateWidth()) {
		hidden = append(hidden, token[:c.candidate.Hidden]...)
	}
	return hidden
}

// cosine is 1 for two zero vectors, which agree, and 0 if only one is zero.
func cosine(a, b []float32) float64 {
	aa, bb := dot(a, a), dot(b, b)
	switch {
	case aa == 0 && bb == 0:
		return 1
	case aa == 0 || bb == 0:
		return 0
	}
	return min(max(dot(a, b)/math.Sqrt(aa*bb), -1), 1)
}

func dot(a, b []float32) (sum float64) {
	for i := range a {
		sum += float64(a[i]) * float64(b[i])
	}
	return sum
}
