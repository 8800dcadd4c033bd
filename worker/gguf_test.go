package worker_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

const toGGUF = `"to": "gguf", "type": "BF16", "max_shard_size": "4MB", "samples": 1, "seq_len": 8`

func convertSample(store storage.Store, output, options string) (job.Result, error) {
	source, _ := filepath.Abs("../testdata/tiny-llama-fp8")
	request := fmt.Sprintf(`{"source": %q, "output": %q, %s}`, source, output, options)
	return runConvert(store, hostCPU{}, json.RawMessage(request))
}

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := storage.Any{}.List(t.Context(), dir)
	var got []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name, "requant-") {
			got = append(got, entry.Name)
		}
	}
	if slices.Sort(got); err != nil || !slices.Equal(got, want) {
		t.Errorf("the output holds %q (%v), want %q", got, err, want)
	}
}

func TestGGUFIsResumedAndOverwritten(t *testing.T) {
	const weightsOnly = `, "validate": "weights", "overwrite": true`
	for _, root := range []string{t.TempDir(), storagetest.NewBucket().URL} {
		output := root + "/out"
		fullDisk := storagetest.Faulty{Store: storage.Any{}, Do: func(name, path string, operation func() error) error {
			if name == "write" && strings.HasSuffix(path, ".gguf") {
				return syscall.ENOSPC
			}
			return operation()
		}}
		if _, err := convertSample(fullDisk, output, toGGUF); err == nil {
			t.Fatal("the job passed without its file")
		}
		result, err := convertSample(storage.Any{}, output, toGGUF)
		if err != nil || result.ReusedUnits != 2 || result.KLMean == nil || *result.KLMean > 1e-3 {
			t.Fatalf("resuming gives %+v, %v", result, err)
		}
		put(t, output, map[string]string{"mine.gguf": "mine"})
		if _, err := convertSample(storage.Any{}, output, toGGUF); err == nil {
			t.Error("the output was replaced without --overwrite")
		}
		if _, err := convertSample(storage.Any{}, output, toGGUF+`, "include": ["tokenizer.json"]`+weightsOnly); err != nil {
			t.Error(err)
		}
		wantFiles(t, output, "mine.gguf", "model.gguf", "tokenizer.json")

		if _, err := convertSample(storage.Any{}, output, `"to": "bf16", "exclude": ["*.json"]`+weightsOnly); err != nil {
			t.Error(err)
		}
		wantFiles(t, output, "config.json", "mine.gguf", "model.safetensors", "model.safetensors.index.json")

		// The report does not list this model.gguf, so it is the user's.
		put(t, output, map[string]string{"model.gguf": "mine"})
		_, err = convertSample(storage.Any{}, output, toGGUF+weightsOnly)
		if err == nil || !strings.Contains(err.Error(), "needs model.gguf") {
			t.Errorf("a file of the user's in the way gives %v", err)
		}
	}
}
