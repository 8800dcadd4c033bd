// Package validate holds a candidate checkpoint against its source and passes the verdict.
package validate

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage/paging"
)

// Pair is a weight as the source and the candidate store it.
type Pair struct{ Source, Candidate *codec.Weight }

// Comparison is the outcome of comparing weights.
type Comparison struct {
	report.Weights
	// Tensors has a row for each weight that matched.
	Tensors []report.Tensor
	// Notes say where the rules were other than each format's own.
	Notes []string
}

// Pass counts a weight that matches its source.
func (c *Comparison) Pass(row report.Tensor) {
	c.Add(report.Weights{Checked: 1, Worst: row.Name, WorstRelativeError: row.RelativeError})
	c.Tensors = append(c.Tensors, row)
}

// CompareWeights decodes every element of both sides, and holds the candidate's to what its format allows.
// 4-bit integers that were made from others must equal them.
func CompareWeights(ctx context.Context, pairs []Pair, progress stream.Progress) (*Comparison, error) {
	verdicts, err := judgeEach(ctx, pairs, progress)
	if err != nil {
		return nil, err
	}
	comparison := &Comparison{}
	comparison.count(verdicts)
	return comparison, nil
}

// verdict is the finding on one weight: a fault, or else its figures.
type verdict struct {
	fault string
	row   report.Tensor
	// isUnfolded says that folded scales were allowed for.
	isUnfolded bool
	// isSpread says that a 4-bit weight is far from the source's in many of its rows, and not in a few places.
	isSpread bool
}

func (c *Comparison) count(verdicts []verdict) {
	for _, verdict := range verdicts {
		if verdict.fault != "" {
			c.Fail(verdict.fault)
		} else {
			c.Pass(verdict.row)
		}
	}
}

func judgeEach(ctx context.Context, pairs []Pair, progress stream.Progress) ([]verdict, error) {
	verdicts := make([]verdict, len(pairs))
	var comparable, elements []int
	for i, pair := range pairs {
		if verdicts[i].fault = pair.mismatch(); verdicts[i].fault == "" {
			comparable, elements = append(comparable, i), append(elements, pair.Source.Elements())
		}
	}
	err := stream.Run(ctx, elements, func(n int) (stream.Handler, error) {
		return newComparer(pairs[comparable[n]], &verdicts[comparable[n]])
	}, progress)
	return verdicts, err
}

// isRepacked reports whether both sides hold calibrated codes of one width, which a conversion only moves.
func (p Pair) isRepacked() bool {
	source, candidate := p.Source.Traits(), p.Candidate.Traits()
	return source.Unbounded && candidate.Unbounded && source.Bits == candidate.Bits
}

// mismatch says why the two sides cannot even be compared.
func (p Pair) mismatch() string {
	switch {
	case !slices.Equal(p.Source.Shape, p.Candidate.Shape):
		return fmt.Sprintf("%s has shape %v, and %v in the source", p.Source.Name, p.Candidate.Shape, p.Source.Shape)
	case p.Source.Format != p.Candidate.Format && (!p.Source.IsFloat() || !p.Candidate.IsFloat()):
		return fmt.Sprintf("%s is %s, and %s in the source", p.Source.Name, p.Candidate.Format, p.Source.Format)
	}
	return ""
}

// outcome is what one chunk showed. Chunks are added in order, so the figures never depend on timing.
type outcome struct {
	quant.Error
	fault string
}

// maxRelativeError stops a weight whose every element is within bounds that its own scales
// have made meaningless. An honest 4-bit weight is near 0.1.
const maxRelativeError = 0.5

// Row is the report's line for a pair that differs by so much.
func (p Pair) Row(difference quant.Error) report.Tensor {
	return report.Tensor{
		Name: p.Source.Name, SourceFormat: p.Source.Format, Format: p.Candidate.Format,
		Elements: int64(p.Source.Elements()), Bytes: p.Candidate.Bytes(),
		RelativeError: difference.Relative(), MaxError: difference.Max,
		IsZero: difference.SourceSumSquares == 0 && isMatrix(p.Source),
	}
}

func (p Pair) pass(difference quant.Error) verdict { return verdict{row: p.Row(difference)} }

// within passes a weight whose relative error is at most limit.
func (p Pair) within(difference quant.Error, limit float64) verdict {
	if !(difference.Relative() <= limit) {
		return verdict{fault: fmt.Sprintf("%s differs from the source by %.0f%% of its norm", p.Source.Name, 100*difference.Relative())}
	}
	return p.pass(difference)
}

