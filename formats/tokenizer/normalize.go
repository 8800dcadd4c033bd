package tokenizer

import (
	"strings"

	"golang.org/x/text/unicode/norm"
)

// normalizer rewrites a text that is not empty into another.
type normalizer func(string) string

// Unlike the reference's, these forms break a run of more than 30 combining marks with U+034F. No language has such runs.
var unicodeForms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func newNormalizers(steps []component) ([]normalizer, error) {
	var normalizers []normalizer
	for _, step := range steps {
		form, isForm := unicodeForms[step.Type]
		switch {
		case isForm:
			normalizers = append(normalizers, form.String)
		case step.Type == "Prepend":
			normalizers = append(normalizers, func(text string) string { return step.Prepend + text })
		case step.Type != "Replace":
			return nil, unsupported("normalizer %q", step.Type)
		case step.Pattern.String == nil || *step.Pattern.String == "" || step.Content == "":
			return nil, unsupported("a Replace normalizer that does more than swap one fixed string for another")
		default:
			normalizers = append(normalizers, func(text string) string { return strings.ReplaceAll(text, *step.Pattern.String, step.Content) })
		}
	}
	return normalizers, nil
}

func (t *Tokenizer) normalize(text string) string {
	for _, normalize := range t.normalizers {
		text = normalize(text)
	}
	return text
}
