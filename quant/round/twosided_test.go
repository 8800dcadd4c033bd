package round

import (
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// withGradients is a layer, and a second one whose tokens stand for the gradients at the first's output.
type withGradients struct {
	*layer
	gradients *layer
}

func newWithGradients(seed uint64, outputs, inputs int) withGradients {
	return withGradients{newLayer(seed, outputs, inputs), newLayer(seed+100, 1, outputs)}
}

// cost is the oracle: the squares of δᵀΔx over all pairs of a gradient and a token, by plain loops.
func (l withGradients) cost(x, gradients []float32, rounded []float64) (total float64) {
	errors := make([]float64, l.outputs)
	for token := range slices.Chunk(x, l.inputs) {
		for i := range errors {
			errors[i] = 0
			for k, value := range token {
				errors[i] += float64(value) * (float64(l.w[i*l.inputs+k]) - rounded[i*l.inputs+k])
			}
		}
		for gradient := range slices.Chunk(gradients, l.outputs) {
			var effect float64
			for i, value := range gradient {
				effect += float64(value) * errors[i]
			}
			total += effect * effect
		}
	}
	return total
}

// round returns the result and its values. gradients may be nil.
func (l withGradients) round(t *testing.T, format Format, x, gradients []float32) (result Result, values []float64) {
	var scales []float32
	withDevice(t, func(dev *tensor.Device) error {
		tokens := len(x) / l.inputs
		statistics, inputs := NewStatistics(dev, l.inputs, tokens), tensor.FromSlice(dev, x, tokens, l.inputs)
		statistics.Observe(inputs)
		weight := Weight{Outputs: l.outputs, Inputs: l.inputs, Rows: func(first, count int) *tensor.Tensor {
			return tensor.FromSlice(dev, l.w[first*l.inputs:][:count*l.inputs], count, l.inputs)
		}}
		if gradients != nil {
			weight.Fisher = NewFisher(statistics, l.outputs, tokens)
			weight.Fisher.Observe(inputs, tensor.FromSlice(dev, gradients, tokens, l.outputs))
		}
		input, err := statistics.Finish(true, 0)
		if err != nil {
			return err
		}
		task := Task{Format: format, Stages: allStages, Weights: []Weight{weight}}
		task.Emit = func(_ int, r Result) error { result = r; return nil }
		if format.Levels == nil {
			task.Fold = slices.Clone[[]float32]
		}
		scales, err = input.Quantize(t.Context(), task)
		return err
	})
	for i, code := range result.Codes.Codes {
		group := i / format.GroupSize
		value := float64(format.Level(code)-float32(result.Zeros[group])) * float64(result.Steps[group])
		if scales != nil {
			value /= float64(scales[i%l.inputs])
		}
		values = append(values, value)
	}
	return result, values
}

func TestGradientsLowerTheCostOnNewTokens(t *testing.T) {
	for seed, c := range []struct {
		format  Format
		outputs int
	}{
		{Format{GroupSize: 32, DType: tensor.BF16}, 150},
		{Format{GroupSize: 128, DType: tensor.F16, Symmetric: true}, 90},
		{Format{GroupSize: 64, DType: tensor.F32, Levels: (*tensor.Levels)(quant.NF4Codebook())}, 128},
		{Format{GroupSize: 64, DType: tensor.BF16}, maxFisherOutputs + 40},
	} {
		l := newWithGradients(uint64(seed), c.outputs, 128)
		x, gradients := l.tokens(2000), l.gradients.tokens(2000)
		result, twoSided := l.round(t, c.format, x, gradients)
		_, oneSided := l.round(t, c.format, x, nil)
		x, gradients = l.tokens(100), l.gradients.tokens(100)
		if got, without := l.cost(x, gradients, twoSided), l.cost(x, gradients, oneSided); !result.Kept.Fisher ||
			!(got < 0.6*without) {
			t.Errorf("%+v: kept %+v, and the cost is %g, against %g without gradients", c, result.Kept, got, without)
		}
	}
}

// The gradients that are learned from lie in a few directions, and the held-out ones in all others.
func TestMisleadingGradientsLeaveTheResultWithoutThem(t *testing.T) {
	const tokens = 2048
	l, format := newWithGradients(1, 256, 64), Format{GroupSize: 32, DType: tensor.BF16}
	for i := range l.gradients.sizes {
		l.gradients.sizes[i] = 1
	}
	x, gradients := l.tokens(tokens), l.gradients.tokens(tokens)
	copy(gradients, l.normal(tokens/heldOutEvery*l.outputs))
	result, got := l.round(t, format, x, gradients)
	if _, want := l.round(t, format, x, nil); result.Kept.Fisher || !slices.Equal(got, want) {
		t.Errorf("kept %+v", result.Kept)
	}
}

func TestGradientsOfZeroAreNotUsed(t *testing.T) {
	l := newWithGradients(1, 32, 64)
	result, _ := l.round(t, Format{GroupSize: 32, DType: tensor.BF16}, l.tokens(500), make([]float32, 500*l.outputs))
	if result.Kept != allStages || math.IsNaN(result.Final) {
		t.Errorf("kept %+v, with the errors %+v", result.Kept, result.Errors)
	}
}
