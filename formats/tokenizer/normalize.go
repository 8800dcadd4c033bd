package tokenizer

import (
	"strings"

	"golang.org/x/text/unicode/norm"
)

// normalizer rewrites a text that is not empty into another.
type normalizer func(string) string

// Unlike those of Hugging Face tokenizers, these forms break a run of more than 30 combining marks with U+034F.
// No language has such runs.
var unicodeForms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func newNormalizers(steps []component) ([]normalizer, error) {
	var normalizers []normalizer
	for _, step := range steps {
		next, err := newNormalizer(step)
		if err != nil {
			return nil, err
		}
		normalizers = append(normalizers, next)
	}
	return normalizers, nil
}

func newNormalizer(step component) (normalizer, error) {
	form, isForm := unicodeForms[step.Type]
	switch {
	case isForm:
		return form.String, nil
	case step.Type == "Prepend":
		return func(text string) string { return step.Prepend + text }, nil
	case step.Type == "Precompiled":
		table, err := newCharsmap(step.Charsmap)
		return table.normalize, err
	case step.Type != "Replace":
		return nil, unsupported("normalizer %q", step.Type)
	case step.Pattern.Regex != nil:
		match, err := matchRegexp(*step.Pattern.Regex)
		return func(text string) string { return replaceMatches(text, match, step.Content) }, err
	case step.Pattern.String == nil || *step.Pattern.String == "":
		return nil, unsupported("a Replace normalizer with no pattern")
	}
	return func(text string) string { return strings.ReplaceAll(text, *step.Pattern.String, step.Content) }, nil
}

func replaceMatches(text string, match matcher, replacement string) string {
	var result strings.Builder
	copied := 0
	match(text, func(start, end int) {
		result.WriteString(text[copied:start] + replacement)
		copied = end
	})
	return result.String() + text[copied:]
}

func (t *Tokenizer) normalize(text string, first bool) string {
	if t.sentencePiece != nil {
		return t.sentencePiece.normalize(text, first)
	}
	for _, normalize := range t.normalizers {
		if text != "" {
			text = normalize(text)
		}
	}
	return text
}
