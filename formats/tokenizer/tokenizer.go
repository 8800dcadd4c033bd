// Package tokenizer turns text into the same ids as Hugging Face tokenizers does from a tokenizer.json.
// It implements BPE, both byte-level and SentencePiece-style, and refuses whatever else a file asks for.
package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

// ErrUnsupported marks a well-formed tokenizer that uses something this package does not implement.
var ErrUnsupported = errors.New("not supported")

const maxFileBytes = 256 << 20

// Tokenizer encodes text. It is safe for concurrent use.
type Tokenizer struct {
	rawTokens        addedTokens // cut out of the text as it is
	normalizers      []normalizer
	normalizedTokens addedTokens // cut out of the normalized text
	preTokenizers    []preTokenizer
	model            *bpe
	prefix           []int32 // what the post-processor puts before a text
}

// Load reads a tokenizer.json. Its truncation and padding shape batches, not ids, and play no part here.
func Load(path string) (*Tokenizer, error) {
	text, err := inputfile.ReadText(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	tokenizer, err := parse(text)
	if err != nil {
		return nil, job.Refuse("%s: %w", path, err)
	}
	return tokenizer, nil
}

// Encode returns the ids of text and adds no special tokens. Invalid UTF-8 counts as U+FFFD.
func (t *Tokenizer) Encode(text string) []int32 {
	encoder := newEncoder(t.model, len(text))
	encodePiece := sink(func(piece string, _ bool) { encoder.addPiece(piece) })
	for i := len(t.preTokenizers) - 1; i >= 0; i-- {
		encodePiece = t.preTokenizers[i](encodePiece)
	}
	t.rawTokens.cut(strings.ToValidUTF8(text, "\uFFFD"), true, encoder.addID, func(between string, first bool) {
		t.normalizedTokens.cut(t.normalize(between), first, encoder.addID, encodePiece)
	})
	return encoder.ids
}

// BOS returns the token that the post-processor puts before a text, if it puts one.
func (t *Tokenizer) BOS() (id int32, ok bool) {
	if len(t.prefix) == 0 {
		return 0, false
	}
	return t.prefix[0], true
}

// component is any normalizer, pre-tokenizer or post-processor: its type says which fields count.
type component struct {
	Type          string      `json:"type"`
	Normalizers   []component `json:"normalizers"`
	PreTokenizers []component `json:"pretokenizers"`
	Processors    []component `json:"processors"`

	Pattern struct {
		String *string `json:"String"`
		Regex  *string `json:"Regex"`
	} `json:"pattern"`
	Content          string `json:"content"`
	Prepend          string `json:"prepend"`
	Behavior         string `json:"behavior"`
	Invert           bool   `json:"invert"`
	IndividualDigits bool   `json:"individual_digits"`
	AddPrefixSpace   *bool  `json:"add_prefix_space"`
	UseRegex         *bool  `json:"use_regex"`
	Replacement      string `json:"replacement"`
	PrependScheme    string `json:"prepend_scheme"`
	Split            *bool  `json:"split"`

	Single []struct {
		SpecialToken *struct {
			ID string `json:"id"`
		} `json:"SpecialToken"`
	} `json:"single"`
	SpecialTokens map[string]struct {
		IDs []int32 `json:"ids"`
	} `json:"special_tokens"`
}

// steps lists a component's steps in order, with sequences unrolled.
func (c *component) steps() []component {
	if c == nil {
		return nil
	}
	if c.Type != "Sequence" {
		return []component{*c}
	}
	var steps []component
	for _, children := range [][]component{c.Normalizers, c.PreTokenizers, c.Processors} {
		for i := range children {
			steps = append(steps, children[i].steps()...)
		}
	}
	return steps
}

func unlessFalse(option *bool) bool { return option == nil || *option }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is %w", fmt.Sprintf(format, args...), ErrUnsupported)
}

func parse(text []byte) (*Tokenizer, error) {
	if err := jsontext.CheckObject(text); err != nil {
		return nil, err
	}
	var (
		added                                   []addedToken
		normalizer, preTokenizer, postprocessor *component
		model                                   []byte
	)
	err := decodeMembers(text, map[string]any{
		"added_tokens": &added, "normalizer": &normalizer, "pre_tokenizer": &preTokenizer,
		"post_processor": &postprocessor, "model": &model,
	})
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{}
	if t.model, err = parseModel(model); err != nil {
		return nil, err
	}
	if t.normalizers, err = newNormalizers(normalizer.steps()); err != nil {
		return nil, err
	}
	if t.preTokenizers, t.model.takesBytes, err = newPreTokenizers(preTokenizer.steps()); err != nil {
		return nil, err
	}
	if t.prefix, err = findPrefix(postprocessor.steps()); err != nil {
		return nil, err
	}
	t.registerAdded(added)
	return t, nil
}

// decodeMembers decodes the named members of an object. A *[]byte receives its member's text, which spares
// the vocabulary and the merges further passes through encoding/json.
func decodeMembers(object []byte, targets map[string]any) error {
	for key, value := range jsontext.Members(object) {
		switch target := targets[key].(type) {
		case nil:
		case *[]byte:
			*target = value
		default:
			if err := json.Unmarshal(value, target); err != nil {
				return fmt.Errorf("%s: %w", key, err)
			}
		}
	}
	return nil
}

func findPrefix(processors []component) ([]int32, error) {
	var prefix []int32
	for _, processor := range processors {
		if processor.Type != "TemplateProcessing" && processor.Type != "ByteLevel" {
			return nil, unsupported("post-processor %q", processor.Type)
		}
		for _, item := range processor.Single {
			if item.SpecialToken == nil {
				break
			}
			token, found := processor.SpecialTokens[item.SpecialToken.ID]
			if !found {
				return nil, fmt.Errorf("the post-processor uses token %q without defining it", item.SpecialToken.ID)
			}
			prefix = append(prefix, token.IDs...)
		}
	}
	if len(prefix) > 1 {
		return nil, unsupported("a post-processor that puts %d tokens before the text", len(prefix))
	}
	if len(prefix) == 1 && prefix[0] < 0 {
		return nil, fmt.Errorf("the post-processor uses the negative id %d", prefix[0])
	}
	return prefix, nil
}
