package llamacpp

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/gguf"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

const tokenizerPrefix = "tokenizer.ggml."

// splitter is one of the pre-tokenizers that are built into llama.cpp. A file can only choose among them by name.
type splitter struct {
	name          string
	steps         []string
	ignoresMerges bool
}

var splitters = []splitter{
	{"llama-bpe", []string{tokenizer.StepLlama3, tokenizer.StepBytes}, true},
	{"smaug-bpe", []string{tokenizer.StepLlama3, tokenizer.StepBytes}, false},
	{"qwen2", []string{tokenizer.StepQwen2, tokenizer.StepBytes}, false},
	{"gpt-2", []string{tokenizer.StepGPT2, tokenizer.StepBytes}, false},
	{"smollm", []string{tokenizer.StepDigits, tokenizer.StepGPT2, tokenizer.StepBytes}, false},
}

// The types of tokens.
const normalToken, controlToken, userDefinedToken, unusedToken int32 = 1, 3, 4, 5

// namedTokenKeys maps the names of transformers' special tokens to their keys.
var namedTokenKeys = map[string]string{
	"bos_token": "bos_token_id", "unk_token": "unknown_token_id", "pad_token": "padding_token_id",
}

// stopKeys are the keys whose tokens end a generation.
var stopKeys = []string{"eos_token_id", "eot_token_id", "eom_token_id"}

// describeTokenizer returns the metadata for a source's tokenizer, chat template and stop tokens.
func describeTokenizer(source *codec.Model) (metadata gguf.Metadata, notes []string, err error) {
	ctx, dir := source.Checkpoint.Context(), source.Checkpoint.Dir
	encoder, described, err := tokenizer.Describe(ctx, dir)
	if err != nil {
		return nil, nil, fmt.Errorf("a GGUF file needs the model's tokenizer: %w", err)
	}
	var rows int
	if _, err := source.Checkpoint.Config.Get("vocab_size", &rows); err != nil {
		return nil, nil, err
	}
	keys, err := describeVocabulary(described, rows)
	if err != nil {
		return nil, nil, err
	}
	if keys["pre"], err = chooseSplitter(described); err != nil {
		return nil, nil, err
	}
	if err := addSpecialTokens(keys, source.Checkpoint, encoder); err != nil {
		return nil, nil, err
	}
	metadata = gguf.Metadata{}
	for key, value := range keys {
		metadata[tokenizerPrefix+key] = value
	}
	switch template, err := chat.Source(ctx, dir); {
	case err == nil:
		metadata["tokenizer.chat_template"] = template
	case !errors.Is(err, chat.ErrNoTemplate):
		return nil, nil, err
	}
	if len(described.Normalizers) > 0 {
		notes = append(notes, "The source's tokenizer normalizes text to NFC first, and llama.cpp does not. "+
			"Text with decomposed accents gets other tokens there.")
	}
	return metadata, notes, nil
}

// chooseSplitter refuses a tokenizer that none of llama.cpp's equals.
func chooseSplitter(d *tokenizer.Description) (string, error) {
	chosen := slices.IndexFunc(splitters, func(s splitter) bool {
		return slices.Equal(s.steps, d.Steps) && s.ignoresMerges == d.IgnoresMerges
	})
	var why string
	switch {
	case !slices.Contains(d.Steps, tokenizer.StepBytes):
		return "", job.Refuse("--to gguf takes only byte-level BPE tokenizers, and this one is SentencePiece-style: " +
			"llama.cpp may put spaces around its special tokens where transformers does not")
	case len(d.Extras) > 0:
		why = "it has no equivalent of " + d.Extras[0]
	case slices.ContainsFunc(d.Normalizers, func(name string) bool { return name != "NFC" }):
		why = "it has no normalizers, and the source has " + strings.Join(d.Normalizers, ", ")
	case chosen < 0:
		why = fmt.Sprintf("requant knows no pre-tokenizer of its that equals %s with ignore_merges %t",
			strings.Join(d.Steps, " then "), d.IgnoresMerges)
	default:
		return splitters[chosen].name, nil
	}
	return "", job.Refuse("llama.cpp would split text otherwise than the source's tokenizer: %s", why)
}

// describeVocabulary gives each row of the embedding a token of its own.
func describeVocabulary(d *tokenizer.Description, rows int) (gguf.Metadata, error) {
	if last := slices.Max(slices.Collect(maps.Keys(d.Tokens))); int(last) >= rows {
		return nil, job.Refuse("the tokenizer's token %q has the id %d, and the embedding has only %d rows",
			d.Tokens[last], last, rows)
	}
	tokens, types := make([]string, rows), make([]int32, rows)
	for id := range int32(rows) {
		tokens[id], types[id] = d.Tokens[id], normalToken
		switch isSpecial, isAdded := d.IsSpecial[id]; {
		case tokens[id] == "":
			tokens[id], types[id] = fmt.Sprintf("[PAD%d]", id), unusedToken
		case isSpecial:
			types[id] = controlToken
		case isAdded:
			types[id] = userDefinedToken
		}
	}
	if len(slices.Compact(slices.Sorted(slices.Values(tokens)))) < rows {
		return nil, job.Refuse("the tokenizer has two ids for one token, which llama.cpp does not load")
	}
	merges := make([]string, len(d.Merges))
	for rank, pair := range d.Merges {
		merges[rank] = pair[0] + " " + pair[1]
	}
	return gguf.Metadata{"model": "gpt2", "tokens": tokens, "token_type": types, "merges": merges}, nil
}

// addSpecialTokens always sets BOS and EOS, since llama.cpp would otherwise take token 11 for them.
func addSpecialTokens(keys gguf.Metadata, source *checkpoint.Checkpoint, encoder *tokenizer.Tokenizer) error {
	tokens := keys["tokens"].([]string)
	idOf := func(name string) int { return slices.Index(tokens, encoder.SpecialTokens()[name]) }
	configured, err := configuredStops(source)
	if err != nil {
		return err
	}
	var stops []int
	for _, id := range append([]int{idOf("eos_token")}, configured...) {
		if id >= 0 && id < len(tokens) && !slices.Contains(stops, id) {
			stops = append(stops, id)
		}
	}
	if len(stops) == 0 || len(stops) > len(stopKeys) {
		return job.Refuse("a GGUF file holds 1 to %d stop tokens, and the model has %d: "+
			"set eos_token_id in generation_config.json", len(stopKeys), len(stops))
	}
	for i, id := range stops {
		keys[stopKeys[i]] = uint32(id)
	}
	keys["bos_token_id"] = uint32(stops[0])
	for name, key := range namedTokenKeys {
		if id := idOf(name); id >= 0 {
			keys[key] = uint32(id)
		}
	}
	addsBOS := len(encoder.Prefix()) > 0
	if addsBOS {
		keys["bos_token_id"] = uint32(encoder.Prefix()[0])
	}
	keys["add_bos_token"], keys["add_eos_token"] = addsBOS, false
	return nil
}

// configuredStops returns the ids at which transformers' generate() stops.
func configuredStops(source *checkpoint.Checkpoint) (ids []int, err error) {
	const key = "eos_token_id"
	config, err := source.ReadObject("generation_config.json")
	if err != nil {
		return nil, err
	}
	if _, isSet := config.Raw(key); !isSet {
		config = source.Config
	}
	var only int
	if found, err := config.Get(key, &only); found && err == nil {
		return []int{only}, nil
	}
	_, err = config.Get(key, &ids)
	return ids, err
}
