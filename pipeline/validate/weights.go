// Package validate compares a candidate checkpoint with its source, and decides whether it passes.
//
// It holds each weight to its format's exact error bound, which suits our own outputs. Package thirdparty adds the
// heuristics that other tools' outputs need.
package validate

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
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

// Finding returns the comparison as the workflow carries it.
func (c *Comparison) Finding() (job.Finding, error) {
	figures, err := json.Marshal(c.Weights)
	return job.Finding{Figures: figures, Notes: append(zeroWeightsNotes(c.Tensors), c.Notes...)}, err
}

// Result is the outcome for one weight: a fault, or else its figures.
type Result struct {
	Fault string
	Row   report.Tensor
}

// Count adds the results of some weights.
func (c *Comparison) Count(results []Result) {
	for _, result := range results {
		if result.Fault != "" {
			c.Fail(result.Fault)
		} else {
			c.Pass(result.Row)
		}
	}
}

// CompareWeights sums up CompareEach.
func CompareWeights(ctx context.Context, pairs []Pair, progress stream.Progress) (*Comparison, error) {
	results, err := CompareEach(ctx, pairs, progress)
	comparison := &Comparison{}
	comparison.Count(results)
	return comparison, err
}

// CompareEach decodes every element of both sides, and holds the candidate's to what its format allows.
// A repacked weight must equal its source.
func CompareEach(ctx context.Context, pairs []Pair, progress stream.Progress) ([]Result, error) {
	results := make([]Result, len(pairs))
	var comparable, elements []int
	for i, pair := range pairs {
		if results[i].Fault = pair.Mismatch(); results[i].Fault == "" {
			comparable = append(comparable, i)
			elements = append(elements, pair.Source.Elements())
		}
	}
	return results, stream.Run(ctx, elements, func(n int) (stream.Handler, error) {
		return newComparer(pairs[comparable[n]], &results[comparable[n]])
	}, progress)
}

// IsRepacked reports whether both sides hold calibrated codes of one width, which a conversion only moves.
func (p Pair) IsRepacked() bool {
	source, candidate := p.Source.Traits(), p.Candidate.Traits()
	return source.Unbounded && candidate.Unbounded && source.Bits == candidate.Bits
}

// Mismatch says why the two sides cannot even be compared.
func (p Pair) Mismatch() string {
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

// maxRelativeError catches a weight whose scales are so wrong that the bounds on its elements mean nothing.
// A correct 4-bit weight has an error near 0.1.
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

// Within passes a weight whose relative error is at most limit.
func (p Pair) Within(difference quant.Error, limit float64) Result {
	if !(difference.Relative() <= limit) {
		return Result{Fault: fmt.Sprintf("%s differs from the source by %.0f%% of its norm",
			p.Source.Name, 100*difference.Relative())}
	}
	return Result{Row: p.Row(difference)}
}

// Release drops both sides from resident memory.
func (p Pair) Release() {
	p.Source.Release()
	p.Candidate.Release()
}

// WithSpan keeps count elements of both sides, from first on, in memory while use reads them.
func (p Pair) WithSpan(first, count int, use func()) {
	for _, weight := range []*codec.Weight{p.Source, p.Candidate} {
		span := weight.Span(first, count)
		paging.Prefetch(span)
		defer paging.Release(span)
	}
	use()
}

// DecodeAll returns every value of a small weight, such as a norm or a bias.
func DecodeAll(weight *codec.Weight) ([]float32, error) {
	decoder, err := weight.Decoder()
	if err != nil {
		return nil, err
	}
	defer weight.Release()
	values := make([]float32, weight.Elements())
	decoder.Decode(quant.Fast, values, 0)
	return values, nil
}

// comparer is the stream.Handler of one pair.
type comparer struct {
	Pair
	source, candidate codec.Decoder
	// mustEqual is set for a repacked weight.
	mustEqual bool
	outcomes  []outcome
	result    *Result
}

func newComparer(pair Pair, result *Result) (stream.Handler, error) {
	c := &comparer{Pair: pair, mustEqual: pair.IsRepacked(), result: result}
	c.outcomes = make([]outcome, stream.Chunks(pair.Source.Elements()))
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
	c.WithSpan(chunk.First, chunk.Count, func() { err = c.compare(chunk, scratch) })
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
		sourceErr := c.decodeAgain(c.source, source, again, first)
		candidateErr := c.decodeAgain(c.candidate, decoded, again, first)
		if err := cmp.Or(sourceErr, candidateErr); err != nil {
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
	return fmt.Errorf("this CPU's vector code decodes %s%v as %g, and portable code as %g; "+
		"REQUANT_SIMD=portable avoids it", c.Source.Name, c.Source.Position(first+bad), fast[bad], portable[bad])
}

// isSampled picks a weight's first and last tiles, and one in some hundreds between.
// The stride is prime, so the picks fall at every place in a row.
func (c *comparer) isSampled(first, count int) bool {
	const stride = 509
	return first/stream.TileSize%stride == 0 || first+count == c.Source.Elements()
}

func (c *comparer) Finish() error {
	c.Release()
	var total quant.Error
	for _, chunk := range c.outcomes {
		if chunk.fault != "" {
			c.result.Fault = chunk.fault
			return nil
		}
		total.Add(chunk.Error)
	}
	c.result.Row = c.Row(total)
	if c.Candidate.IsPacked() {
		*c.result = c.Within(total, maxRelativeError)
	}
	return nil
}
