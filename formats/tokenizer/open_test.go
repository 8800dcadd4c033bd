package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/requant-project/requant/job"
)

// peers/test_tokenizer_files.py holds trained tokenizers of each of these kinds against AutoTokenizer.

type files map[string]string

func (f files) open(t *testing.T) (*Tokenizer, error) {
	dir := t.TempDir()
	for name, content := range f {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return Open(t.Context(), dir)
}

// sentencePieceModel has the ids <unk> 0, <s> 1, the word mark 2, a 3, b 4, ab 5, and the marked a 6.
// BPE merges ab first, and Unigram finds the marked a likelier.
func sentencePieceModel(modelType uint64) string {
	var model []byte
	for id, text := range []string{"<unk>", "<s>", wordMark, "a", "b", "ab", wordMark + "a"} {
		piece := protowire.AppendString(protowire.AppendTag(nil, pieceText, protowire.BytesType), text)
		piece = protowire.AppendTag(piece, pieceScore, protowire.Fixed32Type)
		piece = protowire.AppendFixed32(piece, math.Float32bits(float32(id-9)))
		model = protowire.AppendBytes(protowire.AppendTag(model, modelPieces, protowire.BytesType), piece)
	}
	trainer := protowire.AppendVarint(protowire.AppendTag(nil, trainerModelType, protowire.VarintType), modelType)
	return string(protowire.AppendBytes(protowire.AppendTag(model, modelTrainer, protowire.BytesType), trainer))
}

const (
	bpeModel      = 2
	llamaConfig   = `{"tokenizer_class":"LlamaTokenizerFast","add_bos_token":true}`
	tiktokenFile  = "YQ== 0\r\nYg== 1\r\nIA== 2\r\nYWI= 3\r\n"
	byteLevelJSON = `{"model":{"vocab":{"a":0,"b":1,"Ġ":2},"merges":[]},"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false}}`
)

func TestOpenReadsEachFormat(t *testing.T) {
	for name, test := range map[string]struct {
		files files
		text  string
		want  []int32 // with any BOS
	}{
		"merges": {
			files{vocabJSON: `{"a":0,"b":1,"ab":2}`, mergesText: "#version: 0.2\r\na b\r\n", "config.json": `{"model_type":"qwen2"}`},
			"aab<|endoftext|>", []int32{0, 2, 3},
		},
		"SentencePiece": {files{"tokenizer.model": sentencePieceModel(bpeModel), configJSON: llamaConfig}, "ab", []int32{1, 2, 5}},
		"Unigram":       {files{"tokenizer.model": sentencePieceModel(unigramModel)}, " ab??", []int32{6, 4, 0}},
		"tiktoken": {
			files{"tiktoken.model": tiktokenFile, configJSON: `{"added_tokens_decoder":{"6":{"content":"<e>"}}}`},
			"ab a<e>", []int32{3, 2, 0, 6},
		},
		"tekken": {
			files{tekkenJSON: `{"config":{"pattern":"a+","default_num_special_tokens":2},"vocab":[{"token_bytes":"YQ=="}],
				"special_tokens":[{"rank":0,"token_str":"<s>"}]}`},
			"<s>a<SPECIAL_1>", []int32{0, 2, 1},
		},
		"older files": {
			files{tokenizerJSON: byteLevelJSON, "added_tokens.json": `{"<y>":4,"<x>":3}`, "special_tokens_map.json": `{"eos_token":"<z>"}`},
			"<z><y><x>", []int32{5, 4, 3},
		},
		"mislabelled": {files{tokenizerJSON: byteLevelJSON, configJSON: llamaConfig}, "a b", []int32{0, 2, 1}},
	} {
		tokenizer, err := test.files.open(t)
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if got := slices.Concat(tokenizer.prefix, tokenizer.Encode(test.text)); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestOpenNamesWhatItCannotRead(t *testing.T) {
	const ownCode = `{"tokenizer_class":"KimiTokenizer","auto_map":{"AutoTokenizer":["a.KimiTokenizer",null]}}`
	for _, test := range []struct {
		files files
		kind  error // nil for a damaged file
		cause string
	}{
		{files{configJSON: "{}"}, ErrNone, "none of tokenizer.json"},
		{files{"qwen.tiktoken": tiktokenFile}, ErrUnsupported, "qwen.tiktoken"},
		{files{"tiktoken.model": tiktokenFile, configJSON: ownCode}, ErrUnsupported, "KimiTokenizer"},
		{files{vocabJSON: "{}", mergesText: "a b"}, ErrUnsupported, "names no tokenizer_class"},
		{files{vocabJSON: "{}", configJSON: `{"tokenizer_class":"GPT2Tokenizer"}`}, ErrUnsupported, "without merges.txt"},
		{files{"tokenizer.model": "some words"}, nil, "neither a SentencePiece model nor"},
		{files{"tokenizer.model": sentencePieceModel(bpeModel)[:40]}, nil, "cut short"},
		{files{tokenizerJSON: byteLevelJSON, configJSON: `{"bos_token":`}, nil, "tokenizer_config.json: not valid JSON"},
	} {
		_, err := test.files.open(t)
		hasKind := errors.Is(err, ErrNone) == errors.Is(test.kind, ErrNone) &&
			errors.Is(err, ErrUnsupported) == errors.Is(test.kind, ErrUnsupported)
		if !job.IsRefusal(err) || !hasKind || !strings.Contains(fmt.Sprint(err), test.cause) {
			t.Errorf("want %v with %q, got %v", test.kind, test.cause, err)
		}
	}
}

func FuzzSentencePiece(f *testing.F) {
	f.Add([]byte(sentencePieceModel(bpeModel)), "ab a?")
	f.Add([]byte(sentencePieceModel(unigramModel)), "ab a?")
	f.Fuzz(func(t *testing.T, content []byte, text string) {
		tokenizer, err := files{"tokenizer.model": string(content)}.open(t)
		if err == nil && slices.ContainsFunc(tokenizer.Encode(text), func(id int32) bool { return id < 0 }) {
			t.Error("a negative id")
		}
	})
}
