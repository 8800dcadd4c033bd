package safetensors

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/storage"
)

// Layout fixes where everything in a new file goes, so that tensors can be written in any order.
type Layout struct {
	Header  []byte           // the start of the file, length prefix included
	Offsets map[string]int64 // of each tensor's data, from the start of the file
	Size    int64            // of the whole file
}

// NewLayout lays tensors out byte for byte as the reference writer does with the metadata {"format":"pt"}.
func NewLayout(tensors []Info) (*Layout, error) {
	const usualEntryBytes = 128
	offsets := make(map[string]int64, len(tensors))
	header := make([]byte, prefixBytes, (len(tensors)+1)*usualEntryBytes)
	header = append(header, `{"`+metadataKey+`":{"format":"pt"}`...)
	var end int64
	for _, tensor := range inDataOrder(tensors) {
		if err := tensor.check(); err != nil {
			return nil, fmt.Errorf("tensor %q: %w", tensor.Name, err)
		}
		if _, taken := offsets[tensor.Name]; taken || tensor.Name == metadataKey || !utf8.ValidString(tensor.Name) {
			return nil, fmt.Errorf("tensor %q: the name is repeated, reserved or not UTF-8", tensor.Name)
		}
		if tensor.Bytes() > math.MaxInt64-prefixBytes-maxHeaderBytes-end {
			return nil, fmt.Errorf("tensor %q: the size of the file overflows", tensor.Name)
		}
		offsets[tensor.Name] = end
		header = appendEntry(header, tensor, end)
		end += tensor.Bytes()
	}
	header = append(header, '}')
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	length := len(header) - prefixBytes
	if length > maxHeaderBytes {
		return nil, fmt.Errorf("a header of %d bytes is over the limit of %d", length, maxHeaderBytes)
	}
	binary.LittleEndian.PutUint64(header, uint64(length))
	for name := range offsets {
		offsets[name] += int64(len(header))
	}
	return &Layout{Header: header, Offsets: offsets, Size: int64(len(header)) + end}, nil
}

// Write writes a whole file in order, asking data for each tensor's bytes in turn.
func Write(w io.Writer, tensors []Info, data func(Info) []byte) error {
	layout, err := NewLayout(tensors)
	if err != nil {
		return err
	}
	if _, err := w.Write(layout.Header); err != nil {
		return err
	}
	for _, tensor := range inDataOrder(tensors) {
		content := data(tensor)
		if int64(len(content)) != tensor.Bytes() {
			return fmt.Errorf("tensor %q: %s %v takes %d bytes, not %d",
				tensor.Name, tensor.DType, tensor.Shape, tensor.Bytes(), len(content))
		}
		if _, err := w.Write(content); err != nil {
			return err
		}
	}
	return nil
}

// Writer is a new file in a store, whose header has been written. The caller writes the tensors and finishes it.
type Writer struct {
	storage.File
	*Layout
}

// Create starts a file of some tensors.
func Create(ctx context.Context, store storage.Store, path string, tensors []Info) (*Writer, error) {
	layout, err := NewLayout(tensors)
	if err != nil {
		return nil, err
	}
	file, err := store.Create(ctx, path, layout.Size)
	if err != nil {
		return nil, err
	}
	if _, err := file.WriteAt(layout.Header, 0); err != nil {
		file.Close()
		return nil, err
	}
	return &Writer{file, layout}, nil
}

// WriteTensor writes bytes of a tensor, from an offset into it.
func (w *Writer) WriteTensor(name string, offset int, data []byte) error {
	_, err := w.WriteAt(data, w.Offsets[name]+int64(offset))
	return err
}

func inDataOrder(tensors []Info) []Info {
	sorted := slices.Clone(tensors)
	slices.SortFunc(sorted, func(a, b Info) int {
		if a.DType == b.DType {
			return strings.Compare(a.Name, b.Name)
		}
		return cmp.Compare(slices.Index(writeOrder, a.DType), slices.Index(writeOrder, b.DType))
	})
	return sorted
}

func appendEntry(header []byte, tensor Info, offset int64) []byte {
	header = jsontext.AppendQuoted(append(header, ','), tensor.Name)
	header = append(header, `:{"dtype":"`...)
	header = append(header, tensor.DType...)
	header = append(header, `","shape":[`...)
	for axis, length := range tensor.Shape {
		if axis > 0 {
			header = append(header, ',')
		}
		header = strconv.AppendInt(header, int64(length), 10)
	}
	header = strconv.AppendInt(append(header, `],"data_offsets":[`...), offset, 10)
	header = strconv.AppendInt(append(header, ','), offset+tensor.Bytes(), 10)
	return append(header, "]}"...)
}
