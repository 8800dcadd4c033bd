package corpus

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/array"
	"github.com/apache/arrow/go/v17/arrow/ipc"
	"github.com/apache/arrow/go/v17/arrow/memory"
	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage/storagetest"
)

// largeFiles holds the same 12 MB of text in each kind of file.
func largeFiles() map[string]string {
	random := rand.New(rand.NewPCG(1, 2))
	column := array.NewStringBuilder(memory.DefaultAllocator)
	var text, lines, stream strings.Builder
	for range 12_000 {
		row := strings.Repeat(fmt.Sprintf("%019d ", random.Int64()), 50)
		column.Append(row)
		fmt.Fprintf(&text, "%s\n\n", row)
		fmt.Fprintf(&lines, "{\"text\":%q}\n", row)
	}
	schema := arrow.NewSchema([]arrow.Field{{Name: "text", Type: arrow.BinaryTypes.String}}, nil)
	record := array.NewRecord(schema, []arrow.Array{column.NewArray()}, -1)
	batches := ipc.NewWriter(&stream, ipc.WithSchema(schema))
	for first := int64(0); first < record.NumRows(); first += 1000 {
		must(0, batches.Write(record.NewSlice(first, first+1000)))
	}
	must(0, batches.Close())
	return map[string]string{"a.txt": text.String(), "a.jsonl": lines.String(), "a.parquet": parquetFile(record),
		"a.arrow": stream.String()}
}

func TestRemoteFiles(t *testing.T) {
	tok, files, outage := spelling(t), largeFiles(), errors.New("outage")
	want := must(windowsOf(save(t, files["a.txt"]), tok, 8, 512))
	for name, content := range files {
		bucket := storagetest.NewBucket()
		url := bucket.URL + "/" + name
		bucket.Put(url, []byte(content))
		var fetched, requests, failing atomic.Int64
		bucket.OnRead = func(_ string, length int) error {
			if fetched.Add(int64(length)); requests.Add(1) == failing.Load() {
				return outage
			}
			return nil
		}
		if got, err := windowsOf(url, tok, 8, 512); !cmp.Equal(got, want) || fetched.Load() > int64(len(content))/2 {
			t.Errorf("%s: %d windows and %v, after fetching %d of %d bytes", name, len(got), err, fetched.Load(), len(content))
		}
		// A failed request is worth another try, and says nothing about the file.
		for request := range requests.Load() {
			requests.Store(0)
			failing.Store(request + 1)
			if _, err := windowsOf(url, tok, 8, 512); !errors.Is(err, outage) || job.IsRefusal(err) {
				t.Errorf("%s: the failure of request %d gave %v", name, request+1, err)
			}
		}
	}
}

func TestAnOutageIsNotADamagedGzippedTable(t *testing.T) {
	noise := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // it never fails
	bucket, outage, requests := storagetest.NewBucket(), errors.New("outage"), 0
	bucket.Put(bucket.URL+"/a.gz", []byte(gzipped(arrowStreamMagic+string(noise))))
	bucket.OnRead = func(string, int) error {
		if requests++; requests > 1 {
			return outage
		}
		return nil
	}
	if _, err := windowsOf(bucket.URL+"/a.gz", spelling(t), 1, 8); !errors.Is(err, outage) || job.IsRefusal(err) {
		t.Errorf("got %v", err)
	}
}
