package validate

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// Where a few input channels dwarf the rest, error feedback makes up for their rounding by moving the other columns
// far from the source's, in every row. Such a weight breaks the rules of fit.go and yet computes the right outputs,
// so it is judged by those.

const (
	// probeTokens is the length of the text that the source is run on.
	probeTokens = 512
	// probeRows is how many random mixtures of those tokens stand for a layer's input.
	probeRows = 32
	// maxOutputError bounds the squared error of a layer's outputs, as a multiple of what plain rounding would leave.
	// Zero points that are one step off give about 12.
	maxOutputError = 2
)

// probe is a layer's input, as rows of one value for each channel.
type probe [][]float32

// judgeByOutputs passes the failed weights whose errors are spread over their rows, if their outputs are right.
// It runs the source only if there are any, and returns how many passed.
func (r *calibratedCheck) judgeByOutputs(ctx context.Context, source *codec.Model) (passed int, err error) {
	suspects := map[string]int{}
	for i, result := range r.verdicts {
		if result.fault != "" && result.isSpread {
			suspects[strings.TrimSuffix(r.pairs[i].Source.Name, ".weight")] = i
		}
	}
	if len(suspects) == 0 {
		return 0, nil
	}
	err = stream.Guard(func() error {
		return probeInputs(ctx, source, suspects, func(i int, input probe) error {
			result, err := r.judgeOutputs(ctx, i, input)
			if err == nil && result.fault == "" {
				r.verdicts[i] = result
				passed++
			}
			return err
		})
	})
	return passed, err
}

func (r *calibratedCheck) judgeOutputs(ctx context.Context, i int, input probe) (verdict, error) {
	defer r.pairs[i].release()
	f := r.newFit(i)
	if err := f.estimateUnknownFactors(ctx); err != nil {
		return verdict{}, err
	}
	f.outputs = newOutputErrors(input.divided(f.factors))
	if !f.outputs.hasOutliers() {
		return r.verdicts[i], nil
	}
	if err := f.measure(ctx); err != nil {
		return verdict{}, err
	}
	if !(f.outputs.found <= maxOutputError*f.outputs.plain) {
		return r.verdicts[i], nil
	}
	return r.pairs[i].pass(f.total), nil
}

// estimateUnknownFactors takes from the weight itself the factors that its producer could not give.
// The outputs need every column, since each makes up for the errors of others.
func (f *fit) estimateUnknownFactors(ctx context.Context) error {
	if !slices.ContainsFunc(f.factors, math.IsNaN) {
		return nil
	}
	unscaled := newFit(f.Pair, nil, false)
	if err := unscaled.measure(ctx); err != nil {
		return err
	}
	for column, sums := range unscaled.columns {
		if gain := sums.product / sums.square; math.IsNaN(f.factors[column]) && gain > 0 {
			f.factors[column] = gain
		}
	}
	return nil
}

// probeInputs runs the source as far as the last of some linear layers, and shows see the input of each. It shows
// none of a model that cannot be run, nor that of an expert that got no token.
func probeInputs(ctx context.Context, source *codec.Model, modules map[string]int, see func(int, probe) error) error {
	dev := tensor.NewDevice(cpu.Default())
	defer dev.Close()
	stored, err := model.Open(dev, source)
	if err != nil {
		return nil //nolint:nilerr // the weights then keep their faults
	}
	window, err := probeWindow(ctx, source, stored.Vocabulary)
	if err != nil {
		return err
	}
	depth := 0
	for _, linear := range stored.Linears() {
		if _, isWanted := modules[linear.Module]; isWanted {
			depth = linear.Layer + 1
		}
	}
	return dev.Scope(func() error {
		hidden, err := stored.Embed(window)
		if err != nil {
			return err
		}
		return model.Stream(ctx, stored.Places()[:depth], func(_ model.Place, block *model.Block) error {
			probes := watchInputs(block, modules)
			defer hidden.Free()
			hidden = block.Forward(hidden).Keep()
			for i, input := range probes {
				if err := see(i, input); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

// probeWindow returns the start of the validation text or, for a model without a usable tokenizer, random ids.
func probeWindow(ctx context.Context, source *codec.Model, vocabulary int) ([]int32, error) {
	eval, _, err := NewEvaluation(ctx, source, job.Checks{Samples: 1, SeqLen: probeTokens})
	if eval != nil {
		return eval.Windows[0], nil
	}
	if err != nil && !job.IsRefusal(err) {
		return nil, err
	}
	window, random := make([]int32, probeTokens), rand.New(rand.NewPCG(1, 1))
	for i := range window {
		window[i] = random.Int32N(int32(vocabulary))
	}
	return window, nil
}

// watchInputs returns a map that the block's next run fills with the inputs of the modules, under their numbers.
func watchInputs(block *model.Block, modules map[string]int) map[int]probe {
	probes := map[int]probe{}
	block.WrapLinears(func(linear model.Linear, layer model.Layer) model.Layer {
		i, isWanted := modules[linear.Module]
		if !isWanted {
			return layer
		}
		return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			tokens := x.Reshape(-1, linear.Inputs)
			mixtures := x.Device().Normal(rand.New(rand.NewPCG(1, 1)), tensor.F32, probeRows, tokens.Dim(0))
			probes[i] = slices.Collect(slices.Chunk(mixtures.MatMul(tokens).Float32s(), linear.Inputs))
			return layer.Forward(x)
		})
	})
	return probes
}

// divided turns the source's input into the candidate's, whose columns are the source's times factors.
func (p probe) divided(factors []float64) probe {
	for _, row := range p {
		for channel, factor := range factors {
			if row[channel] /= float32(factor); math.IsNaN(factor) {
				row[channel] = 0
			}
		}
	}
	return p
}

// outputErrors sums the squared errors of a weight's outputs: those found, and those that plain rounding should leave.
type outputErrors struct {
	input        probe
	found, plain float64
	// energies holds each input channel's sum of squares.
	energies []float64
}

func newOutputErrors(input probe) *outputErrors {
	energies := make([]float64, len(input[0]))
	for _, values := range input {
		for channel, value := range values {
			energies[channel] += float64(value) * float64(value)
		}
	}
	return &outputErrors{input: input, energies: energies}
}

// addRow allows a producer's row the gain that best fits its outputs, since its own elements misstate that.
func (o *outputErrors) addRow(expected, decoded []float32, mayBeScaled bool) {
	var want, got [probeRows]float32
	for i, values := range o.input {
		for channel, value := range values {
			want[i] += value * expected[channel]
			got[i] += value * decoded[channel]
		}
	}
	if mayBeScaled {
		matchGain(want[:], got[:])
	}
	for i := range want {
		difference := float64(got[i] - want[i])
		o.found += difference * difference
	}
}

// hasOutliers reports whether some channel of the input is outlierSize times the median one.
func (o *outputErrors) hasOutliers() bool {
	sorted := slices.Sorted(slices.Values(o.energies))
	return sorted[len(sorted)-1] > outlierSize*outlierSize*sorted[len(sorted)/2]
}

// addGroup takes rounding errors to be independent, and uniform over one of 15 steps that span the group.
func (o *outputErrors) addGroup(from int, expected []float32, leastStep float64) {
	step := max(2*float64(quant.Fast.Peak(expected))/15, leastStep)
	for _, energy := range o.energies[from:][:len(expected)] {
		o.plain += energy * step * step / 12
	}
}
