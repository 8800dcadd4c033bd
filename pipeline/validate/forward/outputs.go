package forward

import (
	"math"

	"github.com/requant-project/requant/model"
)

// outputTally compares the hidden states after the final norm, which are the output of a model without a head.
// Trained models give all tokens a large common part, which would hide a fault. So errors are measured against
// how far the source's tokens lie from their mean.
type outputTally struct {
	tokens, squaredErrors, squaredSpread float64
	mean                                 []float64
}

// compareOutputs takes batches that have passed the last block.
func (c *comparison) compareOutputs(batches []*batch) error {
	for _, b := range batches {
		var outputs [2][]float32
		for side, stored := range c.models {
			err := stored.WithFinalNorm(func(norm model.Layer) error {
				outputs[side] = norm.Forward(b.hidden[side]).Float32s()
				return nil
			})
			if err != nil {
				return err
			}
			if !finite(outputs[side]) {
				return &NonFiniteError{Side: Side(side), Layer: stored.Layers - 1}
			}
		}
		c.outputs.add(outputs[Source], outputs[Candidate], c.models[Source].Hidden)
	}
	return nil
}

// add updates the mean and the spread token by token, by Welford's method.
func (t *outputTally) add(source, candidate []float32, width int) {
	if t.mean == nil {
		t.mean = make([]float64, width)
	}
	for first := 0; first < len(source); first += width {
		t.tokens++
		for i := range t.mean {
			want, got := float64(source[first+i]), float64(candidate[first+i])
			deviation := want - t.mean[i]
			t.mean[i] += deviation / t.tokens
			t.squaredSpread += deviation * (want - t.mean[i])
			t.squaredErrors += (got - want) * (got - want)
		}
	}
}

// merge adds another device's tokens, whose spread grows by how far their mean lies from this one.
func (t *outputTally) merge(other outputTally) {
	share := other.tokens / (t.tokens + other.tokens)
	for i := range t.mean {
		gap := other.mean[i] - t.mean[i]
		t.mean[i] += gap * share
		t.squaredSpread += gap * gap * t.tokens * share
	}
	t.tokens += other.tokens
	t.squaredSpread += other.squaredSpread
	t.squaredErrors += other.squaredErrors
}

// relativeError is 1 for a candidate that gives every token the source's mean.
func (t *outputTally) relativeError() float64 {
	switch {
	case t.squaredErrors == 0:
		return 0
	case t.squaredSpread == 0:
		return 1
	}
	return math.Sqrt(t.squaredErrors / t.squaredSpread)
}