func (p Pair) release() {
	p.Source.Release()
	p.Candidate.Release()
}

// reading keeps a run of some weights in memory while use reads it.
func reading(first, count int, use func(), weights ...*codec.Weight) {
	for _, weight := range weights {
		span := weight.Span(first, count)
		paging.Prefetch(span)
		defer paging.Release(span)
	}
	use()
}

type comparer struct {
	Pair
	source, candidate codec.Decoder
	// mustEqual is set for a repacked weight.
	mustEqual bool
	outcomes  []outcome
	verdict   *verdict
}

func newComparer(pair Pair, verdict *verdict) (stream.Handler, error) {
	c := &comparer{
		Pair: pair, mustEqual: pair.isRepacked(),
		outcomes: make([]outcome, stream.Chunks(pair.Source.Elements())), verdict: verdict,
	}
	if !pair.Source.IsFloat() {
		return c, nil
	}
	var err error
	if c.source, err = pair.Source.SpanDecoder(); err != nil {
		return nil, err
	}
	c.candidate, err = pair.Candidate.SpanDecoder()
	return c, err
}

func (c *comparer) Chunk(chunk stream.Chunk, scratch *stream.Scratch) (err error) {
	reading(chunk.First, chunk.Count, func() { err = c.compare(chunk, scratch) }, c.Source, c.Candidate)
	return err
}

func (c *comparer) compare(chunk stream.Chunk, scratch *stream.Scratch) error {
	result := &c.outcomes[chunk.Index]
	if c.source == nil {
		if !bytes.Equal(c.Source.Span(chunk.First, chunk.Count), c.Candidate.Span(chunk.First, chunk.Count)) {
			result.fault = c.Source.Name + " is not a copy of the source's"
		}
		return nil
	}
	for first, count := range chunk.Tiles() {
		if err := c.tile(result, first, count, scratch); err != nil || result.fault != "" {
			return err
		}
	}
	return nil
}

func (c *comparer) tile(result *outcome, first, count int, scratch *stream.Scratch) error {
	source, decoded := scratch.Tiles[0][:count], scratch.Tiles[1][:count]
	c.source.Decode(quant.Fast, source, first)
	c.candidate.Decode(quant.Fast, decoded, first)
	kernels := quant.Fast
	if c.isSampled(first, count) {
		// The writer and this reader share their vector code, so a fault in it would cancel out.
		kernels = quant.Portable
		again := scratch.Tiles[2][:count]
		if err := cmp.Or(c.decodeAgain(c.source, source, again, first), c.decodeAgain(c.candidate, decoded, again, first)); err != nil {
			return err
		}
	}
	difference, bad := c.candidate.Check(kernels, source, decoded, first)
	if c.mustEqual && bad < 0 {
		bad = codec.FirstDifferent(source, decoded)
	}
	if bad >= 0 {
		c.source.Decode(kernels, source, first)
		result.fault = fmt.Sprintf("%s%v is %g, and %g in the source, which rounding to %s does not explain",
			c.Source.Name, c.Source.Position(first+bad), decoded[bad], source[bad], c.Candidate.Format)
		return nil
	}
	result.Add(difference)
	return nil
}

func (c *comparer) decodeAgain(decoder codec.Decoder, fast, portable []float32, first int) error {
	decoder.Decode(quant.Portable, portable, first)
	bad := codec.FirstDifferent(fast, portable)
	if bad < 0 || math.IsNaN(float64(portable[bad])) { // NaN has many encodings, and fails the comparison anyway
		return nil
	}
	return fmt.Errorf("this CPU's vector code decodes %s%v as %g, and portable code as %g; REQUANT_SIMD=portable avoids it",
		c.Source.Name, c.Source.Position(first+bad), fast[bad], portable[bad])
}

// isSampled picks a weight's first and last tiles, and one in some hundreds between.
// The stride is prime, so the picks fall at every place in a row.
func (c *comparer) isSampled(first, count int) bool {
	const stride = 509
	return first/stream.TileSize%stride == 0 || first+count == c.Source.Elements()
}

func (c *comparer) Finish() error {
	c.release()
	var total quant.Error
	for _, chunk := range c.outcomes {
		if chunk.fault != "" {
			c.verdict.fault = chunk.fault
			return nil
		}
		total.Add(chunk.Error)
	}
	*c.verdict = c.pass(total)
	if c.Candidate.IsPacked() {
		*c.verdict = c.within(total, maxRelativeError)
	}
	return nil
}
