package round

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

var allStages = Stages{Scales: true, Range: true, Feedback: true}

// layer is a weight, and inputs whose channels are correlated and of very different sizes.
type layer struct {
	*rand.Rand
	outputs, inputs int
	w, sizes, mix   []float32
}

const sources = 12

func (l *layer) normal(count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(l.NormFloat64())
	}
	return values
}

func newLayer(seed uint64, outputs, inputs int) *layer {
	l := &layer{Rand: rand.New(rand.NewPCG(seed, 1)), outputs: outputs, inputs: inputs}
	l.w, l.sizes, l.mix = l.normal(outputs*inputs), l.normal(inputs), l.normal(inputs*sources)
	for k, size := range l.sizes {
		l.sizes[k] = float32(math.Exp(float64(size)))
	}
	return l
}

func (l *layer) tokens(count int) []float32 {
	x := l.normal(count * l.inputs)
	for token := range slices.Chunk(x, l.inputs) {
		shared := l.normal(sources)
		for k := range token {
			for i, value := range shared {
				token[k] += value * l.mix[k*sources+i]
			}
			token[k] *= l.sizes[k]
		}
	}
	return x
}

// outputError is the oracle: the squared error of a rounded weight's outputs, by plain loops.
func (l *layer) outputError(x []float32, rounded []float64) (total float64) {
	for token := range slices.Chunk(x, l.inputs) {
		for first := 0; first < len(l.w); first += l.inputs {
			var sum float64
			for k, value := range token {
				sum += float64(value) * (float64(l.w[first+k]) - rounded[first+k])
			}
			total += sum * sum
		}
	}
	return total
}

func withDevice(t *testing.T, use func(*tensor.Device) error) {
	t.Helper()
	dev := tensor.NewDevice(cpu.Default())
	defer dev.Close()
	if err := dev.Scope(func() error { return use(dev) }); err != nil {
		t.Fatal(err)
	}
}

// quantize returns the result, and its values with the folding undone.
func (l *layer) quantize(t *testing.T, format Format, stages Stages, x, divisors []float32) (result Result,
	unfolded []float64) {
	var scales []float32
	withDevice(t, func(dev *tensor.Device) error {
		statistics := NewStatistics(dev, l.inputs, len(x)/l.inputs)
		for batch := range slices.Chunk(x, 300*l.inputs) {
			statistics.Observe(tensor.FromSlice(dev, batch, len(batch)/l.inputs, l.inputs))
		}
		input, err := statistics.Finish(stages.Feedback, 0)
		if err != nil {
			return err
		}
		rows := func(first, count int) *tensor.Tensor {
			return tensor.FromSlice(dev, l.w[first*l.inputs:][:count*l.inputs], count, l.inputs)
		}
		scales, err = input.Quantize(t.Context(), Task{
			Format: format, Stages: stages,
			Weights: []Weight{{Outputs: l.outputs, Inputs: l.inputs, Rows: rows, Divisors: divisors}},
			Fold:    slices.Clone[[]float32], Emit: func(_ int, r Result) error { result = r; return nil },
		})
		return err
	})
	for i, code := range result.Codes.Codes {
		group := i / format.GroupSize
		value := float64(int(code)-int(result.Zeros[group])) * float64(result.Steps[group])
		if code > tensor.GridTop || format.Symmetric && result.Zeros[group] != middleCode {
			t.Fatalf("element %d has the code %d and the zero %d", i, code, result.Zeros[group])
		}
		if scales != nil {
			value /= float64(scales[i%l.inputs])
		}
		if divisors != nil {
			value *= float64(divisors[i/l.inputs])
		}
		unfolded = append(unfolded, value)
	}
	return result, unfolded
}

func TestPlainRoundingIsWithinHalfAStep(t *testing.T) {
	l := newLayer(1, 9, 96)
	copy(l.w, slices.Concat(make([]float32, 32), slices.Repeat([]float32{0.7}, 32), slices.Repeat([]float32{-3, -4}, 16)))
	_, rounded := l.quantize(t, Format{GroupSize: 32, DType: tensor.F32}, Stages{}, nil, nil)
	for i, w := range l.w {
		group := l.w[i/32*32:][:32]
		step := float64(max(0, slices.Max(group))-min(0, slices.Min(group))) / 15
		if !(math.Abs(rounded[i]-float64(w)) <= 0.5001*step) {
			t.Fatalf("element %d is %g for %g, with a step of %g", i, rounded[i], w, step)
		}
	}
}

