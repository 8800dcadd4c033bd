package tokenizer

import (
	"context"
	"fmt"
	"slices"
)

// Description is a tokenizer as data, for writing it in another format.
type Description struct {
	// Tokens holds each token's text by its id, added tokens included.
	Tokens map[int32]string
	// IsSpecial has an entry for each added token.
	IsSpecial map[int32]bool
	// Merges are in the order of their ranks.
	Merges [][2]string
	// Normalizers names the steps that rewrite a text before it is split, such as NFC.
	Normalizers []string
	// Steps says how a text becomes words for the model: a regular expression that isolates its matches, one of the
	// constants below, or the name of any other step.
	Steps []string
	// IgnoresMerges says that a word which is a token is taken whole.
	IgnoresMerges bool
	// Extras names the other rules that change a text's ids, if there are any.
	Extras []string
}

// The Steps of well-known tokenizers.
const (
	StepBytes  = "ByteLevel"
	StepDigits = "Digits"
	StepGPT2   = gpt2Pattern
	StepLlama3 = llama3Pattern
	StepQwen2  = qwenPattern
)

// Describe returns the tokenizer of the model in dir as Open does, and its description.
func Describe(ctx context.Context, dir string) (*Tokenizer, *Description, error) {
	tokenizer, err := Open(ctx, dir)
	if err != nil {
		return nil, nil, err
	}
	files, err := listFolder(ctx, dir)
	if err != nil {
		return nil, nil, err
	}
	config, err := readConfig(ctx, files)
	if err != nil {
		return nil, nil, err
	}
	name, err := files.findVocabulary()
	if err != nil {
		return nil, nil, err
	}
	d, err := readDefinition(ctx, files, name, config)
	if err != nil {
		return nil, nil, err
	}
	config.apply(d, name)
	description := d.describe()
	description.addTokens(tokenizer.rawTokens)
	description.addTokens(tokenizer.normalizedTokens)
	if class, isUnknown := tokenizer.Class(); isUnknown {
		description.Extras = append(description.Extras, "the code of the class "+class)
	}
	if len(tokenizer.prefix) > 1 {
		description.Extras = append(description.Extras, "several tokens before every text")
	}
	slices.Sort(description.Extras)
	return tokenizer, description, nil
}

func (d *definition) describe() *Description {
	described := &Description{
		Tokens: map[int32]string{}, IsSpecial: map[int32]bool{}, IgnoresMerges: d.model.ignoreMerges,
	}
	for i, id := range d.model.ids {
		described.Tokens[id] = string(d.model.tokens.joined(i, 1))
	}
	for i := 0; i < len(d.model.merges.ends); i += 2 {
		left, right := d.model.merges.joined(i, 1), d.model.merges.joined(i+1, 1)
		described.Merges = append(described.Merges, [2]string{string(left), string(right)})
	}
	for _, step := range d.normalizers {
		described.Normalizers = append(described.Normalizers, step.Type)
	}
	for _, step := range d.preTokenizers {
		described.Steps = append(described.Steps, step.describe()...)
	}
	if d.model.scores != nil {
		described.Extras = append(described.Extras, "a Unigram model")
	}
	if d.splitsSpecialTokens {
		described.Extras = append(described.Extras, "split_special_tokens")
	}
	for _, step := range d.postProcessors {
		if len(step.Single) > 0 && step.Single[len(step.Single)-1].SpecialToken != nil {
			described.Extras = append(described.Extras, "a token that it appends to every text")
		}
	}
	return described
}

func (c component) describe() (steps []string) {
	switch {
	case c.Type == "ByteLevel":
		if defaultTrue(c.AddPrefixSpace) {
			steps = append(steps, "add_prefix_space")
		}
		if defaultTrue(c.UseRegex) {
			steps = append(steps, StepGPT2)
		}
		return append(steps, StepBytes)
	case c.Type == "Digits" && !c.IndividualDigits:
		return []string{"runs of digits"}
	case c.Type == "Split" && c.Pattern.Regex != nil && !c.Invert && (c.Behavior == "" || c.Behavior == "Isolated"):
		return []string{*c.Pattern.Regex}
	}
	return []string{c.Type}
}

func (d *Description) addTokens(added addedTokens) {
	for _, token := range added.ends {
		if token.id == noToken {
			continue
		}
		d.Tokens[token.id], d.IsSpecial[token.id] = token.Content, token.Special
		if token.LeftStrip || token.RightStrip || token.SingleWord {
			d.Extras = append(d.Extras, fmt.Sprintf("lstrip, rstrip or single_word on the token %q", token.Content))
		}
	}
}
