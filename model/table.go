package model

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/tensor"
)

// Rows implements Weights.
func (l *loadedWeights) Rows(table Parameter, rows []int32, first, count int) *tensor.Tensor {
	values, err := readRows(l.model.weight(table.Name), rows, first, count)
	if err != nil {
		panic(&tensor.Error{Op: "rows", Err: err})
	}
	return tensor.FromSlice(l.model.Device, values, len(rows), count)
}

// readRows decodes count columns, from first on, of some rows of a table that may be larger than memory.
// It reads each row once, in the order of the file, and releases the pages behind it.
func readRows(table *codec.Weight, rows []int32, first, count int) ([]float32, error) {
	beginReading(table)
	defer endReading(table)
	decode, err := spanDecoderOf(table)
	if err != nil {
		return nil, err
	}
	order := make([]int, len(rows))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(rows[a], rows[b]) })

	values := make([]float32, len(rows)*count)
	var decoded []float32
	for place, i := range order {
		dst := values[i*count:][:count]
		if place > 0 && rows[i] == rows[order[place-1]] {
			copy(dst, decoded)
			continue
		}
		start := int(rows[i])*table.Shape[1] + first
		span := table.Span(start, count)
		paging.Prefetch(span)
		decode(dst, start)
		paging.Release(span)
		decoded = dst
	}
	return values, nil
}

// spanDecoderOf is decoderOf for a caller that holds each span while it is decoded.
func spanDecoderOf(weight *codec.Weight) (func(dst []float32, first int), error) {
	if weight.IsPacked() {
		return decoderOf(weight)
	}
	decoder, err := weight.SpanDecoder()
	return func(dst []float32, first int) { decoder.Decode(quant.Fast, dst, first) }, err
}
