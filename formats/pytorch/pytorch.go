// Package pytorch reads a state dict that torch.save wrote, such as pytorch_model.bin, in the zip format or the
// legacy one. The pickle in it is read as data: nothing that it names is ever run.
package pytorch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/storage"
)

var errTruncated = errors.New("truncated; download or copy it again")

// Open opens a file or URL, whose tensors are then mapped or fetched like those of a safetensors file.
func Open(ctx context.Context, store storage.Reader, path string) (*safetensors.File, error) {
	return safetensors.OpenViews(ctx, store, path, readViews)
}

// readViews says where in a file the elements of each tensor lie.
func readViews(file *storage.Input) ([]safetensors.View, error) {
	head := make([]byte, min(64, file.Size()))
	if _, err := io.ReadFull(file, head); err != nil {
		return nil, err
	}
	var root any
	var err error
	switch start, cause := string(head), storage.FailedDownload(head); {
	case strings.HasPrefix(start, "PK\x03\x04"):
		root, err = readZip(file.SectionReader)
	case len(start) > prefixBytes && start[prefixBytes] == '{':
		err = errors.New("a safetensors file under a PyTorch file's name; end its name in .safetensors")
	case strings.HasPrefix(start, "\x80"):
		root, err = readLegacy(file.SectionReader)
	case cause != "":
		err = errors.New(cause)
	default:
		err = errors.New("not a file that torch.save wrote")
	}
	if err != nil {
		return nil, err
	}
	return listViews(root)
}

// prefixBytes is the size of the length that starts a safetensors file.
const prefixBytes = 8

// listViews takes the tensors from a state dict. Like transformers, it passes over numbers and strings among them.
func listViews(root any) ([]safetensors.View, error) {
	stateDict, isDict := root.(*dict)
	if !isDict {
		return nil, errors.New("holds no state dict; save model.state_dict()")
	}
	var views []safetensors.View
	for item := range slices.Chunk(stateDict.items, 2) {
		name, isNamed := item[0].(string)
		if !isNamed {
			return nil, errors.New("holds a dict whose keys are not names; save model.state_dict()")
		}
		switch value := item[1].(type) {
		case *dict, *sequence, *buffer:
			return nil, fmt.Errorf("not a state dict, since %q holds no single tensor; "+
				"of a training checkpoint, save only the entry with the model's weights", name)
		case *tensor:
			view, err := value.view(name)
			if err != nil {
				return nil, fmt.Errorf("tensor %q: %w", name, err)
			}
			views = append(views, view)
		}
	}
	return views, nil
}

func (t *tensor) view(name string) (safetensors.View, error) {
	size := int64(t.dtype.Bits() / 8)
	switch {
	case t.storage.offset == 0:
		return safetensors.View{}, errors.New("its storage is not in the file")
	case t.offset < 0 || int64(t.offset) > t.storage.bytes()/size && !slices.Contains(t.shape, 0):
		return safetensors.View{}, errors.New("it starts outside its storage")
	}
	end := t.storage.offset + t.storage.bytes()
	return safetensors.View{
		Info:    safetensors.Info{Name: name, DType: t.dtype, Shape: t.shape},
		Strides: t.strides,
		Start:   t.storage.offset + min(int64(t.offset), t.storage.bytes()/size)*size,
		End:     end,
	}, nil
}
