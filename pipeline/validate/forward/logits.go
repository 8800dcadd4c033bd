package forward

import (
	"context"
	"math"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// noTarget stands for the token after a window's last.
const noTarget = -1

// prediction is what both models expect after one token, over the ids that have been seen so far.
type prediction struct {
	target int32
	sides  [2]distribution
	// excess is the mean, under the source's distribution, of its logit less the candidate's.
	excess float64
}

// distribution sums up one model's logits over some ids.
type distribution struct {
	logSumExp             float64
	top                   int32
	topLogit, targetLogit float32
}

func (p *prediction) divergence() float64 {
	return p.excess - (p.sides[Source].logSumExp - p.sides[Candidate].logSumExp)
}

func (p *prediction) loss(side Side) float64 {
	return p.sides[side].logSumExp - float64(p.sides[side].targetLogit)
}

// add takes in a slice of the vocabulary that starts at first, with the KL between the two models within that slice.
// By the chain rule, the whole KL is that between the slices' total probabilities plus the mean of the slices' own.
func (p *prediction) add(first int32, sides [2]distribution, divergence float32) {
	excess := float64(divergence) + (sides[Source].logSumExp - sides[Candidate].logSumExp)
	if first == 0 {
		p.sides, p.excess = sides, excess
		return
	}
	for side, slice := range sides {
		whole := &p.sides[side]
		high, low := max(whole.logSumExp, slice.logSumExp), min(whole.logSumExp, slice.logSumExp)
		whole.logSumExp = high + math.Log1p(math.Exp(low-high))
		if slice.topLogit > whole.topLogit {
			whole.top, whole.topLogit = slice.top, slice.topLogit
		}
		if p.target >= first {
			whole.targetLogit = slice.targetLogit
		}
	}
	p.excess += (excess - p.excess) * math.Exp(sides[Source].logSumExp-p.sides[Source].logSumExp)
}

// chunk is a run of positions whose logits are computed together.
type chunk struct {
	normalized  [2]*tensor.Tensor
	predictions []prediction
}

// MeanKL compares two runs through the blocks of one model. It takes what each run gave for each batch of windows.
func MeanKL(ctx context.Context, m *model.Stored, windows [][][]int32, hidden [2][]*tensor.Tensor) (float64, error) {
	c := &comparison{models: [2]*model.Stored{m, m}, limits: defaultLimits, tally: &tally{}}
	batches := make([]*batch, len(windows))
	for i := range batches {
		batches[i] = &batch{windows: windows[i], hidden: [2]*tensor.Tensor{hidden[Source][i], hidden[Candidate][i]}}
	}
	err := c.compareHeads(ctx, batches)
	return sum(c.tally.divergences) / float64(len(c.tally.divergences)), err
}

func (c *comparison) compareHeads(ctx context.Context, batches []*batch) error {
	return c.models[Source].WithSlicedHead(func(source *model.SlicedHead) error {
		return c.models[Candidate].WithSlicedHead(func(candidate *model.SlicedHead) error {
			return c.compareLogits(ctx, [2]*model.SlicedHead{source, candidate}, batches)
		})
	})
}

// compareLogits reads each head once, a slice of the vocabulary at a time, so that logits stay in the cache.
func (c *comparison) compareLogits(ctx context.Context, heads [2]*model.SlicedHead, batches []*batch) error {
	var chunks []chunk
	for _, b := range batches {
		chunks = append(chunks, c.chunksOf(b, heads)...)
	}
	stored := c.models[Source]
	for first := 0; first < stored.Vocabulary; first += c.limits.ids {
		count := min(c.limits.ids, stored.Vocabulary-first)
		outputs := [2]model.Layer{heads[Source].Slice(first, count), heads[Candidate].Slice(first, count)}
		for _, s := range chunks {
			if err := stored.Device.Scope(func() error { return c.score(s, outputs, int32(first)) }); err != nil {
				return err
			}
			tokens := float64(len(s.predictions)*count) / float64(stored.Vocabulary)
			if err := c.advance(ctx, tokens*c.headShare); err != nil {
				return err
			}
		}
	}
	for _, s := range chunks {
		c.tally.addPredictions(s.predictions)
	}
	return nil
}

// chunksOf uses up a batch's hidden states.
func (c *comparison) chunksOf(b *batch, heads [2]*model.SlicedHead) []chunk {
	var predictions []prediction
	for _, window := range b.windows {
		for _, target := range window[1:] {
			predictions = append(predictions, prediction{target: target})
		}
		predictions = append(predictions, prediction{target: noTarget})
	}
	var parts [2][]*tensor.Tensor
	for side, head := range heads {
		parts[side] = c.limits.inBatches(head.Norm.Forward(b.hidden[side]).Reshape(1, b.tokens(), -1))
		b.hidden[side].Free()
	}
	chunks := make([]chunk, len(parts[Source]))
	for i, part := range parts[Source] {
		chunks[i] = chunk{[2]*tensor.Tensor{part, parts[Candidate][i]}, predictions[:part.Dim(1)]}
		predictions = predictions[part.Dim(1):]
	}
	return chunks
}

// score adds one slice of the vocabulary to a chunk's predictions.
func (c *comparison) score(s chunk, outputs [2]model.Layer, first int32) error {
	summaries := make([][2]distribution, len(s.predictions))
	var categoricals [2]tensor.Categorical
	for side, output := range outputs {
		logits := output.Forward(s.normalized[side]).Squeeze(0)
		c.peaks[side].observe(s.normalized[side], "the input of the head")
		c.peaks[side].observe(logits, "a logit")
		categoricals[side] = logits.Categorical()
		targets := make([]int32, len(s.predictions))
		for i, p := range s.predictions {
			targets[i] = min(max(p.target-first, 0), int32(logits.Dim(1)-1)) // any id will do for a target elsewhere
		}
		logitsAt := func(ids *tensor.Tensor) []float32 { return logits.Gather(1, ids.Unsqueeze(1)).Float32s() }
		tops := logits.ArgMax(1)
		ids, topLogits := tops.Int32s(), logitsAt(tops)
		targetLogits := logitsAt(tensor.FromSlice(logits.Device(), targets))
		logSumExps := categoricals[side].LogSumExp().Float32s()
		if !finite(logSumExps) || !finite(targetLogits) {
			return c.nonFiniteLogits(Side(side))
		}
		for i := range summaries {
			summaries[i][side] = distribution{float64(logSumExps[i]), first + ids[i], topLogits[i], targetLogits[i]}
		}
	}
	divergences := categoricals[Source].KL(categoricals[Candidate]).Float32s()
	if !finite(divergences) {
		if !finite(outputs[Source].Forward(s.normalized[Source]).Min().Float32s()) {
			return c.nonFiniteLogits(Source)
		}
		return c.nonFiniteLogits(Candidate)
	}
	for i := range s.predictions {
		s.predictions[i].add(first, summaries[i], divergences[i])
	}
	return nil
}

func (c *comparison) nonFiniteLogits(side Side) error {
	return &NonFiniteError{Side: side, Layer: c.models[side].Layers, Logits: true}
}
