package safetensors

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/storage/storagetest"
)

// These are the sizes that package paging fetches and keeps.
const pieceBytes, idlePieces = 4 << 20, 32

// remoteFile is larger than the pieces that may stay idle, and has a header longer than the first request.
func remoteFile(t *testing.T) (bucket *storagetest.Bucket, file *File, content []byte) {
	tensors := []Info{{Name: "large", DType: U8, Shape: []int{(idlePieces + 12) * pieceBytes}}}
	for i := range 3000 {
		tensors = append(tensors, Info{Name: fmt.Sprint("small.", i), DType: U8, Shape: []int{7}})
	}
	var written bytes.Buffer
	random := rand.NewChaCha8([32]byte{})
	if err := Write(&written, tensors, func(info Info) []byte {
		data := make([]byte, info.Bytes())
		_, _ = random.Read(data)
		return data
	}); err != nil {
		t.Fatal(err)
	}
	bucket = storagetest.NewBucket()
	bucket.Put(bucket.URL+"/model.safetensors", written.Bytes())
	file, err := Open(bucket.URL + "/model.safetensors")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return bucket, file, written.Bytes()
}

func recovered(read func()) (cause any) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { cause = recover() }()
	read()
	return nil
}

func TestRemoteFile(t *testing.T) {
	bucket, file, content := remoteFile(t)
	var fetched atomic.Int64
	var failure atomic.Pointer[error]
	bucket.OnRead = func(_ string, length int) error {
		if err := failure.Load(); err != nil {
			return *err
		}
		fetched.Add(int64(length))
		return nil
	}
	large, _ := file.Tensor("large")
	small, _ := file.Tensor("small.999")
	pinned := small.Data()

	const step = 1<<20 + 11
	var next atomic.Int64
	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() {
			for start := next.Add(step) - step; start < large.Bytes(); start = next.Add(step) - step {
				span := large.View()[start:min(start+step, large.Bytes())]
				paging.Prefetch(span)
				if !bytes.HasPrefix(content[large.Offset+start:], span) {
					t.Errorf("the bytes at %d differ", start)
				}
				paging.Release(span)
			}
		})
	}
	readers.Wait()
	if fetched.Load() > int64(len(content))*5/4 {
		t.Errorf("fetched %d bytes to stream a file of %d", fetched.Load(), len(content))
	}
	if !bytes.HasPrefix(content[small.Offset:], pinned) {
		t.Error("a tensor from Data did not stay in memory")
	}

	start := large.View()[:64]
	if recovered(func() { _ = bytes.Count(start, []byte{1}) }) == nil {
		t.Error("the start of the file is still readable, so memory is not bounded or it reads as zeros")
	}
	outage := errors.New("outage")
	failure.Store(&outage)
	if cause, _ := recovered(func() { paging.Prefetch(start) }).(paging.FetchError); !errors.Is(cause.Cause, outage) {
		t.Errorf("a failed request gave %v", cause.Cause)
	}
	failure.Store(nil)
	if recovered(func() { paging.Prefetch(start) }) != nil || !bytes.HasPrefix(content[large.Offset:], start) {
		t.Error("the file did not recover from an outage")
	}

	bucket.Put(file.Path(), bytes.Clone(content))
	if cause, _ := recovered(func() { large.Data() }).(paging.FetchError); !errors.Is(cause.Cause, storage.ErrChanged) {
		t.Errorf("a replaced file gave %v", cause.Cause)
	}
}

func countFetched(bucket *storagetest.Bucket) *atomic.Int64 {
	fetched := new(atomic.Int64)
	bucket.OnRead = func(_ string, length int) error {
		fetched.Add(int64(length))
		return nil
	}
	return fetched
}

func TestScatteredReadsFetchLittle(t *testing.T) {
	const weights = 8
	var tensors []Info
	for i := range weights {
		tensors = append(tensors, Info{fmt.Sprint(i), U8, []int{pieceBytes}}, Info{fmt.Sprint(i, ".a"), U8, []int{9}},
			Info{fmt.Sprint(i, ".bc"), U8, []int{80}})
	}
	bucket := storagetest.NewBucket()
	bucket.Put(bucket.URL+"/a", encode(t, tensors...))
	file := mustOpen(t, bucket.URL+"/a")
	fetched := countFetched(bucket)
	for _, tensor := range file.Tensors() {
		if tensor.Bytes() < pieceBytes && !bytes.Equal(tensor.Copy(), counting(tensor.Info)) {
			t.Errorf("%s differs", tensor.Name)
		}
	}
	if got := fetched.Swap(0); got != weights*(9+80) {
		t.Errorf("fetched %d bytes for the records", got)
	}
	for _, piece := range []int{5, 0, 3} {
		span := file.Bytes()[piece*pieceBytes:][:100]
		paging.Prefetch(span)
		paging.Release(span)
	}
	if file.Close(); fetched.Load() != 3*pieceBytes {
		t.Errorf("fetched %d pieces for three jumps", fetched.Load()/pieceBytes)
	}
}

func TestAStreamIsReadAhead(t *testing.T) {
	bucket := storagetest.NewBucket()
	bucket.Put(bucket.URL+"/a", container(`{"a":{"dtype":"U8","shape":[50000000],"data_offsets":[0,50000000]}}`, 50_000_000))
	file := mustOpen(t, bucket.URL+"/a")
	fetched := countFetched(bucket)
	for span := range slices.Chunk(file.Bytes()[:5*pieceBytes], pieceBytes/2) {
		paging.Prefetch(span)
		paging.Release(span)
	}
	if file.Close(); fetched.Load() != 9*pieceBytes {
		t.Errorf("fetched %d pieces, not the 5 that were read and 4 more", fetched.Load()/pieceBytes)
	}
}
