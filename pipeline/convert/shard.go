// Package convert writes the files of an output into the work folder.
package convert

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/tensor"
)

// Shard makes one unit by streaming: each tile of the source is decoded and encoded while it is in the cache.
func Shard(ctx context.Context, j *work.Job, task job.UnitTask, progress stream.Progress) (job.Unit, error) {
	if unit, found, err := Reuse(ctx, j, task.Index, reencodesEqual(ctx, j, task.Index, progress)); found || err != nil {
		return unit, err
	}
	attempt, err := NewAttempt(ctx, j, task)
	if err != nil {
		return job.Unit{}, err
	}
	defer attempt.Close()
	if err := encodeUnit(ctx, j, task.Index, attempt, progress.Part(0, 2)); err != nil {
		return job.Unit{}, err
	}
	return attempt.Finish(ctx, ReadBack(j.Weights(task.Index), j.Plan.Units[task.Index].Weights, progress.Part(1, 2)))
}

// tensorWriter takes bytes of a tensor, from an offset into it.
type tensorWriter interface {
	WriteTensor(name string, offset int, data []byte) error
}

func encodeUnit(ctx context.Context, j *work.Job, index int, out tensorWriter, progress stream.Progress) error {
	entries, weights := j.Plan.Units[index].Weights, j.Weights(index)
	elements := make([]int, len(weights))
	for i, weight := range weights {
		elements[i] = weight.Elements()
	}
	return stream.Run(ctx, elements, func(i int) (stream.Handler, error) {
		return newWriter(out, weights[i], j.Plan.FormatOf(entries[i]))
	}, progress)
}

func newWriter(shard tensorWriter, weight *codec.Weight, format codec.Format) (stream.Handler, error) {
	out := destination{shard, weight, format.Tensors(weight)}
	switch format := format.(type) {
	case codec.Copy:
		return &copier{out}, nil
	case codec.Repacking:
		codes, err := format.NewRepacker(weight)
		return &repacker{out, codes}, err
	case codec.Streamed:
		decoder, err := weight.SpanDecoder()
		return &transcoder{out, decoder, format.NewEncoder(weight), format.Range(weight)}, err
	}
	return nil, fmt.Errorf("%s cannot be written as %s without calibration", weight.Name, format.Name())
}

// destination is the tensors that one weight is written to.
type destination struct {
	shard   tensorWriter
	weight  *codec.Weight
	tensors []safetensors.Info
}

func (d destination) writeElements(offset int, data []byte) error {
	return d.shard.WriteTensor(d.tensors[0].Name, offset, data)
}

// finish writes the tensors after the first.
func (d destination) finish(tables [][]byte) error {
	defer d.weight.Release()
	for i, data := range tables {
		if err := d.shard.WriteTensor(d.tensors[i+1].Name, 0, data); err != nil {
			return err
		}
	}
	return nil
}

// transcoder writes one float weight in another format, or in the same.
type transcoder struct {
	destination
	decoder codec.Decoder
	encoder codec.Encoder
	// limit is the dtype in which values must be finite.
	limit tensor.DType
}

func (t *transcoder) Chunk(chunk stream.Chunk, scratch *stream.Scratch) error {
	surveyor, needsSurvey := t.encoder.(codec.Surveyor)
	if !needsSurvey {
		return t.withSource(chunk, func() error { return t.encode(chunk, scratch) })
	}
	for band := range chunk.Bands(surveyor.BandSize(), t.weight.Elements()) {
		err := t.withSource(band, func() error {
			for first, count := range band.Tiles() {
				values := scratch.Tiles[0][:count]
				t.decoder.Decode(quant.Fast, values, first)
				surveyor.Survey(quant.Fast, values, first)
			}
			surveyor.Settle(band.First)
			return t.encode(band, scratch)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// withSource keeps a run of the source in memory while use reads it.
func (d destination) withSource(run stream.Chunk, use func() error) error {
	source := d.weight.Span(run.First, run.Count)
	paging.Prefetch(source)
	defer paging.Release(source)
	return use()
}

// encode writes a run of any length, as much as a chunk at a time.
func (t *transcoder) encode(run stream.Chunk, scratch *stream.Scratch) error {
	for from, end := run.First, run.First+run.Count; from < end; from += stream.ChunkSize {
		chunk, start := stream.Chunk{First: from, Count: min(stream.ChunkSize, end-from)}, t.encoder.Offset(from)
		for first, count := range chunk.Tiles() {
			values := scratch.Tiles[0][:count]
			t.decoder.Decode(quant.Fast, values, first)
			if bad := t.firstRefused(values); bad >= 0 {
				return t.refuseValue(values[bad], first+bad)
			}
			codes := scratch.Bytes[t.encoder.Offset(first)-start : t.encoder.Offset(first+count)-start]
			t.encoder.Encode(quant.Fast, codes, values, first)
		}
		if err := t.writeElements(start, scratch.Bytes[:t.encoder.Offset(from+chunk.Count)-start]); err != nil {
			return err
		}
	}
	return nil
}

// firstRefused returns the index of the first value that the output must not hold, or -1.
func (t *transcoder) firstRefused(values []float32) int {
	bad := quant.Fast.FirstBeyond(values, t.limit)
	if bad >= 0 && t.weight.MayBeInfinite() {
		return slices.IndexFunc(values, func(value float32) bool { return math.IsNaN(float64(value)) })
	}
	return bad
}

func (t *transcoder) refuseValue(value float32, element int) error {
	at := t.weight.Position(element)
	if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
		return t.weight.Refuse("holds %v at %v: the source is damaged", value, at)
	}
	return t.weight.Refuse("holds %g at %v, which overflows %v; --to bf16 or f32 has the range", value, at, t.limit)
}

func (t *transcoder) Finish() error { return t.finish(t.encoder.Finish()) }

// repacker moves the codes of a quantized weight into another layout.
type repacker struct {
	destination
	codes codec.Repacker
}

func (r *repacker) Chunk(chunk stream.Chunk, scratch *stream.Scratch) error {
	for strip := range chunk.Bands(r.codes.StripSize(), r.weight.Elements()) {
		if err := r.writeElements(r.codes.Strip(scratch.Bytes, strip.First)); err != nil {
			return err
		}
	}
	return nil
}

func (r *repacker) Finish() error { return r.finish(r.codes.Tables()) }

// copier writes the bytes of a weight unchanged.
type copier struct{ destination }

func (c *copier) Chunk(chunk stream.Chunk, _ *stream.Scratch) error {
	return c.withSource(chunk, func() error {
		return c.writeElements(chunk.First*c.weight.CodeBits()/8, c.weight.Span(chunk.First, chunk.Count))
	})
}

func (c *copier) Finish() error { return c.finish(nil) }
