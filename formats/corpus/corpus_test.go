package corpus

import (
	"compress/gzip"
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

const samplePath = "../../testdata/tiny-llama-fp8/tokenizer.json"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func save(t testing.TB, content string) string {
	return filepath.Join(saveAll(t, map[string]string{"file": content}), "file")
}

func saveTokenizer(t testing.TB, content string) (folder string) {
	return saveAll(t, map[string]string{"tokenizer.json": content})
}

// saveAll returns a new folder with the files.
func saveAll(t testing.TB, files map[string]string) string {
	folder := t.TempDir()
	for name, content := range files {
		path := filepath.Join(folder, name)
		must(0, os.MkdirAll(filepath.Dir(path), 0o755))
		must(0, os.WriteFile(path, []byte(content), 0o644))
	}
	return folder
}

func windowsOf(path string, tok *tokenizer.Tokenizer, count, length int) ([][]int32, error) {
	return Windows(context.Background(), Request{Name: path, Tokenizer: tok, Count: count, Length: length})
}

func gzipped(content string) string {
	var packed strings.Builder
	writer := gzip.NewWriter(&packed)
	must(io.WriteString(writer, content))
	must(0, writer.Close())
	return packed.String()
}

var passage = string(must(embedded.ReadFile("passage.txt")))

// letters gives a, b and c the ids 1, 2 and 3, and may add 9 as BOS.
func letters(t testing.TB, addsBOS bool) *tokenizer.Tokenizer {
	processor := "null"
	if addsBOS {
		processor = `{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{}}],"special_tokens":{"s":{"ids":[9]}}}`
	}
	return must(tokenizer.Open(t.Context(),
		saveTokenizer(t, `{"model":{"vocab":{"a":1,"b":2,"c":3},"merges":[]},"post_processor":`+processor+`}`)))
}

func TestWindows(t *testing.T) {
	path := save(t, "abcabca")
	for _, test := range []struct {
		addsBOS       bool
		count, length int
		want          [][]int32
	}{
		{false, 2, 2, [][]int32{{1, 2}, {3, 1}}},
		{false, 5, 3, [][]int32{{1, 2, 3}, {1, 2, 3}}},
		{true, 5, 3, [][]int32{{9, 1, 2}, {9, 3, 1}, {9, 2, 3}}},
		{true, 5, 99, [][]int32{{9, 1, 2, 3, 1, 2, 3, 1}}},
	} {
		if diff := cmp.Diff(test.want, must(windowsOf(path, letters(t, test.addsBOS), test.count, test.length))); diff != "" {
			t.Errorf("%v: %s", test, diff)
		}
	}
}

func TestHowAFileWasSavedDoesNotMatter(t *testing.T) {
	tok := must(tokenizer.Open(t.Context(), filepath.Dir(samplePath)))
	want := must(windowsOf("", tok, 8, 512))
	if len(want) != 8 {
		t.Fatalf("the built-in passage fills %d windows", len(want))
	}
	windows := strings.ReplaceAll(passage, "\n", "\r\n")
	for name, content := range map[string]string{
		"gzip": gzipped(windows), "CRLF": windows, "CR": strings.ReplaceAll(passage, "\n", "\r"), "BOM": "\uFEFF" + passage,
		"UTF-16LE": must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)),
		"UTF-16BE": must(unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(passage)),
	} {
		if !cmp.Equal(want, must(windowsOf(save(t, content), tok, 8, 512))) {
			t.Errorf("%s gives other ids", name)
		}
	}
}

func TestReadsOnlyWhatItNeeds(t *testing.T) {
	tok := must(tokenizer.Open(t.Context(), filepath.Dir(samplePath)))
	// Long tokens force a second read, and cuts fall inside characters. The bad last byte must stay unread.
	for _, unit := range []string{passage, "\u4eca\U0001f44d", strings.Repeat(" ", 200) + "x\n"} {
		text := strings.Repeat(unit, 1+200_000/len(unit))
		path, whole := save(t, text+"\xff"), tok.Encode(text)
		for length := 100; length < 104; length++ {
			if got := slices.Concat(must(windowsOf(path, tok, 3, length))...); !slices.Equal(got, whole[:3*length]) {
				t.Errorf("%.20q: the windows are not the start of the whole text", unit)
			}
		}
	}
}

