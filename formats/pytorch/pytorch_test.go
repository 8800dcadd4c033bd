package pytorch

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// peers/goldens/pickles.py writes the files in testdata.
var savedByTorch = []string{"zip.bin", "protocol4.bin", "legacy.bin"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func golden(name string) []byte { return must(os.ReadFile(filepath.Join("testdata", name))) }

func open(t *testing.T, content []byte) (*safetensors.File, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "pytorch_model.bin")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := Open(t.Context(), storage.Any{}, path)
	if err == nil {
		t.Cleanup(func() { file.Close() })
	}
	return file, err
}

func TestTensorsAreThoseThatTorchSaved(t *testing.T) {
	expected := must(safetensors.Open("testdata/expected.safetensors"))
	defer expected.Close()
	for _, name := range savedByTorch {
		file := must(open(t, golden(name)))
		if len(file.Tensors()) != len(expected.Tensors()) {
			t.Fatalf("%s has %d tensors, want %d", name, len(file.Tensors()), len(expected.Tensors()))
		}
		for _, want := range expected.Tensors() {
			got, _ := file.Tensor(want.Name)
			if got.DType != want.DType || !slices.Equal(got.Shape, want.Shape) {
				t.Fatalf("%s: got %v, want %v", name, got.Info, want.Info)
			}
			if !bytes.Equal(got.Copy(), want.Data()) || !bytes.Equal(got.Data(), want.Data()) {
				t.Errorf("%s: %s has other elements", name, want.Name)
			}
		}
		shared, _ := file.Tensor("shared")
		for other, want := range map[string]bool{"tied": true, "rows": false} {
			if tensor, _ := file.Tensor(other); shared.SharesBytes(tensor) != want {
				t.Errorf("%s: %s shares its bytes: %v", name, other, !want)
			}
		}
	}
}

func pickledString(text string) string {
	return "X" + string(binary.LittleEndian.AppendUint32(nil, uint32(len(text)))) + text
}

func pickledInts(values ...int) (pickle string) {
	for _, value := range values {
		pickle += "\x8a\x08" + string(binary.LittleEndian.AppendUint64(nil, uint64(value)))
	}
	return pickle
}

// pickledView is a state dict with one view, w, of the I32 storage 0.
func pickledView(elements, offset int, shape, strides []int) string {
	storage := "(" + pickledString("storage") + "ctorch\nIntStorage\n" + pickledString("0") + pickledString("cpu") +
		pickledInts(elements) + "tQ"
	return "\x80\x02}" + pickledString("w") + "ctorch._utils\n_rebuild_tensor_v2\n(" + storage + pickledInts(offset) +
		"(" + pickledInts(shape...) + "t(" + pickledInts(strides...) + "t\x89}tRs."
}

func zipped(method uint16, members map[string]string) []byte {
	var content bytes.Buffer
	archive := zip.NewWriter(&content)
	for name, data := range members {
		must(must(archive.CreateHeader(&zip.FileHeader{Name: "archive/" + name, Method: method})).Write([]byte(data)))
	}
	must(0, archive.Close())
	return content.Bytes()
}

// saved is an archive whose one storage has four elements.
func saved(pickle string) []byte {
	return zipped(zip.Store, map[string]string{"data.pkl": pickle, "data/0": strings.Repeat("\x00", 16)})
}

// A tensor of several pieces is read in runs that start inside elements and rows.
func TestALargeTransposedTensorStreams(t *testing.T) {
	const rows, columns = 1531, 1409
	var stored []byte
	for i := range rows * columns {
		stored = binary.LittleEndian.AppendUint32(stored, uint32(i))
	}
	pickle := pickledView(rows*columns, 0, []int{columns, rows}, []int{1, columns})
	file := must(open(t, zipped(zip.Store, map[string]string{"data.pkl": pickle, "data/0": string(stored)})))
	var got []byte
	for run := range slices.Chunk(file.Tensors()[0].View(), 1_000_003) {
		paging.Prefetch(run)
		got = append(got, run...)
		paging.Release(run)
	}
	for i := range rows * columns {
		if value, want := binary.LittleEndian.Uint32(got[4*i:]), i%rows*columns+i/rows; int(value) != want {
			t.Fatalf("element %d is %d, want %d", i, value, want)
		}
	}
}

