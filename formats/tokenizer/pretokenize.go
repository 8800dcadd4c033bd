package tokenizer

import (
	"cmp"
	"errors"
	"strings"
	"unicode"
	"unicode/utf8"
)

// sink receives the pieces of a text in order. first says that a piece starts where the whole text does.
type sink func(piece string, first bool)

func (s sink) send(piece string, first bool) {
	if piece != "" {
		s(piece, first)
	}
}

// preTokenizer wraps the next stage in one that cuts or rewrites each piece first.
type preTokenizer func(next sink) sink

// newPreTokenizers builds the stages. Where the last would respell bytes as characters, takesBytes leaves
// that to the model, which can skip it for pieces that it has seen before.
func newPreTokenizers(steps []component) (stages []preTokenizer, takesBytes bool, err error) {
	for i, step := range steps {
		var more []preTokenizer
		switch step.Type {
		case "ByteLevel":
			takesBytes = i == len(steps)-1
			more = byteLevelStages(step, takesBytes)
		case "Metaspace":
			more, err = metaspaceStages(step)
		case "Split", "Digits", "Punctuation":
			more, err = splitStages(step)
		default:
			err = unsupported("pre-tokenizer %q", step.Type)
		}
		if err != nil {
			return nil, false, err
		}
		stages = append(stages, more...)
	}
	return stages, takesBytes, nil
}

func byteLevelStages(step component, takesBytes bool) []preTokenizer {
	var stages []preTokenizer
	if defaultTrue(step.AddPrefixSpace) {
		stages = append(stages, rewrite(func(piece string, _ bool) string { return ensurePrefix(piece, " ") }))
	}
	if defaultTrue(step.UseRegex) {
		stages = append(stages, split(matchScanned(scanGPT2), behaviors["Isolated"], false))
	}
	if !takesBytes {
		stages = append(stages, rewrite(func(piece string, _ bool) string {
			return string(appendByteLevel(nil, piece))
		}))
	}
	return stages
}

func metaspaceStages(step component) ([]preTokenizer, error) {
	scheme := cmp.Or(step.PrependScheme, "always")
	if !defaultTrue(step.AddPrefixSpace) {
		scheme = "never"
	}
	if scheme != "always" && scheme != "first" && scheme != "never" {
		return nil, unsupported("prepend_scheme %q", scheme)
	}
	if utf8.RuneCountInString(step.Replacement) != 1 {
		return nil, errors.New("the Metaspace replacement is not one character")
	}
	stages := []preTokenizer{rewrite(func(piece string, first bool) string {
		piece = strings.ReplaceAll(piece, " ", step.Replacement)
		if scheme == "always" || scheme == "first" && first {
			return ensurePrefix(piece, step.Replacement)
		}
		return piece
	})}
	if defaultTrue(step.Split) {
		stages = append(stages, split(matchString(step.Replacement), behaviors["MergedWithNext"], false))
	}
	return stages, nil
}

func splitStages(step component) (stages []preTokenizer, err error) {
	var match matcher
	name := cmp.Or(step.Behavior, "Isolated")
	switch {
	case step.Type == "Digits":
		match = matchCharacter(unicode.IsNumber)
		if !step.IndividualDigits {
			name = "Contiguous"
		}
	case step.Type == "Punctuation":
		match = matchCharacter(func(r rune) bool {
			return unicode.IsPunct(r) || r < utf8.RuneSelf && unicode.IsSymbol(r) // ASCII symbols count too
		})
	case step.Pattern.Regex != nil:
		if match, err = matchPattern(*step.Pattern.Regex); err != nil {
			return nil, err
		}
	case step.Pattern.String != nil && *step.Pattern.String != "":
		match = matchString(*step.Pattern.String)
	default:
		return nil, unsupported("a Split with no pattern")
	}
	behavior, known := behaviors[name]
	if !known {
		return nil, unsupported("split behavior %q", name)
	}
	return []preTokenizer{split(match, behavior, step.Invert)}, nil
}

// behavior says what becomes of the matches of a split.
type behavior struct {
	// joins[a][b] says whether a span is joined to the one before it; a and b are 1 where that earlier span
	// and this one are matches.
	joins        [2][2]bool
	dropsMatches bool
}

var behaviors = map[string]behavior{
	"Isolated":           {},
	"Removed":            {dropsMatches: true},
	"MergedWithPrevious": {joins: [2][2]bool{{false, true}, {false, false}}},
	"MergedWithNext":     {joins: [2][2]bool{{false, false}, {true, false}}},
	"Contiguous":         {joins: [2][2]bool{{true, false}, {false, true}}},
}

func split(match matcher, behavior behavior, invert bool) preTokenizer {
	gap, matched := 0, 1
	if invert {
		gap, matched = 1, 0
	}
	return func(next sink) sink {
		// The piece being gathered is text[start:end], and its last span is of the kind previous.
		var (
			text                 string
			first                bool
			start, end, previous int
		)
		flush := func() {
			if !behavior.dropsMatches || previous == 0 {
				next.send(text[start:end], first && start == 0)
			}
			start = end
		}
		extend := func(to, kind int) {
			if !behavior.joins[previous][kind] {
				flush()
			}
			end, previous = to, kind
		}
		onMatch := func(from, to int) {
			if from > end {
				extend(from, gap)
			}
			extend(to, matched)
		}
		return func(piece string, isFirst bool) {
			text, first, start, end, previous = piece, isFirst, 0, 0, 0
			match(text, onMatch)
			if end < len(text) {
				extend(len(text), gap)
			}
			flush()
		}
	}
}

func rewrite(change func(piece string, first bool) string) preTokenizer {
	return func(next sink) sink {
		return func(piece string, first bool) { next(change(piece, first), first) }
	}
}

func ensurePrefix(piece, prefix string) string {
	if strings.HasPrefix(piece, prefix) {
		return piece
	}
	return prefix + piece
}
