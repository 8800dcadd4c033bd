// Package convert writes the files of an output into the work folder.
package convert

import (
	"context"
	"math"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
)

// Shard makes one unit by streaming: each tile of the source is decoded and encoded while it is in the cache.
func Shard(ctx context.Context, j *work.Job, task job.UnitTask, progress stream.Progress) (job.Unit, error) {
	if unit, found, err := Reuse(ctx, j, task.Index); found || err != nil {
		return unit, err
	}
	entries, weights := j.Plan.Units[task.Index].Weights, j.Weights(task.Index)
	attempt, err := NewAttempt(ctx, j, task)
	if err != nil {
		return job.Unit{}, err
	}
	defer attempt.Close()

	elements := make([]int, len(weights))
	for i, weight := range weights {
		elements[i] = weight.Elements()
	}
	err = stream.Run(ctx, elements, func(i int) (stream.Handler, error) {
		return newWriter(attempt, weights[i], j.Plan.EncodingOf(entries[i]))
	}, progress.Part(0, 2))
	if err != nil {
		return job.Unit{}, err
	}
	return attempt.Finish(ctx, ReadBack(weights, entries, progress.Part(1, 2)))
}

func newWriter(attempt *Attempt, weight *codec.Weight, encoding codec.Encoding) (stream.Handler, error) {
	if encoding == nil {
		return &copier{weight, attempt.file, attempt.layout.Offsets[weight.Name]}, nil
	}
	decoder, err := weight.Decoder()
	return &transcoder{attempt, weight, decoder, encoding, encoding.NewEncoder(weight)}, err
}

// transcoder writes one float weight in another format, or in the same.
type transcoder struct {
	attempt  *Attempt
	weight   *codec.Weight
	decoder  codec.Decoder
	encoding codec.Encoding
	encoder  codec.Encoder
}

func (t *transcoder) Chunk(chunk stream.Chunk, scratch *stream.Scratch) error {
	source := t.weight.Span(chunk.First, chunk.Count)
	safetensors.Prefetch(source)
	defer safetensors.Release(source)
	limit, start := t.encoding.Range(t.weight), t.encoder.Offset(chunk.First)
	for first, count := range chunk.Tiles() {
		values := scratch.Tiles[0][:count]
		t.decoder.Decode(quant.Fast, values, first)
		if bad := quant.Fast.FirstBeyond(values, limit); bad >= 0 {
			return t.refuseValue(values[bad], first+bad)
		}
		t.encoder.Encode(quant.Fast, scratch.Bytes[t.encoder.Offset(first)-start:t.encoder.Offset(first+count)-start], values, first)
	}
	return t.attempt.WriteTensor(t.encoding.Tensors(t.weight)[0].Name, start, scratch.Bytes[:t.encoder.Offset(chunk.First+chunk.Count)-start])
}

func (t *transcoder) refuseValue(value float32, element int) error {
	at := t.weight.Position(element)
	if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
		return t.weight.Refuse("holds %v at %v: the source is damaged", value, at)
	}
	return t.weight.Refuse("holds %g at %v, which overflows %v; --to bf16 or f32 has the range", value, at, t.encoding.Range(t.weight))
}

func (t *transcoder) Finish() error {
	defer t.weight.Release()
	tensors := t.encoding.Tensors(t.weight)
	for i, data := range t.encoder.Finish() {
		if err := t.attempt.WriteTensor(tensors[i+1].Name, 0, data); err != nil {
			return err
		}
	}
	return nil
}

// copier writes the bytes of a weight that no encoding applies to.
type copier struct {
	weight *codec.Weight
	file   storage.File
	offset int64
}

func (c *copier) Chunk(chunk stream.Chunk, _ *stream.Scratch) error {
	data := c.weight.Span(chunk.First, chunk.Count)
	safetensors.Prefetch(data)
	defer safetensors.Release(data)
	_, err := c.file.WriteAt(data, c.offset+int64(len(c.weight.Span(0, chunk.First))))
	return err
}

func (*copier) Finish() error { return nil }
