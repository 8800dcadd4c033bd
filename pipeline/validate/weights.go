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
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
)

// Pair is a weight as the source and the candidate store it.
type Pair struct{ Source, Candidate *codec.Weight }

// Comparison is the outcome of comparing weights.
type Comparison struct {
	report.Weights
	// Tensors has a row for each weight that matched.
	Tensors []report.Tensor
}

// Pass counts a weight that matches its source.
func (c *Comparison) Pass(row report.Tensor) {
	c.Add(report.Weights{Checked: 1, Worst: row.Name, WorstRelativeError: row.RelativeError})
	c.Tensors = append(c.Tensors, row)
}

// CompareWeights decodes every element of both sides, and holds the candidate's to what its format allows.
func CompareWeights(ctx context.Context, pairs []Pair, progress stream.Progress) (*Comparison, error) {
	comparison := &Comparison{}
	pairs = slices.DeleteFunc(slices.Clone(pairs), func(pair Pair) bool {
		fault := pair.mismatch()
		if fault != "" {
			comparison.Fail(fault)
		}
		return fault != ""
	})
	elements, outcomes := make([]int, len(pairs)), make([][]outcome, len(pairs))
	for i, pair := range pairs {
		elements[i] = pair.Source.Elements()
		outcomes[i] = make([]outcome, stream.Chunks(elements[i]))
	}
	err := stream.Run(ctx, elements, func(i int) (stream.Handler, error) { return newComparer(pairs[i], outcomes[i]) }, progress)
	if err != nil {
		return nil, err
	}
	for i, pair := range pairs {
		comparison.conclude(pair, outcomes[i])
	}
	return comparison, nil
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

func (c *Comparison) conclude(pair Pair, chunks []outcome) {
	var total quant.Error
	for _, chunk := range chunks {
		if chunk.fault != "" {
			c.Fail(chunk.fault)
			return
		}
		total.Add(chunk.Error)
	}
	if pair.Candidate.IsPacked() && !(total.Relative() <= maxRelativeError) {
		c.Fail(fmt.Sprintf("%s differs from the source by %.0f%% of its norm", pair.Source.Name, 100*total.Relative()))
		return
	}
	c.Pass(report.Tensor{
		Name: pair.Source.Name, SourceFormat: pair.Source.Format, Format: pair.Candidate.Format,
		Elements: int64(pair.Source.Elements()), Bytes: pair.Candidate.Bytes(), RelativeError: total.Relative(), MaxError: total.Max,
	})
}

type comparer struct {
	Pair
	source, candidate codec.Decoder
	outcomes          []outcome
}

func newComparer(pair Pair, outcomes []outcome) (stream.Handler, error) {
	c := &comparer{Pair: pair, outcomes: outcomes}
	if !pair.Source.IsFloat() {
		return c, nil
	}
	var err error
	if c.source, err = pair.Source.Decoder(); err != nil {
		return nil, err
	}
	c.candidate, err = pair.Candidate.Decoder()
	return c, err
}

func (c *comparer) Chunk(chunk stream.Chunk, scratch *stream.Scratch) error {
	source, candidate := c.Source.Span(chunk.First, chunk.Count), c.Candidate.Span(chunk.First, chunk.Count)
	for _, span := range [][]byte{source, candidate} {
		safetensors.Prefetch(span)
		defer safetensors.Release(span)
	}
	result := &c.outcomes[chunk.Index]
	if c.source == nil {
		if !bytes.Equal(source, candidate) {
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
	c.Source.Release()
	c.Candidate.Release()
	return nil
}
