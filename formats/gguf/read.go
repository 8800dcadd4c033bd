package gguf

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"reflect"
	"slices"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/storage"
)

// maxHeaderBytes is several times the size of the largest vocabularies.
const maxHeaderBytes = 100_000_000

var errTruncated = errors.New("truncated; download or copy it again")

// Open checks the header of a file or URL, whose tensors are then mapped or fetched like those of a safetensors file.
func Open(ctx context.Context, store storage.Reader, path string) (*safetensors.File, Metadata, error) {
	metadata := Metadata{}
	file, err := safetensors.OpenViews(ctx, store, path, func(input *storage.Input) ([]safetensors.View, error) {
		r := &reader{source: input.Stream(), size: input.Size()}
		return r.header(metadata)
	})
	return file, metadata, err
}

// reader decodes a header. It keeps the first error, after which every value reads as zero.
type reader struct {
	source       *bufio.Reader
	offset, size int64
	err          error
}

func (r *reader) fail(format string, args ...any) { r.err = cmp.Or(r.err, fmt.Errorf(format, args...)) }

func (r *reader) header(metadata Metadata) ([]safetensors.View, error) {
	if err := r.checkStart(); err != nil {
		return nil, err
	}
	const leastTensorBytes, leastPairBytes = 24, 13
	tensors := r.count("tensors", leastTensorBytes)
	pairs := r.count("metadata keys", leastPairBytes)
	for i := 0; i < pairs && r.err == nil; i++ {
		key := r.text()
		if metadata[key] != nil {
			r.fail("the metadata key %.80q appears twice", key)
		}
		metadata[key] = r.value()
	}
	var views []safetensors.View
	for i := 0; i < tensors && r.err == nil; i++ {
		views = append(views, r.tensor())
	}
	if r.err != nil {
		return nil, r.err
	}
	return views, r.place(views, metadata)
}

func (r *reader) checkStart() error {
	start, err := r.source.Peek(int(min(64, r.size)))
	switch cause := storage.FailedDownload(start); {
	case err != nil:
		return err
	case cause != "":
		return errors.New(cause)
	case string(r.bytes(len(magic))) != magic:
		return errors.New("not a GGUF file")
	}
	switch found := number[uint32](r); {
	case found == 2, found == version: // version 3 only added big-endian files
	case bits.ReverseBytes32(found) == version:
		r.fail("a big-endian GGUF file, which requant cannot read")
	default:
		r.fail("GGUF version %d, and requant reads 2 and %d", found, version)
	}
	return r.err
}

// bytes returns count bytes, which are zeros after an error.
func (r *reader) bytes(count int) []byte {
	data := make([]byte, count)
	switch r.offset += int64(count); {
	case r.err != nil:
	case r.offset > r.size:
		r.err = errTruncated
	case r.offset > maxHeaderBytes:
		r.fail("the header is over the limit of %d bytes", maxHeaderBytes)
	default:
		_, r.err = io.ReadFull(r.source, data)
	}
	return data
}

func number[T uint32 | uint64](r *reader) (value T) {
	_, _ = binary.Decode(r.bytes(binary.Size(value)), binary.LittleEndian, &value) // there are enough bytes
	return value
}

// count reads the length of a list, and refuses one that cannot fit in the file, before anything is allocated for it.
func (r *reader) count(items string, leastItemBytes int) int {
	count := number[uint64](r)
	if r.err == nil && count > uint64(min(r.size, maxHeaderBytes)-r.offset)/uint64(leastItemBytes) {
		r.fail("damaged or truncated: the header counts %d %s, which cannot fit in this file of %d bytes",
			count, items, r.size)
	}
	if r.err != nil {
		return 0
	}
	return int(count)
}

func (r *reader) text() string { return string(r.bytes(r.count("bytes of text", 1))) }

func (r *reader) value() any {
	code := number[uint32](r)
	isArray := code == arrayCode
	if isArray {
		code = number[uint32](r)
	}
	if code >= uint32(len(valueTypes)) || code == arrayCode {
		r.fail("damaged: the metadata has a value of type %d", code)
		return nil
	}
	kind, count, itemBytes := valueTypes[code], 1, int(valueTypes[code].Size())
	if kind.Kind() == reflect.String {
		itemBytes = 8 // its length
	}
	if isArray {
		count = r.count("items of a list", itemBytes)
	}
	items := reflect.MakeSlice(reflect.SliceOf(kind), count, count)
	if texts, areTexts := items.Interface().([]string); areTexts {
		for i := range texts {
			texts[i] = r.text()
		}
	} else {
		_, _ = binary.Decode(r.bytes(count*itemBytes), binary.LittleEndian, items.Interface()) // there are enough bytes
	}
	if isArray {
		return items.Interface()
	}
	return items.Index(0).Interface()
}

// tensor reads one entry. Its Start still counts from the start of the data.
func (r *reader) tensor() (view safetensors.View) {
	view.Name = r.text()
	axes := number[uint32](r)
	if axes > maxAxes {
		r.fail("damaged: tensor %.80q has %d axes", view.Name, axes)
		return view
	}
	elements := 1
	for range axes {
		length := number[uint64](r)
		// No type takes less than a bit for each element.
		if length == 0 || length > uint64(8*r.size/int64(elements)) {
			r.fail("damaged or truncated: tensor %.80q has an axis of length %d, in a file of %d bytes",
				view.Name, length, r.size)
			return view
		}
		view.Shape, view.Strides = slices.Insert(view.Shape, 0, int(length)), slices.Insert(view.Strides, 0, elements)
		elements *= int(length)
	}
	code := number[uint32](r)
	for dtype, known := range tensorCodes {
		if code == known {
			view.DType = dtype
		}
	}
	if view.DType == "" {
		r.fail("tensor %.80q has ggml type %d, and requant reads only GGUF files of F32, F16 and BF16", view.Name, code)
	}
	view.Start = int64(number[uint64](r))
	return view
}

// place checks that the tensors follow each other as llama.cpp requires, and makes their offsets absolute.
func (r *reader) place(views []safetensors.View, metadata Metadata) error {
	stated, _ := cmp.Or[any](metadata["general.alignment"], uint32(defaultAlignment)).(uint32)
	if bits.OnesCount32(stated) != 1 {
		return errors.New("general.alignment is not a power of two")
	}
	alignment := int64(stated)
	dataStart := r.offset + padding(r.offset, alignment)
	position := dataStart
	for i, view := range views {
		if view.Start != position-dataStart {
			return fmt.Errorf("damaged: tensor %.80q does not start where the one before it ends", view.Name)
		}
		end := position + view.Bytes()
		if end > r.size {
			return fmt.Errorf("tensor %.80q ends at byte %d of a file of %d: %w", view.Name, end, r.size, errTruncated)
		}
		views[i].Start, views[i].End = position, end
		position = end + padding(end, alignment)
	}
	return nil
}
