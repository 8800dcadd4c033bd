package checkpoint

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	first  = "model-00001-of-00002.safetensors"
	second = "model-00002-of-00002.safetensors"

	linkTo = "link to " // a file's content that makes it a symbolic link
	pipe   = "a named pipe"
)

type files map[string]string

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (f files) create(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range f {
		path := filepath.Join(dir, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(content, linkTo); isLink {
			must(t, os.Symlink(target, path))
		} else if content == pipe {
			must(t, syscall.Mkfifo(path, 0o644))
		} else {
			must(t, os.WriteFile(path, []byte(content), 0o644))
		}
	}
	return dir
}

// shard returns a file of one-byte tensors that all hold value.
func shard(value byte, names ...string) string {
	var tensors []safetensors.Info
	for _, name := range names {
		tensors = append(tensors, safetensors.Info{Name: name, DType: safetensors.U8})
	}
	var content bytes.Buffer
	if err := safetensors.Write(&content, tensors, func(safetensors.Info) []byte { return []byte{value} }); err != nil {
		panic(err)
	}
	return content.String()
}

func indexOf(fileOfA, fileOfB string) string {
	return fmt.Sprintf(`{"weight_map":{"a":%q,"b":%q}}`, fileOfA, fileOfB)
}

func mustOpen(t *testing.T, path string) *Checkpoint {
	t.Helper()
	c, err := Open(t.Context(), storage.Any{}, path)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func contents(c *Checkpoint) string {
	var all []string
	for _, tensor := range c.Tensors() {
		all = append(all, fmt.Sprintf("%s=%d", tensor.Name, tensor.Data()[0]))
	}
	return strings.Join(all, " ")
}

func TestOpenPicksTheRightWeights(t *testing.T) {
	a, b, both, index := shard(1, "a"), shard(2, "b"), shard(3, "a", "b"), indexOf(first, second)
	for name, test := range map[string]struct {
		files files
		want  string
	}{
		"natural order": {files{singleName: shard(1, "l.10.a", "l.2.b", "l.2.a", "head", "l.1")},
			"head=1 l.1=1 l.2.a=1 l.2.b=1 l.10.a=1"},
		"index":                 {files{IndexName: index, first: a, second: b, "other.safetensors": both}, "a=1 b=2"},
		"index with BOM":        {files{IndexName: "\uFEFF" + indexOf("./"+first, second), first: a, second: b}, "a=1 b=2"},
		"index decides":         {files{IndexName: index, first: both, second: shard(2, "a", "b")}, "a=3 b=2"},
		"index forgets":         {files{IndexName: index, first: a, second: shard(2, "b", "c")}, "a=1 b=2 c=2"},
		"index of one file":     {files{IndexName: indexOf(singleName, singleName), singleName: both}, "a=3 b=3"},
		"index outlived shards": {files{IndexName: index, singleName: both}, "a=3 b=3"},
		"single agrees": {files{IndexName: index, singleName: both, first: shard(3, "a"), second: shard(3, "b")},
			"a=3 b=3"},
		"no index": {files{first: a, second: b, "consolidated.safetensors": both, "._" + first: "junk"},
			"a=1 b=2"},
		"counted from zero": {files{"m-0-of-2.safetensors": a, "m-1-of-2.safetensors": b}, "a=1 b=2"},
		"named in config": {files{ConfigName: `{"transformers_weights":"w.safetensors"}`, "w.safetensors": a,
			singleName: both}, "a=1"},
		"index named in config": {files{ConfigName: `{"transformers_weights":"w.index.json"}`, "w.index.json": index,
			first: a, second: b, singleName: both}, "a=1 b=2"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := contents(mustOpen(t, test.files.create(t))); got != test.want {
				t.Errorf("got %s, want %s", got, test.want)
			}
		})
	}
}

func TestOpenRefuses(t *testing.T) {
	a, b, index := shard(1, "a"), shard(2, "b"), indexOf(first, second)
	for cause, folder := range map[string]files{
		"no .safetensors file":             {ConfigName: "{}"},
		"holds no tensors":                 {singleName: shard(0)},
		"not a file that torch.save wrote": {"pytorch_model.bin": "x"},
		"give it that name":                {"weights.pt": "x"},
		"pytorch_model-00001-of-00002.bin: missing": {pickleName +
			indexSuffix: indexOf("pytorch_model-00001-of-00002.bin", "z.bin")},
		"PEFT adapter":                   {"adapter_config.json": "{}", "adapter_model.safetensors": a},
		"Hub cache entry":                {"snapshots/abc/" + singleName: a},
		`tensor "a" is also in`:          {first: a, second: a},
		"shard 2 of 2 is missing":        {first: a},
		"different sets of shards":       {first: a, "model-00002-of-00003.safetensors": b},
		second + ": missing":             {IndexName: index, first: a},
		`tensor "b" is not in`:           {IndexName: index, first: shard(1, "a", "b"), second: shard(2, "c")},
		`"../b" is outside`:              {IndexName: indexOf(first, "../b"), first: a},
		`"/b" is outside`:                {IndexName: indexOf(first, "/b"), first: a},
		`transformers_weights "../w" is`: {ConfigName: `{"transformers_weights":"../w"}`},
		"listed twice":                   {IndexName: `{"weight_map":{"a":"x","a":"y"}}`},
		"lists no tensors":               {IndexName: `{"metadata":{}}`},
		"hold different weights":         {IndexName: index, first: a, second: b, singleName: shard(1, "a", "b")},
		"Git LFS pointer": {IndexName: index, first: a,
			second: "version https://git-lfs.github.com/spec/v1\n"},
		"config.json: not valid JSON at line": {ConfigName: "{\n\"a\": 1,\n}", singleName: a},
		"config.json: a pipe":                 {ConfigName: pipe, singleName: a},
		"model.safetensors: a pipe":           {singleName: pipe},
		"too many levels of symbolic links":   {singleName: linkTo + singleName},
		"config.json: a link to gone":         {ConfigName: linkTo + "gone", singleName: a},
	} {
		if _, err := Open(t.Context(), storage.Any{}, folder.create(t)); !job.IsRefusal(err) ||
			!strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestOpenOneFile(t *testing.T) {
	dir := files{singleName: shard(1, "a"), "lone.safetensors": shard(2, "b"), first: shard(3, "a"), ConfigName: "{}",
		"tokenizer.json": "{}"}.create(t)
	for name, hasNeighbours := range map[string]bool{singleName: true, "lone.safetensors": false} {
		c := mustOpen(t, filepath.Join(dir, name))
		if found := c.Has("tokenizer.json"); found != hasNeighbours || (c.Config != nil) != hasNeighbours {
			t.Errorf("%s: tokenizer %v, config %v", name, found, c.Config)
		}
	}
	if _, err := Open(t.Context(), storage.Any{}, filepath.Join(dir, first)); !job.IsRefusal(err) {
		t.Errorf("one shard of two was taken for a model: %v", err)
	}
}

func TestIdentityFollowsTheSource(t *testing.T) {
	dir := files{singleName: shard(1, "a"), ConfigName: "{}"}.create(t)
	var seen []string
	for i, change := range []func() error{
		func() error { return nil },
		func() error { return os.Chtimes(filepath.Join(dir, singleName), time.Time{}, time.Unix(1, 0)) },
		func() error { return os.WriteFile(filepath.Join(dir, ConfigName), []byte(`{"a":1}`), 0o644) },
	} {
		must(t, change())
		identity, err := mustOpen(t, dir).Identity()
		must(t, err)
		if again, _ := mustOpen(t, dir+"/.").Identity(); again != identity || slices.Contains(seen, identity) {
			t.Errorf("change %d: %s, then %s, after %v", i, identity, again, seen)
		}
		seen = append(seen, identity)
	}
}

func TestIndexRoundTrip(t *testing.T) {
	index := Index(map[string][]safetensors.Info{
		WeightNames("").Shard(0, 2, ".safetensors"): {{Name: "a", DType: safetensors.U8}},
		WeightNames("").Shard(1, 2, ".safetensors"): {{Name: "b", DType: safetensors.U8}},
	})
	dir := files{IndexName: string(index), first: shard(1, "a"), second: shard(2, "b")}.create(t)
	if got := contents(mustOpen(t, dir)); got != "a=1 b=2" || !bytes.Contains(index, []byte(`"total_size": 2`)) ||
		WeightNames("").Shard(0, 1, ".safetensors") != singleName {
		t.Errorf("got %s from %s", got, index)
	}
}

func TestOpensTheSample(t *testing.T) {
	c := mustOpen(t, "../../testdata/tiny-llama-fp8")
	if diff := cmp.Diff([]string{IndexName, first, second}, c.WeightFiles()); diff != "" {
		t.Error(diff)
	}
}

func FuzzParseIndex(f *testing.F) {
	f.Add([]byte(indexOf(first, "sub/../x")))
	f.Add([]byte(indexOf("../x", "")))
	f.Fuzz(func(t *testing.T, text []byte) {
		listed, _ := parseIndex(text)
		for _, name := range listed.shards {
			if !strings.HasPrefix(filepath.Join("/model", name)+"/", "/model/") {
				t.Errorf("%q leaves the folder", name)
			}
		}
	})
}

func TestNaturalOrder(t *testing.T) {
	want := []string{"", "1", "1.", "1a", "2", "02", "10", "a", "a.9.b", "a.10", "a.10.b", "a2", "a10", "a_1"}
	names := slices.Clone(want)
	slices.Reverse(names)
	if diff := cmp.Diff(want, sortNames(names)); diff != "" {
		t.Error(diff)
	}
}

func TestIndexIsWhatEncodingJSONWrites(t *testing.T) {
	shards, weightMap := manyTensors(30), map[string]string{}
	shards["q\"uote"] = []safetensors.Info{{Name: "\u00e9\n", DType: safetensors.F64}}
	for shard, tensors := range shards {
		for _, tensor := range tensors {
			weightMap[tensor.Name] = shard
		}
	}
	want, err := json.MarshalIndent(map[string]any{"metadata": map[string]int{"total_size": 31 * 8},
		"weight_map": weightMap}, "", "  ")
	must(t, err)
	if diff := cmp.Diff(string(want)+"\n", string(Index(shards))); diff != "" {
		t.Error(diff)
	}
}