func badFiles() map[string][]byte {
	vector := pickledView(4, 0, []int{4}, []int{1})
	return map[string][]byte{
		`refers to "posix.system"`:             saved("\x80\x02cposix\nsystem\n" + pickledString("true") + "\x85R."),
		`refers to "builtins.eval"`:            saved("\x80\x04\x8c\x08builtins\x8c\x04eval\x93."),
		`"torch.nn.modules.linear.Linear"`:     golden("module.bin"),
		`since "model" holds no single tensor`: golden("training.bin"),
		"calls torch.Tensor with 1 arguments":  saved("\x80\x02ctorch\nTensor\nK\x01\x85R."),
		"opcode 0x69":                          saved("(iposix\nsystem\n."),
		"holds no state dict":                  saved("\x80\x02]."),
		"an overlong string":                   saved("\x80\x02X\xff\xff\xff\x7f"),
		"instructions":                         saved(strings.Repeat("N", maxInstructions+1)),
		"or 67108864 bytes": zipped(zip.Deflate,
			map[string]string{"data.pkl": strings.Repeat(pickledString(string(make([]byte, 4096))), 1<<14+1)}),
		"a reference to nothing":                saved("\x80\x02h\x07."),
		"reaches outside its storage":           saved(pickledView(4, 1, []int{2, 2}, []int{2, 1})),
		"strides [-1] reaches outside":          saved(pickledView(4, 3, []int{2}, []int{-1})),
		"strides [4611686018427387904] reaches": saved(pickledView(4, 0, []int{5}, []int{1 << 62})),
		"starts outside its storage":            saved(pickledView(4, 1<<62, []int{1}, []int{1})),
		"times the file's size":                 saved(pickledView(4, 0, []int{1 << 40}, []int{0})),
		"overflows":                             saved(pickledView(4, 0, []int{1 << 40, 1 << 40}, []int{0, 0})),
		"has 16 bytes, and the pickle says 20":  saved(pickledView(5, 0, []int{4}, []int{1})),
		"its storage is not in the file":        zipped(zip.Store, map[string]string{"data.pkl": vector}),
		"compressed": zipped(zip.Deflate,
			map[string]string{"data.pkl": vector, "data/0": "0123456789abcdef"}),
		"big-endian": zipped(zip.Store,
			map[string]string{"data.pkl": vector, "byteorder": "big"}),
		"a zip archive, but not one that torch.save": zipped(zip.Store, map[string]string{"notes.txt": ""}),
		"a pickle, but not one that torch.save":      []byte("\x80\x02}."),
		"end its name in .safetensors":               golden("expected.safetensors"),
		"Git LFS pointer":                            []byte("version https://git-lfs.github.com/spec/v1\n"),
		"the file is empty":                          nil,
	}
}

func TestBadFilesAreRefusedByCause(t *testing.T) {
	for cause, content := range badFiles() {
		if _, err := open(t, content); !job.IsRefusal(err) || !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("got %v, want a refusal that says %q", err, cause)
		}
	}
}

func TestTruncatedFilesAreRefused(t *testing.T) {
	for _, name := range savedByTorch {
		content := golden(name)
		for length := len(content) - 1; length > 4; length -= 61 {
			if _, err := open(t, content[:length]); !job.IsRefusal(err) || !strings.Contains(fmt.Sprint(err), "truncated") {
				t.Fatalf("%d bytes of %s: got %v", length, name, err)
			}
		}
	}
}

// FuzzOpen wants any file refused, or else every one of its tensors readable.
func FuzzOpen(f *testing.F) {
	for _, name := range savedByTorch {
		f.Add(golden(name))
	}
	for _, content := range badFiles() {
		if len(content) < 1<<16 {
			f.Add(content)
		}
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		file, err := open(t, content)
		if err != nil {
			if !job.IsRefusal(err) {
				t.Fatalf("%v is no refusal", err)
			}
			return
		}
		for _, tensor := range file.Tensors() {
			if got := len(tensor.Copy()); int64(got) != tensor.Bytes() {
				t.Fatalf("%v has %d bytes", tensor.Info, got)
			}
		}
	})
}
