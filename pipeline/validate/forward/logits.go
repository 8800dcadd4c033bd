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
	c := &comparison{models: [2]*model.Stored{m, m}, limits: limitsOn(m.Device), tally: &tally{}, meter: &meter{}}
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
		if err := stored.Device.Scope(func() error { return c.score(ctx, chunks, outputs, first, count) }); err != nil {
			return err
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

// The measures of one slice of the vocabulary, each with a value for every position.
// The source's come first, then the candidate's, and then the KL between them.
const (
	logSumExpMeasure = iota
	topMeasure
	topLogitMeasure
	targetLogitMeasure
	measuresPerSide

	divergenceMeasure = 2 * measuresPerSide
)

// score adds count ids of the vocabulary, from first on, to the chunks' predictions. It waits for the device once.
func (c *comparison) score(ctx context.Context, chunks []chunk, outputs [2]model.Layer, first, count int) error {
	var measures []*tensor.Tensor
	for _, s := range chunks {
		err := c.models[Source].Device.Scope(func() error {
			for _, measure := range c.measure(s, outputs, int32(first), int32(count)) {
				measures = append(measures, measure.Keep())
			}
			tokens := float64(len(s.predictions)*count) / float64(c.models[Source].Vocabulary)
			return c.advance(ctx, tokens*c.headShare)
		})
		if err != nil {
			return err
		}
	}
	read := readAtOnce(measures)
	c.peaks[Candidate].settle()
	for i, s := range chunks {
		if err := c.addSlice(s, outputs, int32(first), read[i*(divergenceMeasure+1):]); err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) measure(s chunk, outputs [2]model.Layer, first, count int32) (measures []*tensor.Tensor) {
	ids := make([]int32, len(s.predictions))
	for i, p := range s.predictions {
		ids[i] = min(max(p.target-first, 0), count-1) // any id will do for a target elsewhere
	}
	targets := tensor.FromSlice(c.models[Source].Device, ids, len(ids), 1)
	var categoricals [2]tensor.Categorical
	for side, output := range outputs {
		logits := output.Forward(s.normalized[side]).Squeeze(0)
		c.peaks[side].observe(s.normalized[side], "the input of the head")
		c.peaks[side].observe(logits, "a logit")
		categoricals[side] = logits.Categorical()
		tops := logits.ArgMax(1).Unsqueeze(1)
		measures = append(measures,
			categoricals[side].LogSumExp(), tops.Cast(tensor.F32), logits.Gather(1, tops), logits.Gather(1, targets))
	}
	return append(measures, categoricals[Source].KL(categoricals[Candidate]))
}

// addSlice adds one chunk's measures to its predictions, unless they show that a model's logits are not finite.
func (c *comparison) addSlice(s chunk, outputs [2]model.Layer, first int32, measures [][]float32) error {
	sides := [2][][]float32{measures, measures[measuresPerSide:]}
	for side, of := range sides {
		if !finite(of[logSumExpMeasure]) || !finite(of[targetLogitMeasure]) {
			return c.nonFiniteLogits(Side(side))
		}
	}
	if !finite(measures[divergenceMeasure]) {
		if !finite(outputs[Source].Forward(s.normalized[Source]).Min().Float32s()) {
			return c.nonFiniteLogits(Source)
		}
		return c.nonFiniteLogits(Candidate)
	}
	for i, divergence := range measures[divergenceMeasure] {
		var summaries [2]distribution
		for side, of := range sides {
			summaries[side] = distribution{
				logSumExp: float64(of[logSumExpMeasure][i]), top: first + int32(of[topMeasure][i]),
				topLogit: of[topLogitMeasure][i], targetLogit: of[targetLogitMeasure][i],
			}
		}
		s.predictions[i].add(first, summaries, divergence)
	}
	return nil
}

func (c *comparison) nonFiniteLogits(side Side) error {
	return &NonFiniteError{Side: side, Layer: c.models[side].Layers, Logits: true}
}