func TestEachStageLowersTheErrorOnNewTokens(t *testing.T) {
	for seed, format := range []Format{{GroupSize: 32, DType: tensor.BF16},
		{GroupSize: 64, DType: tensor.F16, Symmetric: true}} {
		l := newLayer(uint64(seed), 150, 192)
		x, unseen, divisors := l.tokens(1000), l.tokens(200), l.sizes[:l.outputs]
		last := math.Inf(1)
		for _, stages := range []Stages{{}, {Scales: true}, {Scales: true, Range: true}, allStages} {
			result, rounded := l.quantize(t, format, stages, x, divisors)
			got := l.outputError(unseen, rounded)
			if !(got < 0.9*last) || result.Kept != stages {
				t.Errorf("%+v, %+v: kept %+v, and the error went from %g to %g", format, stages, result.Kept, last, got)
			}
			if claimed := result.Final / result.Signal * l.outputError(unseen,
				make([]float64, len(l.w))); !(math.Abs(claimed/got-1) < 0.3) {
				t.Errorf("%+v, %+v: the held-out tokens foretold an error of %g, and it is %g", format, stages, claimed, got)
			}
			last = got
		}
	}
}

func TestStagesThatMisleadAreDropped(t *testing.T) {
	// The held-out tokens, which come last, are strong just where the others are weak.
	l, other := newLayer(1, 64, 64), newLayer(2, 64, 64)
	for k, size := range l.sizes {
		other.sizes[k] = 1 / size
	}
	result, _ := l.quantize(t, Format{GroupSize: 32, DType: tensor.BF16}, allStages,
		append(l.tokens(240), other.tokens(16)...), nil)
	if result.Kept.Scales || result.Kept.Feedback || !(result.Final <= result.Plain) {
		t.Errorf("kept %+v, with the errors %+v", result.Kept, result.Errors)
	}
}

// gptq is that paper's loop in F64: round a channel, then move the others along the inverse of H.
func gptq(w []float64, h [][]float64, order []int32, round func(channel int, x float64) float64) {
	n := len(w)
	for k := range n { // Gauss-Jordan, in place
		pivot := h[k][k]
		h[k][k] = 1
		for j := range n {
			h[k][j] /= pivot
		}
		for i := range n {
			if factor := h[i][k]; i != k {
				h[i][k] = 0
				for j := range n {
					h[i][j] -= factor * h[k][j]
				}
			}
		}
	}
	for _, k := range slices.Backward(order) {
		row, rounded := slices.Clone(h[k]), round(int(k), w[k])
		miss := (w[k] - rounded) / row[k]
		for i := range n {
			w[i] -= miss * row[i]
			for j := range n {
				h[i][j] -= row[i] * row[j] / row[k]
			}
		}
	}
}

func TestFeedbackRoundsAsGPTQDoes(t *testing.T) {
	const inputs, tokens, step, shift = 2*tensor.PanelRows + 32, 400, 0.375, DomainShift(0.02)
	l := newLayer(3, 1, inputs)
	withDevice(t, func(dev *tensor.Device) error {
		statistics := NewStatistics(dev, inputs, tokens)
		statistics.Observe(tensor.FromSlice(dev, l.tokens(tokens), tokens, inputs))
		h := slices.Collect(slices.Chunk(statistics.hessian.Float64s(), inputs))
		floor := float64(shift.floor() * typical(statistics.hessian.Copy().Diagonal().Float32s()))
		for k := range h {
			h[k][k] += floor + float64(shift.damping(inputs, tokens))*(h[k][k]+floor)
		}
		input, err := statistics.Finish(true, shift)
		if err != nil {
			return err
		}
		w := tensor.FromSlice(dev, l.w, inputs, 1)
		grid := &grid{Format: Format{GroupSize: inputs}, step: dev.Full(tensor.F32, step, 1, 1),
			zero: dev.Full(tensor.F32, 7, 1, 1)}
		got, want := w.Sub(input.feedback(w, grid)).Float64s(), w.Float64s()
		moved := 0
		gptq(want, h, input.order.channels, func(channel int, x float64) float64 {
			point := step * min(max(math.RoundToEven(x/step), -7), 8)
			if !(math.Abs(got[channel]-point) < 1e-5) {
				t.Fatalf("channel %d is %g, want %g", channel, got[channel], point)
			}
			if math.Abs(point-float64(l.w[channel])) > step/2 {
				moved++
			}
			return point
		})
		if moved < 10 {
			t.Errorf("feedback moved only %d weights", moved)
		}
		return nil
	})
}
