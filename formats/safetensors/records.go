package safetensors

import (
	"cmp"
	"github.com/requant-project/requant/storage/paging"
	"io"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

const (
	// maxRecordBytes is the size up to which a tensor counts as a record: a description of another tensor, say.
	maxRecordBytes = 512
	// maxRecordGap is how many unwanted bytes are cheaper to fetch than one more request.
	maxRecordGap = 256 << 10
	// maxRequestBytes is the most that one request for records asks for.
	maxRequestBytes = 2 << 20
	// parallelRecordFetches is high, since each is nearly all waiting.
	parallelRecordFetches = 32
)

// records holds a remote file's tiny tensors. Opening a quantized model reads one for each weight, and they
// lie between the weights, so fetching them by pieces would download the model.
type records struct {
	sync.Mutex
	data map[*Tensor][]byte
}

// record returns a record's bytes, or nil for any other tensor. Whoever wants one wants the rest of its dtype, so
// they are fetched together.
func (f *File) record(wanted *Tensor) []byte {
	if !isRecord(wanted) {
		return nil
	}
	f.records.Lock()
	defer f.records.Unlock()
	if f.records.data[wanted] == nil {
		alike := slices.DeleteFunc(slices.Clone(f.tensors), func(other *Tensor) bool {
			return other.file != f || other.DType != wanted.DType || !isRecord(other) || f.records.data[other] != nil
		})
		if err := f.records.fetch(f.content.Fetcher, alike); err != nil {
			panic(paging.FetchError{Cause: err})
		}
	}
	return f.records.data[wanted]
}

func isRecord(t *Tensor) bool { return t.Bytes() > 0 && t.Bytes() <= maxRecordBytes }

// fetch takes tensors in data order.
func (r *records) fetch(source io.ReaderAt, tensors []*Tensor) error {
	fetched := make([][]byte, len(tensors))
	var group errgroup.Group
	group.SetLimit(parallelRecordFetches)
	for first := 0; first < len(tensors); {
		run, into := firstRun(tensors[first:]), fetched[first:]
		first += len(run)
		group.Go(func() error {
			// Views may overlap, so the one that starts last need not end last.
			last := slices.MaxFunc(run, func(a, b *Tensor) int { return cmp.Compare(a.end(), b.end()) })
			data := make([]byte, last.end()-run[0].Offset)
			_, err := source.ReadAt(data, run[0].Offset)
			for i, tensor := range run {
				into[i] = slices.Clone(data[tensor.Offset-run[0].Offset:][:tensor.Bytes()])
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if r.data == nil {
		r.data = map[*Tensor][]byte{}
	}
	for i, tensor := range tensors {
		r.data[tensor] = fetched[i]
	}
	return nil
}

// firstRun returns as many of the first tensors as one request should fetch.
func firstRun(tensors []*Tensor) []*Tensor {
	count := 1
	for count < len(tensors) && tensors[count].Offset-tensors[count-1].end() <= maxRecordGap &&
		tensors[count].end()-tensors[0].Offset <= maxRequestBytes {
		count++
	}
	return tensors[:count]
}
