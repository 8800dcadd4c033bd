package safetensors

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage/paging"
)

// referencePath is written by the reference library: see peers/goldens/container.py.
const referencePath = "testdata/reference.safetensors"

func container(header string, dataBytes int) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, dataBytes)...)
}

func save(t testing.TB, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "model.safetensors")
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func mustOpen(t testing.TB, path string) *File {
	t.Helper()
	file, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

func counting(info Info) []byte {
	data := make([]byte, info.Bytes())
	for i := range data {
		data[i] = byte(len(info.Name) + i)
	}
	return data
}

func encode(t testing.TB, tensors ...Info) []byte {
	t.Helper()
	var content bytes.Buffer
	if err := Write(&content, tensors, counting); err != nil {
		t.Fatal(err)
	}
	return content.Bytes()
}

func infos(file *File) (all []Info) {
	for _, tensor := range file.Tensors() {
		all = append(all, tensor.Info)
	}
	return all
}

func TestReadsTheReferenceLibrarysFile(t *testing.T) {
	file := mustOpen(t, referencePath)
	if len(file.Tensors()) != 26 || file.Metadata()["format"] != "pt" {
		t.Fatalf("%d tensors, metadata %v", len(file.Tensors()), file.Metadata())
	}
	for _, tensor := range file.Tensors() {
		if !bytes.Equal(tensor.Data(), counting(tensor.Info)) {
			t.Errorf("%q holds % x", tensor.Name, tensor.Data())
		}
	}
	for _, want := range []Info{
		{"bfloat16", BF16, []int{3, 2}}, {"float8_e4m3fn", F8E4M3, []int{3, 2}}, {"float4_e2m1fn_x2", F4, []int{3, 4}},
		{"scalar", F32, []int{}}, {"empty", F32, []int{0, 4}},
	} {
		if got, found := file.Tensor(want.Name); !found || !cmp.Equal(got.Info, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestWritesTheReferenceLibrarysBytes(t *testing.T) {
	file := mustOpen(t, referencePath)
	tensors := infos(file)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(tensors), func(i, j int) { tensors[i], tensors[j] = tensors[j], tensors[i] })
	if got := encode(t, tensors...); !bytes.Equal(got, file.Bytes()) {
		t.Errorf("got\n%q\nwant\n%q", got, file.Bytes())
	}
	layout, err := NewLayout(tensors)
	if err != nil || layout.Size != int64(len(file.Bytes())) {
		t.Fatalf("layout %v, error %v", layout, err)
	}
	for _, tensor := range file.Tensors() {
		if layout.Offsets[tensor.Name] != tensor.Offset {
			t.Errorf("%q at %d, want %d", tensor.Name, layout.Offsets[tensor.Name], tensor.Offset)
		}
	}
}

func entry(name, dtype, shape string, begin, end int) string {
	return fmt.Sprintf(`%q:{"dtype":%q,"shape":%s,"data_offsets":[%d,%d]}`, name, dtype, shape, begin, end)
}

func TestAcceptsWhatTheReferenceAccepts(t *testing.T) {
	header := " \n{" + entry("late", "F32", "[1]", 1, 5) + `,"__metadata__":null,` + entry("none", "U8", "[0]", 1, 1) +
		`, "early" : {"extra":{"dtype":[1]},"DType":7,"data_offsets":[ 0 , 1 ],"shape":[],"dtype":"U8"}}`
	want := []Info{{"early", U8, []int{}}, {"none", U8, []int{0}}, {"late", F32, []int{1}}}
	if diff := cmp.Diff(want, infos(mustOpen(t, save(t, container(header, 5))))); diff != "" {
		t.Error(diff)
	}
}

var badFiles = func() map[string][]byte {
	one := entry("a", "F32", "[2]", 0, 8)
	return map[string][]byte{
		"the file is empty":           {},
		"only 3 bytes":                {1, 2, 3},
		"starts with zeros":           make([]byte, 64),
		"Git LFS pointer":             []byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"),
		"HTML page":                   []byte("\n<!DOCTYPE html><html></html>"),
		"pickle":                      []byte("PK\x03\x04\x00\x00\x08\x08archive/data.pkl"),
		"GGUF":                        []byte("GGUF\x03\x00\x00\x00........"),
		"over the limit":              binary.LittleEndian.AppendUint64(nil, 1<<63),
		"truncated: a header":         container("{"+one+"}", 8)[:20],
		`truncated: tensor "a"`:       container("{"+one+"}", 7),
		"1 stray bytes":               container("{"+one+"}", 9),
		"not valid UTF-8":             container("{\"\xff\":1}", 0),
		"not valid JSON":              container("{"+one, 8),
		"not a JSON object":           container("[]", 0),
		`"a" appears twice`:           container("{"+one+","+one+"}", 8),
		"dtype appears twice":         container(`{"a":{"dtype":"U8","dtype":"I8"}}`, 0),
		"dtype is missing":            container(`{"a":null}`, 0),
		`metadata "k" is not`:         container(`{"__metadata__":{"k":1}}`, 0),
		`"b" overlaps tensor "a"`:     container("{"+one+","+entry("b", "F32", "[2]", 4, 12)+"}", 12),
		`"b" follows a gap of 4`:      container("{"+one+","+entry("b", "F32", "[2]", 12, 20)+"}", 20),
		`unknown dtype "F7"`:          container("{"+entry("a", "F7", "[1]", 0, 1)+"}", 1),
		"shape is not a list":         container("{"+entry("a", "U8", "[-1]", 0, 1)+"}", 1),
		"overflows":                   container("{"+entry("a", "U8", "[4294967296,4294967296]", 0, 0)+"}", 0),
		"not a whole number of bytes": container("{"+entry("a", "F4", "[3]", 0, 1)+"}", 1),
		"not an ascending pair":       container("{"+entry("a", "U8", "[1]", 1, 0)+"}", 1),
		"takes 8 bytes":               container("{"+entry("a", "F32", "[2]", 0, 4)+"}", 4),
	}
}()

func TestRefusesBadFiles(t *testing.T) {
	paths := map[string]string{"no such file": filepath.Join(t.TempDir(), "absent"), "a folder": t.TempDir()}
	for cause, content := range badFiles {
		paths[cause] = save(t, content)
	}
	for cause, path := range paths {
		if _, err := Open(path); !job.IsRefusal(err) || !strings.HasPrefix(err.Error(), path+": ") ||
			!strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestWriterRefusesBadTensors(t *testing.T) {
	good := Info{"a", U8, []int{1}}
	for _, bad := range []Info{good, {metadataKey, U8, nil}, {"\xff", U8, nil}, {"b", "F7", nil}, {"b", U8, []int{-1}}} {
		if _, err := NewLayout([]Info{good, bad}); err == nil {
			t.Errorf("accepted %v", bad)
		}
	}
	if err := Write(io.Discard, []Info{good}, func(Info) []byte { return nil }); err == nil {
		t.Error("accepted data of the wrong size")
	}
}

func TestShard(t *testing.T) {
	file := mustOpen(t, save(t, encode(t, Info{"w", U16, []int{2, 4, 1}}, Info{"v", F4, []int{2, 2}})))
	weight, _ := file.Tensor("w") // bytes 1 to 16
	for _, test := range []struct {
		axis, rank, ranks int
		shape             []int
		data              []byte
	}{
		{0, 1, 2, []int{1, 4, 1}, []byte{9, 10, 11, 12, 13, 14, 15, 16}},
		{1, 0, 2, []int{2, 2, 1}, []byte{1, 2, 3, 4, 9, 10, 11, 12}},
		{1, 3, 4, []int{2, 1, 1}, []byte{7, 8, 15, 16}},
	} {
		info, data, err := weight.Shard(test.axis, test.rank, test.ranks)
		if err != nil || !slices.Equal(info.Shape, test.shape) || !bytes.Equal(data, test.data) {
			t.Errorf("%v: got %v, %v, %v", test, info, data, err)
		}
	}
	for _, bad := range [][3]int{{2, 0, 1}, {-1, 0, 1}, {0, 2, 2}, {0, 0, 0}, {1, 0, 3}} {
		if _, _, err := weight.Shard(bad[0], bad[1], bad[2]); !job.IsRefusal(err) {
			t.Errorf("%v: got %v", bad, err)
		}
	}
	packed, _ := file.Tensor("v")
	if _, _, err := packed.Shard(1, 0, 2); err == nil {
		t.Error("split a byte between ranks")
	}
}

func TestAdviceNeverChangesBytes(t *testing.T) {
	info := Info{"w", U8, []int{1 << 20}}
	mapped, onHeap := mustOpen(t, save(t, encode(t, info))).Tensors()[0].Data(), counting(info)
	for _, data := range [][]byte{mapped, onHeap} {
		paging.Prefetch(data[3:])
		paging.Release(data[3:])
		paging.Release(data[:0])
		if !bytes.Equal(data, counting(info)) {
			t.Error("the bytes changed")
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(bytes.Clone(mustOpen(f, referencePath).Bytes()))
	for _, content := range badFiles {
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		file, err := parse(content)
		if err != nil {
			return
		}
		covered := prefixBytes + len(file.Header())
		for _, tensor := range file.Tensors() {
			covered += len(tensor.Data())
			if part, data, err := tensor.Shard(1, 1, 2); err == nil && part.Bytes() != int64(len(data)) {
				t.Errorf("%v has %d bytes", part, len(data))
			}
		}
		if covered != len(content) {
			t.Errorf("%d of %d bytes are accounted for", covered, len(content))
		}
		again, err := parse(encode(t, infos(file)...))
		if err != nil || !cmp.Equal(inDataOrder(infos(again)), inDataOrder(infos(file))) {
			t.Errorf("rewriting changed the tensors: %v", err)
		}
	})
}

func BenchmarkOpen90000Tensors(b *testing.B) {
	tensors := make([]Info, 90_000)
	for i := range tensors {
		tensors[i] = Info{fmt.Sprintf("model.layers.%d.mlp.experts.%d.down_proj.weight", i/1500, i%1500), BF16, []int{2, 2}}
	}
	path := save(b, encode(b, tensors...))
	for b.Loop() {
		mustOpen(b, path).Close()
	}
}

func parse(content []byte) (*File, error) {
	file := &File{content: &paging.File{Bytes: content}}
	return file, file.parse(content)
}
