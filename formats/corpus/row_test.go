package corpus

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

// calibrate reads one file of a folder, or with the name "" all of it. The folder is also the model's.
func calibrate(t testing.TB, files map[string]string, name string, count, length int) ([][]int32, []string, error) {
	folder := saveAll(t, files)
	return Calibration(t.Context(), Request{
		Name: filepath.Join(folder, name), Tokenizer: spelling(t), ModelDir: folder, Count: count, Length: length,
		Vocabulary: 128,
	})
}

// spell undoes the tokenizer of spelling, with a bar between windows.
func spell(windows [][]int32) string {
	texts := make([]string, len(windows))
	for i, window := range windows {
		texts[i] = string(window)
	}
	return strings.Join(texts, "|")
}

func TestShapesOfJSON(t *testing.T) {
	lines := `{"id":1,"text":"ab"}` + "\n" + `{"id":2,"text":"cd"}` + "\n"
	for name, content := range map[string]string{
		"lines":              lines,
		"as Windows saves":   "\uFEFF\r\n" + strings.ReplaceAll(lines, "\n", "\r\n\r\n"),
		"gzip":               gzipped(lines),
		"list":               ` [ {"text":"ab"}, {"text":null}, {"text":" "}, {}, {"text":"cd"} ] `,
		"Python's numbers":   `{"text":"ab","a":"\\\" NaN \\","b":-Infinity}{"text":NaN}{"text":"cd","b":[Infinity]}`,
		"strings":            `["ab","cd"]`,
		"wrapped":            `{"version":"1","data":[{"text":"ab"},{"text":"cd"}]}`,
		"columns":            `{"id":[1,2],"Text":["ab","cd"]}`,
		"pandas columns":     `{"text":{"9":"ab","10":"cd"}}`,
		"pandas index":       `{"0":{"text":"ab"},"1":{"text":"cd"}}`,
		"the only strings":   `{"n":1,"poem":"ab"}{"n":2,"poem":"cd"}`,
		"a break of itself":  `{"content":"ab\n","url":"u"}{"content":"cd"}`,
		"a row without it":   `{"url":"u"}{"text":"ab"}{"url":"u"}{"id":1}{"text":"cd"}`,
		"no guessed column":  `{"n":1}{"poem":"ab"}{"n":3}{"poem":"cd"}`,
		"completions":        `{"prompt":"a","completion":"b","label":true}{"prompt":"cd","completion":null}`,
		"preferences":        `{"prompt":"a","chosen":"b","rejected":"x"}{"chosen":"cd","rejected":"x"}`,
		"columns of pairs":   `{"prompt":["a","c"],"completion":["b","d"]}`,
		"untemplated Alpaca": `{"instruction":"ab","input":"","output":"cd"}`,
		"no template":        `{"messages":[{"role":"user","content":"x"}],"text":"ab"}{"text":"cd"}`,
	} {
		windows, _, err := calibrate(t, map[string]string{"a.jsonl": content}, "a.jsonl", 1, 7)
		if got := spell(windows); got != "^ab\n\ncd" || err != nil {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestIDsAreUsedAsTheyAre(t *testing.T) {
	for _, content := range []string{
		`{"text":"x","input_ids":[1,2,3]} {"input_ids":[4,5,6]}`,
		`[[1,2],[3,4,5,6,7]]`,
		`[1,2,3,4,5,6]`,
		"[1,2,3]\n[4,5,6]\n",
		`{"input_ids":[0,1,2,3],"attention_mask":[0,1,1,1]} {"input_ids":"[4.0, 5, 6]"}`,
		`{"input_ids":"[1,2,3,0,4,5,6]","attention_mask":"[1,1,1,0,1,1,1]"}`,
		`{"input_ids":[[1,2,3,0],[4,5,6,0]],"attention_mask":[[1,1,1,0],[1,1,1,0]]}`,
	} {
		windows, notes, err := calibrate(t, map[string]string{"a.json": content}, "a.json", 2, 3)
		if !cmp.Equal(windows, [][]int32{{1, 2, 3}, {4, 5, 6}}) || notes != nil || err != nil {
			t.Errorf("%s: got %v, %q, %v", content, windows, notes, err)
		}
	}
}

func TestOnlyTextNeedsATokenizer(t *testing.T) {
	folder := saveAll(t, map[string]string{"ids.json": "[1,2,3]", "text.json": `"abc"`})
	request := Request{Name: filepath.Join(folder, "ids.json"), ModelDir: folder, Count: 1, Length: 3}
	if windows, err := Windows(t.Context(), request); !cmp.Equal(windows, [][]int32{{1, 2, 3}}) {
		t.Errorf("got %v, %v", windows, err)
	}
	request.Name = filepath.Join(folder, "text.json")
	if _, err := Windows(t.Context(), request); !errors.Is(err, tokenizer.ErrNone) || strings.Contains(err.Error(), "row") {
		t.Errorf("got %v", err)
	}
}

func TestSkippedRowsAreCounted(t *testing.T) {
	content := `{"txt":"a"}{"text":"bc"}{"txt":"d"}`
	windows, notes, err := calibrate(t, map[string]string{"a.jsonl": content}, "a.jsonl", 1, 3)
	if spell(windows) != "^bc" || len(notes) != 1 || !strings.HasSuffix(notes[0], "skipped: 2") {
		t.Errorf("got %q, %q, %v", spell(windows), notes, err)
	}
}

func TestPairsBecomeConversations(t *testing.T) {
	const (
		template     = brief + "{{ '>' if add_generation_prompt }}{{ mood }}"
		user, answer = `{"role":"user","content":"Q"}`, `{"role":"assistant","content":"R"}`
	)
	for content, want := range map[string]string{
		`{"instruction":"Q","input":"I","output":"R"}`:                        "^uQ\n\nIaR",
		`{"system":"S","history":[["H","J"]],"instruction":"Q","output":"R"}`: "^sSuHaJuQaR",
		`{"question":"Q","answer":4}`:                                         "^uQa4",
		`{"prompt":[` + user + `]}`:                                           "^uQ>",
		`{"prompt":[` + user + `],"completion":[` + answer + `]}`:             "^uQaR",
		`{"prompt":"Q","chosen":[` + answer + `],"rejected":[]}`:              "^uQaR",
		`{"prompt":"Q","chosen":[` + user + `,` + answer + `]}`:               "^uQaR",
		fmt.Sprintf(`{"messages":[%q,%q]}`, user, answer):                     "^uQaR",
		`{"messages":[` + user + `],"chat_template_kwargs":{"mood":"!"}}`:     "^uQ!",
	} {
		windows, _, err := calibrate(t, map[string]string{"a.json": content, "chat_template.jinja": template}, "a.json", 1, 99)
		if got := spell(windows); got != want {
			t.Errorf("%s: got %q, %v", content, got, err)
		}
	}
}

const brief = "^{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}"

func TestConversations(t *testing.T) {
	for _, content := range []string{
		`{"messages":[{"role":"user","content":"b"},{"role":"assistant","content":"c"}]}{"messages":[{"role":"user","content":"de"}]}`,
		`[{"conversations":[{"from":"human","value":"b"},{"from":"gpt","value":"c"}]},{"conversations":[{"from":"human","value":"de"}]}]`,
		`[{"content":"b","role":"user"},{"content":"c","role":"assistant"}] [{"role":"user","content":"de"}]`,
	} {
		windows, _, err := calibrate(t, map[string]string{"a.json": content, "chat_template.jinja": brief}, "a.json", 3, 4)
		if got := spell(windows); got != "^uba|^c^u" || err != nil {
			t.Errorf("%s: got %q, %v", content, got, err)
		}
	}
}

func TestRefusesRows(t *testing.T) {
	for cause, content := range map[string]string{
		`cannot tell which of the columns ["title" "poem"]`: `{"title":"a","poem":"b"}`,
		"holds strings, not messages":                       `{"messages":["hello","hi"]}`,
		"must each be a text or a list":                     `{"question":"a","answer":{"text":"b"}}`,
		`cannot tell which of the columns ["a" "b"]`:        `{"a":"x"}{"b":"y"}`,
		"row 2: not valid JSON":                             `{"text":"a"} {'text':'b'}`,
		"row 2: the JSON is cut short":                      `[{"text":"a"}`,
		"row 1: not UTF-8":                                  "{\"text\":\"caf\xe9\"}",
		"a number or a truth value":                         `{"text":7}`,
		"value 2 of input_ids":                              `{"input_ids":[1,-100]}`,
		"the id 128 is outside":                             `{"input_ids":[1,128]}`,
		"attention_mask has 1 values":                       `{"input_ids":[1,2],"attention_mask":[1]}`,
		"a string that is not a JSON list":                  `{"messages":"hello"}`,
		"holds strings, not token ids":                      `{"input_ids":["1","2"]}`,
		"mixes input_ids with text":                         `{"input_ids":[1]}{"text":"a"}`,
		"has no chat template":                              `{"messages":[{"role":"user","content":"a"}]}`,
		"nested more than":                                  `[[[[[[[["a"]]]]]]]]`,
		"an HTML page":                                      "<!DOCTYPE html>",
		"the text is empty":                                 "",
		"rows in a row are empty":                           strings.Repeat("null\n", maxEmptyRows+1),
		"over the limit of 64 MiB":                          `"` + strings.Repeat("a", 2*maxRowBytes),
	} {
		_, _, err := calibrate(t, map[string]string{"a.json": content}, "a.json", 1, 8)
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), "a.json: ") || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestAListIsReadOnlyAsFarAsNeeded(t *testing.T) {
	content := "[" + strings.Repeat(`{"text":"abcdefgh"},`, 2000) + "not JSON"
	if windows, _, err := calibrate(t, map[string]string{"a.json": content}, "a.json", 2, 4); spell(windows) != "^abc|^def" {
		t.Errorf("got %q, %v", spell(windows), err)
	}
}

func TestFolder(t *testing.T) {
	files := map[string]string{
		"a-test.txt": "d", "dev/x.jsonl.gz": gzipped(`"c"`), "more.txt": "b",
		"train/0.arrow":    arrowStream(table(`[{"text":"a"}]`)),
		"train/state.json": "{", "train/dataset_info.json": "{", "train/cache-1.arrow": "x", ".git/a.txt": "x",
		"README.txt": "x", "a.png": "x",
	}
	windows, notes, err := calibrate(t, files, "", 2, 99)
	want := []string{"the data fills only 1 x 11 tokens of the 2 x 99 that were asked for"}
	if spell(windows) != "^a\n\nb\n\nc\n\nd" || !slices.Equal(notes, want) {
		t.Errorf("got %q, %q, %v", spell(windows), notes, err)
	}
	if got := spell(must(windowsOf(saveAll(t, files), spelling(t), 1, 99))); got != "^d\n\nc\n\nb\n\na" {
		t.Errorf("validation got %q", got)
	}
}

// serveDataset stands in for the Hub with org/name, whose files are in one revision. It returns the paths fetched.
func serveDataset(t *testing.T, revision string, files map[string]string) (*httptest.Server, *[]string) {
	commit, other, fetched := strings.Repeat("a", 40), strings.Repeat("b", 40), new([]string)
	routes := http.NewServeMux()
	routes.HandleFunc("/api/datasets/org/name/revision/{name}", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"sha":%q}`, map[bool]string{true: commit, false: other}[r.PathValue("name") == revision])
	})
	routes.HandleFunc("/api/datasets/org/name/tree/{commit}", func(w http.ResponseWriter, r *http.Request) {
		entries := []map[string]any{{"type": "file", "path": "README.md", "oid": other}}
		for path, content := range files {
			if digest := fmt.Sprintf("%x", sha256.Sum256([]byte(content))); r.PathValue("commit") == commit {
				entries = append(entries,
					map[string]any{"type": "file", "path": path, "size": len(content), "lfs": map[string]any{"oid": digest}})
			}
		}
		must(0, json.NewEncoder(w).Encode(entries))
	})
	routes.HandleFunc("/datasets/org/name/resolve/"+commit+"/{path...}", func(w http.ResponseWriter, r *http.Request) {
		*fetched = append(*fetched, r.PathValue("path"))
		fmt.Fprint(w, files[r.PathValue("path")])
	})
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	for name, value := range map[string]string{"HF_ENDPOINT": server.URL, "HF_HUB_CACHE": t.TempDir(), "HF_TOKEN": "none",
		"HF_HUB_OFFLINE": "0"} {
		t.Setenv(name, value)
	}
	return server, fetched
}

func TestHubDataset(t *testing.T) {
	files := map[string]string{}
	for i, name := range []string{"train-0", "train-1", "train-2", "test-0"} {
		files["data/"+name+".parquet"] = parquetFile(table(fmt.Sprintf(`[{"input_ids":[%d,7]}]`, i)))
	}
	for _, revision := range []string{"main", convertedRevision} {
		server, fetched := serveDataset(t, revision, files)
		request := Request{Name: "org/name", Tokenizer: spelling(t), Count: 2, Length: 2}
		check := func(state string) {
			if windows, _, err := Calibration(t.Context(), request); !cmp.Equal(windows, [][]int32{{0, 7}, {1, 7}}) {
				t.Errorf("%s, %s: got %v, %v", revision, state, windows, err)
			}
		}
		refused := func(request Request, cause string) {
			if _, _, err := Calibration(t.Context(), request); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s: want a refusal with %q, got %v", revision, cause, err)
			}
		}
		check("first")
		check("cached")
		refused(Request{Name: "org/absent", Tokenizer: request.Tokenizer, Count: 1, Length: 2}, "not a file or folder here")
		refused(Request{Name: "org/name@v1", Tokenizer: request.Tokenizer, Count: 1, Length: 2}, "no Parquet files")
		server.Close()
		if want := []string{"data/train-0.parquet", "data/train-1.parquet"}; !slices.Equal(*fetched, want) {
			t.Errorf("%s: fetched %q", revision, *fetched)
		}
		t.Setenv("HF_HUB_OFFLINE", "1")
		check("offline")
		request.Count = 3
		refused(request, "train-2.parquet is not in the cache")
	}
}

func FuzzJSON(f *testing.F) {
	f.Add(`[{"text":"ab"},{"data":[{"Text":{"0":"a","1":"b"}}]}]`)
	f.Add(`{"input_ids":[[1,2],[3]],"attention_mask":[[1,0],[1]],"tools":"x"} {"messages":"[]"}`)
	f.Fuzz(func(t *testing.T, content string) {
		checkOutcome(t, "a.json", content)
	})
}

// checkOutcome accepts whole windows or a refusal.
func checkOutcome(t *testing.T, name, content string) {
	windows, _, err := calibrate(t, map[string]string{name: content}, name, 3, 4)
	if err != nil && !job.IsRefusal(err) || err == nil &&
		(len(windows) == 0 || len(windows[0]) != len(windows[len(windows)-1])) {
		t.Fatalf("got %v, %v", windows, err)
	}
}
