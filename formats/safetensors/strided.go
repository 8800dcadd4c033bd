package safetensors

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sort"
	"sync"

	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// cachedSpans is how many strided tensors keep their stored bytes in memory. Readers work on one, and read ahead
// into the next.
const cachedSpans = 2

// gatherer presents a file's strided tensors as a file of their own, in which each is row-major.
type gatherer struct {
	source io.ReaderAt
	views  []View
	// ends holds the offset at which each tensor ends in that file.
	ends []int64

	mutex sync.Mutex
	// cached is in the order of last use. Any row of a transposed tensor touches all of its stored bytes.
	cached []storedSpan
}

type storedSpan struct {
	view int
	data []byte
}

// addStrided adds tensors that are gathered piece by piece as they are read, as a remote file's are fetched.
func (f *File) addStrided(ctx context.Context, store storage.Reader, views []View) error {
	ctx, cancel := context.WithCancel(ctx)
	source, err := storage.OpenInput(ctx, store, f.path)
	if err != nil {
		cancel()
		return err
	}
	gathered, reader := &File{path: f.path}, &gatherer{source: source, views: views}
	var size int64
	for _, view := range views {
		gathered.tensors = append(gathered.tensors, &Tensor{Info: view.Info, Offset: size, file: gathered})
		size += view.Bytes()
		reader.ends = append(reader.ends, size)
	}
	if gathered.content, err = paging.Fetched(reader, size, cancel); err != nil {
		source.Close()
		return fmt.Errorf("%s: reserving memory: %w", f.path, err)
	}
	f.tensors = append(f.tensors, gathered.tensors...)
	f.closers = append(f.closers, gathered, source)
	return nil
}

// ReadAt takes only ranges that lie inside the file.
func (g *gatherer) ReadAt(dst []byte, offset int64) (int, error) {
	for done := 0; done < len(dst); {
		at := offset + int64(done)
		i := sort.Search(len(g.ends), func(i int) bool { return g.ends[i] > at })
		stored, err := g.stored(i)
		if err != nil {
			return done, err
		}
		count := min(len(dst)-done, int(g.ends[i]-at))
		g.views[i].gather(dst[done:][:count], stored, int(at-g.ends[i]+g.views[i].Bytes()))
		done += count
	}
	return len(dst), nil
}

// stored returns the span of the source that holds a tensor.
func (g *gatherer) stored(view int) ([]byte, error) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	span := storedSpan{view: view}
	if i := slices.IndexFunc(g.cached, func(s storedSpan) bool { return s.view == view }); i >= 0 {
		span = g.cached[i]
		g.cached = slices.Delete(g.cached, i, i+1)
	} else {
		g.cached = slices.Delete(g.cached, 0, max(len(g.cached)+1-cachedSpans, 0))
		span.data = make([]byte, g.views[view].span())
		if _, err := g.source.ReadAt(span.data, g.views[view].Start); err != nil {
			return nil, err
		}
	}
	g.cached = append(g.cached, span)
	return span.data, nil
}

// gather fills dst with the tensor's row-major bytes from an offset on, which may lie inside an element.
func (v View) gather(dst, stored []byte, offset int) {
	size, last := v.elementBytes(), len(v.Shape)-1
	element, skipped := offset/size, offset%size
	for len(dst) > 0 {
		position, rest := 0, element
		for axis, length := range slices.Backward(v.Shape) {
			position += rest % length * v.Strides[axis]
			rest /= length
		}
		for left := v.Shape[last] - element%v.Shape[last]; left > 0 && len(dst) > 0; left-- {
			dst = dst[copy(dst, stored[position*size+skipped:(position+1)*size]):]
			position += v.Strides[last]
			element++
			skipped = 0
		}
	}
}
