package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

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
	Charsmap         []byte `json:"precompiled_charsmap"`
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

func defaultTrue(option *bool) bool { return option == nil || *option }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is %w", fmt.Sprintf(format, args...), ErrUnsupported)
}

func splitByPattern(pattern string) component {
	step := component{Type: "Split"}
	step.Pattern.Regex = &pattern
	return step
}

// markSpaces is the normalizer that writes spaces as SentencePiece does.
func markSpaces() component {
	step := component{Type: "Replace", Content: wordMark}
	step.Pattern.String = new(" ")
	return step
}

// definition describes a tokenizer in the terms of tokenizer.json, whichever files it came from.
type definition struct {
	added                                      []addedToken
	normalizers, preTokenizers, postProcessors []component
	model                                      modelSection

	bos                 string // goes before each text, where there is no post-processor to say so
	specialTokens       map[string]string
	splitsSpecialTokens bool

	// Only a SentencePiece file has these. symbols are cut out of the normalized text, with the ids that they hold.
	sentencePiece *sentencePieceNormalizer
	symbols       []addedToken
}

func (d *definition) isByteLevel() bool {
	return slices.ContainsFunc(d.preTokenizers, func(step component) bool { return step.Type == "ByteLevel" })
}

// readTokenizerJSON ignores truncation and padding, which shape batches and not ids.
func (d *definition) readTokenizerJSON(text []byte) error {
	var normalizer, preTokenizer, postProcessor *component
	reader := jsontext.NewReader(text)
	err := decodeMembers(reader, map[string]any{
		"added_tokens": &d.added, "normalizer": &normalizer, "pre_tokenizer": &preTokenizer,
		"post_processor": &postProcessor, "model": d.model.read,
	})
	d.normalizers, d.preTokenizers, d.postProcessors = normalizer.steps(), preTokenizer.steps(), postProcessor.steps()
	return cmp.Or(reader.Finish(), err)
}

func (d *definition) build() (t *Tokenizer, err error) {
	t = &Tokenizer{specialTokens: d.specialTokens, sentencePiece: d.sentencePiece}
	if t.model, err = newModel(&d.model); err != nil {
		return nil, err
	}
	if t.normalizers, err = newNormalizers(d.normalizers); err != nil {
		return nil, err
	}
	if t.preTokenizers, t.model.takesBytes, err = newPreTokenizers(d.preTokenizers); err != nil {
		return nil, err
	}
	if t.prefix, err = findPrefix(d.postProcessors); err != nil {
		return nil, err
	}
	ids := t.registerAdded(d.added, d.splitsSpecialTokens)
	for _, symbol := range d.symbols {
		t.normalizedTokens.insert(symbol.Content, symbol)
	}
	if d.bos != "" {
		t.prefix = []int32{ids[d.bos]}
	}
	return t, nil
}

// decodeMembers decodes the named members of an object. A target that is a function reads its member itself.
func decodeMembers(reader *jsontext.Reader, targets map[string]any) error {
	for key := range reader.Members() {
		var err error
		switch target := targets[string(key)].(type) {
		case nil:
			reader.Value()
		case func(*jsontext.Reader) error:
			err = target(reader)
		default:
			err = json.Unmarshal(reader.Value(), target)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", key, err)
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
	if slices.ContainsFunc(prefix, func(id int32) bool { return id < 0 }) {
		return nil, fmt.Errorf("the post-processor uses the negative id %d", slices.Min(prefix))
	}
	return prefix, nil
}
