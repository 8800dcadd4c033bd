package calibrate

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

const (
	// storageSlack is the relative error that storing a folded value or a step in 16 bits may add, with a margin.
	storageSlack = 0x1p-7
	// underflowSlack is the same for a value that F16 holds only as a subnormal.
	underflowSlack = round.MaxScale * 0x1p-24
)

// verify is the convert.Verifier of a block. Each weight must decode to exactly the values that calibration
// chose and, with its folding undone, be no further from the source than plain rounding would leave it.
// Tuned weights make up for other layers, and so are judged by what the whole block does.
func (b *block) verify(_ context.Context, written *codec.Model) (*validate.Comparison, error) {
	verdicts := make([]verdict, len(b.params))
	err := b.eachParam(func(i int, p *param) (err error) {
		stored, found := written.Weight(p.Name)
		if !found || stored.Format != p.To {
			return fmt.Errorf("%s was not written as %s", p.Name, p.To)
		}
		verdicts[i], err = b.verifyParam(p, stored)
		return err
	})
	if err != nil {
		return nil, err
	}
	comparison := &validate.Comparison{}
	for _, v := range verdicts {
		if v.fault != "" {
			comparison.Fail(v.fault)
		} else {
			comparison.Pass(v.row)
		}
	}
	if b.tuning != nil && b.tuning.KeptStep > 0 {
		return comparison, b.verifyTuned(written, comparison)
	}
	return comparison, nil
}

// verdict is a weight's row in the report, or its fault.
type verdict struct {
	row   report.Tensor
	fault string
}

func (b *block) verifyParam(p *param, stored *codec.Weight) (v verdict, err error) {
	defer p.source.Release()
	defer stored.Release()
	decoder, err := stored.Decoder()
	if err != nil {
		return v, err
	}
	decode := func(dst []float32, first int) { decoder.Decode(quant.Fast, dst, first) }
	sum, err := checksum(b.ctx, stored.Elements(), decode)
	if err != nil {
		return v, err
	}
	if sum != p.checksum {
		return verdict{fault: p.Name + " does not decode to the values that calibration chose"}, nil
	}
	candidate, err := readBack(p.dev, stored)
	if err != nil {
		return v, err
	}
	source := p.effective(p.weight)
	d, err := source.Compare(b.ctx, p.dev, p.effective(candidate), p.scales, p.heldOut)
	if err != nil {
		return v, err
	}
	relative := relativeError(d.SumSquares, d.SourceSumSquares)
	outputError := relativeError(d.Output, p.errors.Signal)
	plainError := relativeError(p.errors.Plain, p.errors.Signal)
	switch {
	case p.quantized && !p.isTuned && !(outputError <= plainError+storageSlack):
		v.fault = fmt.Sprintf("%s, unfolded, is off by %.3g of its outputs on held-out tokens, "+
			"and plain rounding by only %.3g", p.Name, outputError, plainError)
	case !p.quantized && !p.isTuned && !(relative <= storageSlack || d.Max <= underflowSlack):
		v.fault = fmt.Sprintf("%s, unfolded, differs from the source by %.3g of its norm", p.Name, relative)
	default:
		v.row = validate.Pair{Source: p.source, Candidate: stored}.Row(d.Error)
		v.row.RelativeError = relative
	}
	return v, nil
}

// readBack gives a device the rows of a written weight. A packed one goes to it as it is, for as long as the scope.
func readBack(dev *tensor.Device, stored *codec.Weight) (round.Weight, error) {
	if !stored.IsPacked() {
		return reader(dev, stored)
	}
	packed, err := stored.Packed()
	if err != nil {
		return round.Weight{}, err
	}
	return round.Weight{Rows: dev.BorrowPacked(packed).Unpack}, nil
}

// relativeError takes two sums of squares. It is finite even where the source gives nothing but zeros.
func relativeError(errors, source float64) float64 {
	if source == 0 {
		source = 1
	}
	return math.Sqrt(errors / source)
}

// checksum adds up the hashes of the tiles that decode yields, each seeded by its place.
func checksum(ctx context.Context, elements int, decode func(dst []float32, first int)) (uint64, error) {
	var sum atomic.Uint64
	err := stream.Each(ctx, stream.Chunks(elements), func(i int, scratch *stream.Scratch) error {
		start := i * stream.ChunkSize
		chunk := stream.Chunk{First: start, Count: min(stream.ChunkSize, elements-start)}
		for first, count := range chunk.Tiles() {
			values := scratch.Tiles[0][:count]
			decode(values, first)
			sum.Add(xxh3.HashSeed(unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*count), uint64(first)))
		}
		return nil
	})
	return sum.Load(), err
}