func TestRefuses(t *testing.T) {
	tok := letters(t, true)
	for cause, path := range map[string]string{
		"fewer than 2 tokens":      save(t, "a"),
		"line 2 has the byte 0xE9": save(t, "abc\ncaf\xe9 abc"),
		"line 1 has the byte 0x00": save(t, "a\x00b\x00c\x00"),
		"Git LFS pointer":          save(t, "version https://git-lfs.github.com/spec/v1\noid sha256:abc\n"),
		"cut short":                save(t, gzipped(passage)[:900]),
		"the folder has no file":   t.TempDir(),
		"no such file":             filepath.Join(t.TempDir(), "absent"),
	} {
		if _, err := windowsOf(path, tok, 1, 8); !job.IsRefusal(err) || !strings.HasPrefix(err.Error(), path) ||
			!strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
	for _, size := range [][2]int{{0, 8}, {1, 1}, {1 << 20, 1 << 20}} {
		if _, err := windowsOf("", tok, size[0], size[1]); !job.IsRefusal(err) {
			t.Errorf("%v: got %v", size, err)
		}
	}
}

func TestChunksDoNotShow(t *testing.T) {
	tok := must(tokenizer.Open(t.Context(), filepath.Dir(samplePath)))
	for shift := range 6 {
		text := strings.Repeat("x", shift) + strings.Repeat("\U0001f44d\r\n", textChunkBytes/4)
		want := tok.Encode(strings.ReplaceAll(text, "\r", ""))
		if got := must(windowsOf(save(t, text), tok, 1, 1<<20))[0]; !slices.Equal(got, want) {
			t.Errorf("shift %d gives other ids", shift)
		}
	}
}

func TestBuiltinCorpus(t *testing.T) {
	seen := map[string]bool{}
	for _, name := range append(must(fs.Glob(embedded, "builtin/*.txt")), "passage.txt") {
		for line := range strings.Lines(string(must(embedded.ReadFile(name)))) {
			if len(line) > 80 && seen[line[:80]] {
				t.Errorf("%s repeats %.80q", name, line)
			}
			seen[line[:min(len(line), 80)]] = true
		}
	}
	windows, notes, err := Calibration(t.Context(),
		Request{Tokenizer: must(tokenizer.Open(t.Context(), filepath.Dir(samplePath))), Count: 128, Length: 512})
	if len(windows) != 128 || notes != nil || err != nil {
		t.Errorf("got %d windows, %q, %v", len(windows), notes, err)
	}
}

func FuzzWindows(f *testing.F) {
	tok := letters(f, true)
	f.Add("\xff\xfea\x00b\x00c")
	f.Add("abcabc\r\nabc")
	f.Fuzz(func(t *testing.T, content string) {
		windows, err := windowsOf(save(t, content), tok, 2, 4)
		if err != nil && !job.IsRefusal(err) || err == nil && (len(windows) == 0 || len(windows) > 2) {
			t.Fatalf("got %v, %v", windows, err)
		}
		for _, window := range windows {
			if len(window) < 2 || len(window) > 4 || window[0] != 9 {
				t.Errorf("got the window %v", window)
			}
		}
	})
}

func TestEachWindowStartsWithTheWholePrefix(t *testing.T) {
	const file = `{"model":{"vocab":{"a":1},"merges":[]},"post_processor":{"type":"TemplateProcessing",
		"single":[{"SpecialToken":{"id":"x"}},{"Sequence":{}}],"special_tokens":{"x":{"ids":[8,9]}}}}`
	tok := must(tokenizer.Open(t.Context(), saveTokenizer(t, file)))
	for length, want := range map[int][]int32{2: {8, 1}, 4: {8, 9, 1, 1}} {
		if got := must(windowsOf(save(t, "aaaaaa"), tok, 2, length)); !cmp.Equal(got, [][]int32{want, want}) {
			t.Errorf("windows of %d: got %v", length, got)
		}
	}
}
