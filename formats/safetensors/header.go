package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/storage"
)

const (
	prefixBytes    = 8
	maxHeaderBytes = 100_000_000
	maxAxes        = 64 // as in NumPy and PyTorch
	metadataKey    = "__metadata__"
)

// parse checks and describes the whole file, given its start as far as the header's end.
func (f *File) parse(head []byte) error {
	header, err := cutHeader(head)
	if err != nil {
		return err
	}
	reader := jsontext.NewReader(header)
	err = f.readEntries(reader)
	if malformed := reader.Finish(); malformed != nil {
		return fmt.Errorf("the header is %w", malformed)
	}
	if err != nil {
		return err
	}
	f.header, f.byName = header, make(map[string]*Tensor, len(f.tensors))
	for i, tensor := range f.tensors {
		f.byName[tensor.Name] = tensor
		if len(f.byName) <= i {
			return fmt.Errorf("%q appears twice in the header", tensor.Name)
		}
	}
	return placeTensors(f.tensors, int64(prefixBytes+len(header)), int64(len(f.Bytes())))
}

func (f *File) readEntries(reader *jsontext.Reader) (err error) {
	for name := range reader.Members() {
		if string(name) == metadataKey {
			if f.metadata != nil {
				return fmt.Errorf("%q appears twice in the header", name)
			}
			if f.metadata, err = parseMetadata(reader.Value()); err != nil {
				return err
			}
			continue
		}
		tensor, err := readTensor(string(name), reader)
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
		tensor.file = f
		f.tensors = append(f.tensors, tensor)
	}
	return nil
}

func cutHeader(content []byte) ([]byte, error) {
	var length uint64
	if len(content) >= prefixBytes {
		length = binary.LittleEndian.Uint64(content)
		if length > 0 && length <= min(maxHeaderBytes, uint64(len(content)-prefixBytes)) {
			return content[prefixBytes : prefixBytes+length], nil
		}
	}
	if cause := storage.FailedDownload(content); cause != "" {
		return nil, errors.New(cause)
	}
	switch {
	case len(content) < prefixBytes:
		return nil, fmt.Errorf("truncated: the file has only %d bytes", len(content))
	case length == 0:
		return nil, errors.New("the file starts with zeros, as an unfinished download does")
	case length <= maxHeaderBytes && bytes.HasPrefix(content[prefixBytes:], []byte("{")):
		return nil, fmt.Errorf("truncated: a header of %d bytes in a file of %d", length, len(content))
	case bytes.HasPrefix(content, []byte("PK\x03\x04")), content[0] == 0x80 && content[1] >= 2 && content[1] <= 5:
		return nil, errors.New("a PyTorch pickle or zip archive, not a safetensors file; " +
			"if torch.save wrote it, name it pytorch_model.bin")
	case bytes.HasPrefix(content, []byte("GGUF")):
		return nil, errors.New("a GGUF file, not a safetensors file")
	case length <= maxHeaderBytes:
		return nil, fmt.Errorf("not a safetensors file, or truncated: a header of %d bytes in a file of %d",
			length, len(content))
	}
	return nil, fmt.Errorf("not a safetensors file: a header of %d bytes is over the limit of %d", length, maxHeaderBytes)
}

func parseMetadata(object []byte) (map[string]string, error) {
	if !jsontext.IsObject(object) && !jsontext.IsNull(object) {
		return nil, errors.New("the header's metadata is not an object")
	}
	metadata := map[string]string{}
	for key, value := range jsontext.Members(object) {
		text, ok := jsontext.String(value)
		if !ok {
			return nil, fmt.Errorf("the header's metadata %q is not a string", key)
		}
		metadata[key] = text
	}
	return metadata, nil
}

// readTensor reads one entry. The offset that it returns still counts from the start of the data.
func readTensor(name string, reader *jsontext.Reader) (*Tensor, error) {
	var dtypeText, shapeText, offsetsText []byte
	for key := range reader.Members() {
		value := reader.Value()
		var field *[]byte
		switch string(key) {
		case "dtype":
			field = &dtypeText
		case "shape":
			field = &shapeText
		case "data_offsets":
			field = &offsetsText
		default:
			continue
		}
		if *field != nil {
			return nil, fmt.Errorf("%s appears twice", key)
		}
		*field = value
	}
	dtype, ok := jsontext.String(dtypeText)
	if !ok {
		return nil, errors.New("dtype is missing or not a string")
	}
	shape, ok := parseCounts(shapeText, maxAxes)
	if !ok {
		return nil, fmt.Errorf("shape is not a list of at most %d lengths", maxAxes)
	}
	offsets, ok := parseCounts(offsetsText, 2)
	if !ok || len(offsets) != 2 || offsets[1] < offsets[0] {
		return nil, errors.New("data_offsets is not an ascending pair of offsets")
	}
	info := Info{Name: name, DType: DType(dtype), Shape: shape}
	if err := info.check(); err != nil {
		return nil, err
	}
	if size := int64(offsets[1] - offsets[0]); size != info.Bytes() {
		return nil, fmt.Errorf("%s %v takes %d bytes, but data_offsets spans %d", info.DType, shape, info.Bytes(), size)
	}
	return &Tensor{Info: info, Offset: int64(offsets[0])}, nil
}

func parseCounts(array []byte, limit int) ([]int, bool) {
	counts := make([]int, 0, 2)
	for element := range jsontext.Elements(array) {
		count, err := strconv.ParseUint(string(element), 10, strconv.IntSize-1)
		if err != nil || len(counts) == limit {
			return nil, false
		}
		counts = append(counts, int(count))
	}
	return counts, jsontext.IsArray(array)
}

// placeTensors sorts tensors into data order, checks that they tile the data exactly, and makes their
// offsets count from the start of the file.
func placeTensors(tensors []*Tensor, dataStart, fileSize int64) error {
	slices.SortStableFunc(tensors, func(a, b *Tensor) int {
		return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.Bytes(), b.Bytes()))
	})
	position := dataStart
	for i, tensor := range tensors {
		switch gap := tensor.Offset - (position - dataStart); {
		case gap < 0:
			return fmt.Errorf("tensor %q overlaps tensor %q", tensor.Name, tensors[i-1].Name)
		case gap > 0:
			return fmt.Errorf("tensor %q follows a gap of %d bytes", tensor.Name, gap)
		case tensor.Bytes() > fileSize-position:
			return fmt.Errorf("truncated: tensor %q ends at byte %d of a file of %d; download or copy it again",
				tensor.Name, position+tensor.Bytes(), fileSize)
		}
		tensor.Offset = position
		position += tensor.Bytes()
	}
	if position != fileSize {
		return fmt.Errorf("%d stray bytes follow the last tensor", fileSize-position)
	}
	return nil
}
