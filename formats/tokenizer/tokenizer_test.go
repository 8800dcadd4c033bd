package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
)

const samplePath = "../../testdata/tiny-llama-fp8/tokenizer.json"

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// TestMatchesHuggingFace uses the goldens that peers/goldens/tokenizer.py writes.
func TestMatchesHuggingFace(t *testing.T) {
	var goldens struct {
		Texts  []string
		Models map[string]map[string]any
		Kinds  map[string]struct {
			Model             string
			Options, Sections map[string]any
			Checksums         []uint32
			Prefix            []int32
		}
	}
	text, err := os.ReadFile("testdata/goldens.json")
	must(t, err)
	must(t, json.Unmarshal(text, &goldens))
	if len(goldens.Kinds) == 0 || len(goldens.Texts) == 0 {
		t.Fatal("no goldens")
	}
	for name, kind := range goldens.Kinds {
		t.Run(name, func(t *testing.T) {
			model := maps.Clone(goldens.Models[kind.Model])
			maps.Copy(model, kind.Options)
			kind.Sections["model"] = model
			file, err := json.Marshal(kind.Sections)
			must(t, err)
			tokenizer, err := parse(file)
			must(t, err)
			if !slices.Equal(tokenizer.Prefix(), kind.Prefix) {
				t.Errorf("the prefix is %v", tokenizer.Prefix())
			}
			for i, text := range goldens.Texts {
				ids := strings.Trim(fmt.Sprint(tokenizer.Encode(text)), "[]")
				if crc32.ChecksumIEEE([]byte(ids)) != kind.Checksums[i] {
					t.Errorf("wrong ids for %.100q: %.200s", text, ids)
				}
			}
		})
	}
}

// parse reads a tokenizer.json as it is, as Hugging Face tokenizers does.
func parse(text []byte) (*Tokenizer, error) {
	var d definition
	if err := d.readTokenizerJSON(text); err != nil {
		return nil, err
	}
	return d.build()
}

const tinyModel = `"model":{"type":"BPE","vocab":{"a":0,"b":1,"ab":2,"aa":3},"merges":["a b",["a","a"]]}`

func splitBy(pattern string) string {
	return fmt.Sprintf(`{%s,"pre_tokenizer":{"type":"Split","pattern":{"Regex":%q}}}`, tinyModel, pattern)
}

var unsupportedFiles = []string{
	`{"model":{"type":"Unigram","vocab":[["a",0.0]]}}`,
	`{"model":{"vocab":{"a":0},"continuing_subword_prefix":"##"}}`,
	`{"model":{"type":"BPE","dropout":0.1}}`,
	`{"model":{"type":"BPE","end_of_word_suffix":"</w>"}}`,
	`{` + tinyModel + `,"normalizer":{"type":"Sequence","normalizers":[{"type":"Lowercase"}]}}`,
	`{` + tinyModel + `,"normalizer":{"type":"Replace","pattern":{"Regex":"\\b"},"content":" "}}`,
	`{` + tinyModel + `,"pre_tokenizer":{"type":"Whitespace"}}`,
	`{` + tinyModel + `,"post_processor":{"type":"BertProcessing"}}`,
	splitBy(`\w+`), splitBy(`(a+)+b`), splitBy(`[a[b]]`), splitBy(`[\p{L}&&a]`), splitBy(`a++`), splitBy(`(?m:.)`),
	splitBy(`(a`),
}

var malformedFiles = []string{
	``, `{"model":`, `{"a":0,"b":1}`, `version https://git-lfs.github.com/spec/v1`,
	`{"model":{"type":"BPE","vocab":{"a":-1},"merges":[]}}`,
	`{"model":{"type":"BPE","vocab":{"a":0},"merges":["a a"]}}`,
	`{"model":{"type":"BPE","vocab":{"a":0},"merges":[["a"]]}}`,
	`{"model":{"type":"BPE","vocab":{"a":0},"merges":[],"unk_token":"?"}}`,
	`{` + tinyModel + `,"added_tokens":7}`,
}

