// Package tune trains one quantized block so that, fed the quantized model's own hidden states, it
// gives the source's. It trains each weight's rounding, each group's step and the gain of the norm
// before each sublayer.
//
// Everything here makes tensors, and so belongs inside a Device.Scope.
package tune

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/tensor"
)

// Task is one block's training. Matrices and Norms are changed in place, and only for the better.
type Task struct {
	// Matrices holds the linear layers that are trained, by module.
	Matrices map[string]*Matrix
	// Norms holds the norm before each sublayer, or nil for one that is not trained.
	Norms    []*Norm
	Data     *Data
	Steps    int
	Seed     uint64
	Progress stream.Progress
}

const (
	// checks is how many times the held-out loss is measured after the start.
	checks = 8
	// warmUp is the steps over which the learning rate rises, while Adam's moments say little.
	warmUp = 5
	// growthRate is the learning rate of a step's or a gain's logarithm, as a share of that of the rounding.
	growthRate = 0.2
)

// peakRate is the rounding's learning rate, in gaps between levels. It makes a weight that only noise
// pushes wander as far in a long run as in a short one.
func peakRate(steps int) float64 {
	return min(0.01, 0.056/math.Sqrt(float64(steps)))
}

// errNotFinite ends the training, and leaves the best state so far.
var errNotFinite = errors.New("the loss is not finite")

type training struct {
	Task
	dev   *tensor.Device
	block *model.Block
	// savers each copy a variable's present value into its Matrix or Norm, as the best so far.
	savers     []func()
	optimizers []scheduled
	// asStored makes the block compute with what a loader would see.
	asStored bool
	step     int
	// losses sums the mini-batches' losses since the last check.
	losses float64
	curve  report.Tuning
}

// scheduled is the optimizer of one variable, whose learning rate is a share of the peakRate.
type scheduled struct {
	*tensor.AdamW
	share float64
}

// Block trains a block that holds the calibrated weights, and returns the losses on the way.
// It leaves the block unfit for other use.
func Block(ctx context.Context, dev *tensor.Device, block *model.Block, task Task) (report.Tuning, error) {
	t := &training{Task: task, dev: dev, block: block}
	err := t.check()
	if err == nil {
		t.attach()
		random := rand.New(rand.NewPCG(task.Seed, 0))
		err = task.Data.eachBatch(dev, task.Steps, random, func(input, target *tensor.Tensor) error {
			t.descend(input, target)
			task.Progress(int64(t.step), int64(task.Steps))
			if ctx.Err() != nil || !endsRun(t.step, t.Steps, checks) {
				return ctx.Err()
			}
			return t.check()
		})
	}
	if errors.Is(err, errNotFinite) {
		err = ctx.Err()
	}
	return t.curve, err
}

// attach puts the variables into the block.
func (t *training) attach() {
	trained := map[string]*trainedMatrix{} // an expert is built anew each time that it runs
	for module, matrix := range t.Matrices {
		trained[module] = newTrainedMatrix(t, matrix)
	}
	t.block.WrapLinears(func(linear model.Linear, layer model.Layer) model.Layer {
		if matrix := trained[linear.Module]; matrix != nil {
			return matrix.inPlaceOf(linear, layer)
		}
		return layer
	})
	for i, norm := range t.Norms {
		if norm != nil {
			t.block.Sublayers[i].Norm = newTrainedNorm(t, norm)
		}
	}
}

// variable turns values, which it frees, into a variable with an optimizer.
func (t *training) variable(values *tensor.Tensor, share float64) *tensor.Tensor {
	defer values.Free()
	variable := values.Variable()
	optimizer := tensor.NewAdamW(variable)
	// The loss is small and a weight's share of it far smaller, so the usual epsilon would drown the gradients.
	optimizer.WeightDecay, optimizer.Epsilon, optimizer.Beta2 = 0, 1e-16, 0.99
	t.optimizers = append(t.optimizers, scheduled{optimizer, share})
	return variable
}

func (t *training) descend(input, target *tensor.Tensor) {
	// Experts take part in the backward pass only if their input does.
	loss := t.Data.loss(t.block.Forward(input.Variable()), target)
	t.losses += loss.Item()
	loss.Backward()
	// The rate falls to nothing, so that weights on the edge between two codes come to rest.
	rate := peakRate(t.Steps) * min(1, float64(t.step+1)/warmUp) * (1 - float64(t.step)/float64(t.Steps))
	for _, optimizer := range t.optimizers {
		optimizer.LearningRate = rate * optimizer.share
		optimizer.Step()
		optimizer.ZeroGrad()
	}
	t.step++
}

// check takes the held-out loss, and keeps the state if that is the least so far.
func (t *training) check() error {
	t.asStored = true
	defer func() { t.asStored = false }()
	loss, err := t.Data.HeldOutLoss(t.dev, t.block)
	if err != nil {
		return err
	}
	point := report.TuningPoint{Step: t.step, HeldOut: loss}
	if points := t.curve.Points; len(points) > 0 {
		point.Training = t.losses / float64(t.step-points[len(points)-1].Step)
		t.losses = 0
	}
	if !(point.Training+loss <= math.MaxFloat32) {
		return errNotFinite
	}
	t.curve.Points = append(t.curve.Points, point)
	if loss >= t.curve.Kept().HeldOut {
		return nil
	}
	t.curve.KeptStep = t.step
	for i := 0; i < len(t.savers) && err == nil; i++ {
		err = t.dev.Scope(func() error { t.dev.NoGrad(t.savers[i]); return nil })
	}
	return err
}

// loss is the mean over tokens of the squared error as a share of the target's own square. Without that
// share, the few tokens with massive activations would be all that counts. A token of zeros counts for nothing.
func (d *Data) loss(output, target *tensor.Tensor) *tensor.Tensor {
	hidden := output.Narrow(-1, 0, target.Dim(-1))
	diffs, sizes := hidden.Sub(target), target.Mul(target).Sum(-1)
	shares := sizes.Sign().Div(sizes.Clamp(1e-30, math.MaxFloat32))
	weighed := diffs
	if d.Metric != nil {
		weighed = diffs.Linear(d.Metric)
	}
	return diffs.Mul(weighed).Sum(-1).Mul(shares).Mean()
}

// Memory is roughly the most bytes that training holds for some linear layers, beside the activations of a step.
func Memory(linears []model.Linear) (bytes int64) {
	// Each weight has its unrounded value, Adam's two moments, a gradient, and 16 bits on the tape.
	// One matrix at a time needs temporaries as well.
	const perWeight, perWeightAtWork = 19, 12
	var largest int64
	for _, linear := range linears {
		elements := int64(linear.Outputs) * int64(linear.Inputs)
		bytes += perWeight * elements
		largest = max(largest, elements)
	}
	return bytes + perWeightAtWork*largest
}
