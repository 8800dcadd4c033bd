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

// peers/test_tokenizer_files.py and test_tokenizer_libraries.py compare trained tokenizers of these kinds
// with AutoTokenizer, sentencepiece and tiktoken.

type files map[string]string

func (f files) open(t *testing.T) (*Tokenizer, error) {
	dir := t.TempDir()
	for name, content := range f {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return Open(t.Context(), dir)
}

// sentencePieceModel has the ids <unk> 0, <s> 1, </s> 2, the word mark 3, a 4, b 5, ab 6, and the marked a 7.
// Scores rise with the ids, so both BPE and Unigram prefer the marked a to ab.
func sentencePieceModel(modelType uint64) string {
	number := func(message []byte, field protowire.Number, value uint64) []byte {
		return protowire.AppendVarint(protowire.AppendTag(message, field, protowire.VarintType), value)
	}
	nested := func(message []byte, field protowire.Number, value []byte) []byte {
		return protowire.AppendBytes(protowire.AppendTag(message, field, protowire.BytesType), value)
	}
	var model []byte
	for id, text := range []string{"<unk>", "<s>", "</s>", wordMark, "a", "b", "ab", wordMark + "a"} {
		piece := protowire.AppendTag(nested(nil, pieceText, []byte(text)), pieceScore, protowire.Fixed32Type)
		piece = protowire.AppendFixed32(piece, math.Float32bits(float32(id-9)))
		if id < 3 {
			piece = number(piece, pieceType, []uint64{unknownPiece, controlPiece, controlPiece}[id])
		}
		model = nested(model, modelPieces, piece)
	}
	model = nested(model, modelTrainer, number(nil, trainerModelType, modelType))
	return string(nested(model, modelNormalizer, number(nil, normalizerTrimsSpaces, 0)))
}

const (
	llamaConfig  = `{"tokenizer_class":"LlamaTokenizerFast","add_bos_token":true}`
	tiktokenFile = "YQ== 0\r\nYg== 1\r\nIA== 2\r\nYWI= 3\r\n"
	kimiConfig   = `{"auto_map":{"AutoTokenizer":["tokenization_kimi.TikTokenTokenizer",null]},
	"tokenizer_class":"TikTokenTokenizer","added_tokens_decoder":{"4":{"content":"[BOS]"},"5":{"content":"[EOS]"}}}`
	byteLevelJSON = `{"model":{"vocab":{"a":0,"b":1,"Ġ":2},"merges":[]},"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false}}`
)

func TestOpenReadsEachFormat(t *testing.T) {
	for name, test := range map[string]struct {
		files files
		text  string
		want  []int32 // with any BOS
	}{
		"merges": {
			files{vocabJSON: `{"a":0,"b":1,"ab":2}`, mergesText: "#version: 0.2\r\na b\r\n",
				"config.json": `{"model_type":"qwen2"}`},
			"aab<|endoftext|>", []int32{0, 2, 3},
		},
		"SentencePiece": {
			files{"tokenizer.model": sentencePieceModel(bpeModel), configJSON: llamaConfig}, "ab</s>ab", []int32{1, 7, 5, 2, 6},
		},
		"legacy": {files{"tokenizer.model": sentencePieceModel(bpeModel), configJSON: `{"legacy":true}`}, "</s>a",
			[]int32{2, 7}},
		"Mistral's name": {files{"tokenizer.model.v3": sentencePieceModel(bpeModel)}, " a", []int32{1, 3, 7}},
		"Unigram":        {files{spieceModel: sentencePieceModel(unigramModel)}, "ab??", []int32{7, 5, 0}},
		"T5": {
			files{spieceModel: sentencePieceModel(unigramModel), configJSON: `{"tokenizer_class":"T5Tokenizer"}`},
			"<extra_id_0><extra_id_99>", []int32{107, 8},
		},
		"Kimi": {
			files{tiktokenModel: tiktokenFile, configJSON: kimiConfig}, "ab[EOS]<|reserved_token_259|>", []int32{3, 5, 259},
		},
		"early tekken": {
			files{tekkenJSON: `{"config":{"pattern":"a+","default_num_special_tokens":30},"vocab":[{"token_bytes":"YQ=="}]}`},
			"[INST]a", []int32{1, 3, 30},
		},
		"tiktoken": {
			files{"tiktoken.model": tiktokenFile, configJSON: `{"added_tokens_decoder":{"6":{"content":"<e>"}}}`},
			"ab a<e>", []int32{3, 2, 0, 6},
		},
		"tekken": {
			files{tekkenJSON: `{"config":{"pattern":"a+","default_num_special_tokens":2},"vocab":[{"token_bytes":"YQ=="}],
				"special_tokens":[{"rank":0,"token_str":"<s>"}]}`},
			"<s>a<SPECIAL_1>", []int32{0, 0, 2, 1},
		},
		"older files": {
			files{tokenizerJSON: byteLevelJSON, "added_tokens.json": `{"<y>":4,"<x>":3}`,
				"special_tokens_map.json": `{"eos_token":"<z>"}`},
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
		{files{tiktokenModel: tiktokenFile[:24], configJSON: kimiConfig}, nil,
			"it has 3 tokens, and tokenizer_config.json expects 4"},
		{files{tiktokenModel: tiktokenFile[:27]}, nil, "cut short in line 4"},
		{files{tiktokenModel: "YQ== 0\n?\n"}, nil, "line 2 is not a token"},
		{files{tiktokenModel: "YQ== 0\nYg== 2\n"}, ErrUnsupported, "as in line 2"},
		{files{tiktokenModel: tiktokenFile, "config.json": `{"model_type":"kimi_k2"}`}, nil, "no added_tokens_decoder"},
		{files{tekkenJSON: `{"config":{"pattern":"a","default_vocab_size":99},"vocab":[{}]}`}, nil, "its config says 99"},
		{files{spieceModel: sentencePieceModel(3)}, ErrUnsupported, "words or characters"},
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

func TestEveryTruncatedSentencePieceModelIsRefused(t *testing.T) {
	model := sentencePieceModel(bpeModel)
	for end := range len(model) {
		if _, err := (files{"tokenizer.model": model[:end]}).open(t); !job.IsRefusal(err) || errors.Is(err, ErrUnsupported) {
			t.Errorf("the first %d bytes gave %v", end, err)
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