func TestOpenRefusesTokenizerJSON(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	for i, text := range slices.Concat(unsupportedFiles, malformedFiles) {
		must(t, os.WriteFile(path, []byte(text), 0o644))
		_, err := Open(t.Context(), filepath.Dir(path))
		if !job.IsRefusal(err) || !strings.HasPrefix(err.Error(), path) ||
			errors.Is(err, ErrUnsupported) != (i < len(unsupportedFiles)) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

// A quadratic merge loop would not finish this within the test's time limit.
func TestOneLongPiece(t *testing.T) {
	tokenizer, err := parse([]byte("{" + tinyModel + "}"))
	must(t, err)
	const pairs = 400_000
	want := append(slices.Repeat([]int32{3}, pairs-1), 0, 2)
	if !slices.Equal(tokenizer.Encode(strings.Repeat("aa", pairs)+"b"), want) {
		t.Error("wrong ids")
	}
}

func TestOpenSeesAChangedFile(t *testing.T) {
	dir := t.TempDir()
	for _, id := range []int32{7, 1000} {
		file := fmt.Appendf(nil, `{"model":{"merges":[],"vocab":{"a":%d}}}`, id)
		must(t, os.WriteFile(filepath.Join(dir, tokenizerJSON), file, 0o644))
		first, err := Open(t.Context(), dir)
		must(t, err)
		if again, _ := Open(t.Context(), dir); again != first || !slices.Equal(first.Encode("a"), []int32{id}) {
			t.Errorf("got %v, want %d from one tokenizer", first.Encode("a"), id)
		}
	}
}

// mergePlainly is BPE by its definition, over tokens of one letter to start with.
func mergePlainly(word string, merges [][2]string) []string {
	tokens := strings.Split(word, "")
	for {
		best, at := len(merges), -1
		for i := range len(tokens) - 1 {
			if rank := slices.Index(merges[:best], [2]string{tokens[i], tokens[i+1]}); rank >= 0 {
				best, at = rank, i
			}
		}
		if at < 0 {
			return tokens
		}
		tokens = slices.Replace(tokens, at, at+2, tokens[at]+tokens[at+1])
	}
}

// Short and long words take different paths, and so do those with a place that no merge spans, or a dropped byte.
func TestRandomModelsMergeByTheDefinition(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 60 {
		tokens := []string{"a", "b", "c", "d"}
		var merges [][2]string
		for range 1 + random.IntN(60) {
			pair := [2]string{tokens[random.IntN(len(tokens))], tokens[random.IntN(4+random.IntN(len(tokens)-3))]}
			if !slices.Contains(merges, pair) {
				merges, tokens = append(merges, pair), append(tokens, pair[0]+pair[1])
			}
		}
		random.Shuffle(len(merges), func(i, j int) { merges[i], merges[j] = merges[j], merges[i] })
		ids := map[string]int32{}
		for id, token := range tokens {
			ids[token] = int32(id)
		}
		file, err := json.Marshal(map[string]any{
			"model":         map[string]any{"vocab": ids, "merges": merges},
			"pre_tokenizer": map[string]any{"type": "ByteLevel", "add_prefix_space": false},
		})
		must(t, err)
		tokenizer, err := parse(file)
		must(t, err)
		for _, length := range []int{1, 2, 9, 9, maxScanned, 3 * maxScanned} {
			word := make([]byte, length)
			for i := range word {
				word[i] = "aaabbcdx"[random.IntN(8)]
			}
			var want []int32
			for _, token := range mergePlainly(strings.ReplaceAll(string(word), "x", ""), merges) {
				want = append(want, ids[token])
			}
			if got := tokenizer.Encode(string(word)); !slices.Equal(got, want) {
				t.Fatalf("%s with %v: got %v, want %v", word, merges, got, want)
			}
		}
	}
}

// FuzzScanners holds each hand-written scanner against its pattern.
func FuzzScanners(f *testing.F) {
	alphabet := []rune("aAsStrevVmlLd''  \n\r\t19/.\u0301\u01c5\u02b0\u00e9\u00c9\u4eca\u00b2\u00a0\u0085\U0001f44d")
	random := rand.New(rand.NewPCG(1, 2))
	for range 40 {
		text := make([]rune, 1+random.IntN(1000))
		for i := range text {
			text[i] = alphabet[random.IntN(len(alphabet))]
		}
		f.Add(string(text))
	}
	oracles := map[string]matcher{}
	for pattern := range scanners {
		if pattern == kimiPattern { // regexp2 cannot intersect classes; the goldens cover this one
			continue
		}
		oracle, err := matchRegexp(pattern)
		must(f, err)
		oracles[pattern] = oracle
	}
	f.Fuzz(func(t *testing.T, text string) {
		// regexp2, unlike Oniguruma, does not fold the long s.
		text = strings.ReplaceAll(strings.ToValidUTF8(text, "?"), "\u017f", "s")
		pieces := func(match matcher) (all []string) {
			match(text, func(start, end int) { all = append(all, text[start:end]) })
			return all
		}
		for pattern, oracle := range oracles {
			if got, want := pieces(matchScanned(scanners[pattern])), pieces(oracle); !slices.Equal(got, want) {
				t.Errorf("%s\ngot  %q\nwant %q", pattern, got, want)
			}
		}
	})
}

// FuzzEncode checks that byte-level ids spell out the text that they came from.
func FuzzEncode(f *testing.F) {
	tokenizer, err := Open(f.Context(), filepath.Dir(samplePath))
	must(f, err)
	spellings := map[int32]string{}
	var file struct {
		Model struct{ Vocab map[string]int32 }
	}
	content, err := os.ReadFile(samplePath)
	must(f, errors.Join(err, json.Unmarshal(content, &file)))
	for token, id := range file.Model.Vocab {
		spellings[id] = token
	}
	f.Add("It's <|bos|>12345 \r\n\n caf\u00e9 \xff\x00 the the")
	f.Fuzz(func(t *testing.T, text string) {
		var got strings.Builder
		for _, id := range tokenizer.Encode(text) {
			got.WriteString(spellings[id])
		}
		if want := appendByteLevel(nil, strings.ToValidUTF8(text, "\uFFFD")); got.String() != string(want) {
			t.Errorf("got %q, want %q", got.String(), want)
		}
	})
}

func FuzzParse(f *testing.F) {
	for _, text := range slices.Concat(unsupportedFiles, malformedFiles, []string{
		splitBy(`a*|(?=b)`),
		`{` + tinyModel + `,"added_tokens":[{"content":" ","rstrip":true,"normalized":true}],"normalizer":{"type":"Prepend","prepend":"a"},` +
			`"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"ByteLevel"},{"type":"Metaspace","replacement":"b"}]}}`,
	}) {
		f.Add([]byte(text), "aab  a\u2581b")
	}
	f.Fuzz(func(t *testing.T, file []byte, text string) {
		if tokenizer, err := parse(file); err == nil && slices.ContainsFunc(tokenizer.Encode(text), func(id int32) bool {
			return id < 0
		}) {
			t.Error("a negative id")
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	tokenizer, err := Open(b.Context(), filepath.Dir(samplePath))
	must(b, err)
	text, err := os.ReadFile("../corpus/passage.txt")
	must(b, err)
	b.SetBytes(int64(len(text)))
	for b.Loop() {
		tokenizer.Encode(string(text))
	}
}
