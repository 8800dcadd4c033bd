package safetensors

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// View places a tensor in a file of another format. Views may overlap, and need not be contiguous.
type View struct {
	Info
	// Strides count elements, as in PyTorch.
	Strides []int
	// Start is the offset of the first element, and End one that no element may pass.
	Start, End int64
}

// The tensors of a file may take maxExpansion times its size, and expansionAllowance more. Views can repeat the same
// bytes without end, so a tiny file could otherwise fill memory and disks.
const (
	maxExpansion       = 64
	expansionAllowance = 256 << 20
)

// ViewLister parses a file, and says where its tensors lie.
type ViewLister func(*storage.Input) ([]View, error)

// OpenViews is OpenIn for another format that holds raw little-endian tensors.
func OpenViews(ctx context.Context, store storage.Reader, path string, list ViewLister) (*File, error) {
	content, err := paging.Open(ctx, store, path)
	if err != nil {
		return nil, err
	}
	file := &File{path: path, content: content}
	if err := file.addViews(ctx, store, list); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func (f *File) addViews(ctx context.Context, store storage.Reader, list ViewLister) error {
	source, err := storage.OpenInput(ctx, store, f.path)
	if err != nil {
		return err
	}
	defer source.Close()
	views, err := list(source)
	if err == nil {
		err = checkViews(views, int64(len(f.Bytes())))
	}
	switch {
	case storage.IsFault(err):
		return err
	case err != nil:
		return job.Refuse("%s: %w", f.path, err)
	}
	slices.SortStableFunc(views, func(a, b View) int { return cmp.Compare(a.Start, b.Start) })
	var strided []View
	for _, view := range views {
		f.header = fmt.Appendln(f.header, view)
		if view.isContiguous() {
			f.tensors = append(f.tensors, &Tensor{Info: view.Info, Offset: view.Start, file: f})
		} else {
			strided = append(strided, view)
		}
	}
	if len(strided) > 0 {
		err = f.addStrided(ctx, store, strided)
	}
	f.byName = make(map[string]*Tensor, len(views))
	for _, tensor := range f.tensors {
		f.byName[tensor.Name] = tensor
	}
	return err
}

func checkViews(views []View, fileSize int64) error {
	names := make(map[string]bool, len(views))
	room := maxExpansion*fileSize + expansionAllowance
	for _, view := range views {
		if names[view.Name] || view.Name == metadataKey {
			return fmt.Errorf("the name %q appears twice, or is reserved", view.Name)
		}
		names[view.Name] = true
		if err := view.check(fileSize); err != nil {
			return fmt.Errorf("tensor %q: %w", view.Name, err)
		}
		if room -= max(view.Bytes(), view.span()); room < 0 {
			return fmt.Errorf("its tensors repeat the same data until they take over %d times the file's size", maxExpansion)
		}
	}
	return nil
}

func (v View) check(fileSize int64) error {
	if len(v.Shape) > maxAxes || len(v.Strides) != len(v.Shape) {
		return fmt.Errorf("it has %d axes and %d strides", len(v.Shape), len(v.Strides))
	}
	if err := v.Info.check(); err != nil {
		return err
	}
	if v.Start < 0 || v.Start > v.End || v.End > fileSize {
		return errors.New("truncated: its storage ends beyond the file; download or copy it again")
	}
	if v.Elements() == 0 {
		return nil
	}
	// room counts the elements after the last one reached so far. Dividing it avoids any overflow.
	room := int(v.End-v.Start)/v.elementBytes() - 1
	for axis, stride := range v.Strides {
		steps := v.Shape[axis] - 1
		if stride < 0 || steps > 0 && stride > room/steps {
			room = -1
			break
		}
		room -= steps * stride
	}
	if room < 0 {
		return fmt.Errorf("shape %v with strides %v reaches outside its storage", v.Shape, v.Strides)
	}
	return nil
}

func (v View) elementBytes() int { return v.DType.Bits() / 8 }

// span is the number of bytes from the first element to the end of the last.
func (v View) span() int64 {
	if v.Elements() == 0 {
		return 0
	}
	last := 0
	for axis, stride := range v.Strides {
		last += (v.Shape[axis] - 1) * stride
	}
	return int64((last + 1) * v.elementBytes())
}

func (v View) isContiguous() bool {
	expected := 1
	for axis, length := range slices.Backward(v.Shape) {
		if length > 1 && v.Strides[axis] != expected {
			return v.Elements() == 0
		}
		expected *= length
	}
	return true
}
