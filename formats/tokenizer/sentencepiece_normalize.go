package tokenizer

import (
	"bytes"
	"unicode/utf8"
)

// sentencePieceNormalizer rewrites text as the sentencepiece library does, and marks its spaces.
type sentencePieceNormalizer struct {
	rules charsmap
	// symbols are the user-defined pieces, which the rules leave alone.
	symbols addedTokens
	// trimsSpaces is remove_extra_whitespaces: spaces at the ends go, and a run of them becomes one.
	trimsSpaces bool
	// addsPrefix puts a space before the text. With legacy, text after a special token gets one too.
	addsPrefix, legacy bool
}

func newSentencePieceNormalizer(spec protoMessage, c *config) (n *sentencePieceNormalizer, err error) {
	if spec.number(normalizerEscapesSpaces, 1) == 0 {
		return nil, unsupported("a SentencePiece model without escape_whitespaces")
	}
	n = &sentencePieceNormalizer{
		trimsSpaces: spec.number(normalizerTrimsSpaces, 1) != 0,
		addsPrefix:  spec.number(normalizerDummyPrefix, 1) != 0 && defaultTrue(c.AddPrefixSpace),
		legacy:      c.Legacy,
	}
	if table := spec.last(normalizerCharsmap); len(table) > 0 {
		n.rules, err = newCharsmap(table)
	}
	return n, err
}

// normalize takes the text between two special tokens. first says that none comes before it.
func (n *sentencePieceNormalizer) normalize(text string, first bool) string {
	normalized := make([]byte, 0, len(text)+len(text)/2)
	// Where leading spaces are trimmed, only the prefix can mark the start of the first word.
	if n.addsPrefix && (first || n.legacy || n.trimsSpaces) {
		normalized = append(normalized, ' ')
	}
	for followsSpace := true; text != ""; {
		replacement, length := n.rules.longestRule(text)
		if _, symbolLength := n.symbols.longest(text); symbolLength > 0 {
			replacement, length = []byte(text[:symbolLength]), symbolLength
		} else if length == 0 {
			_, length = utf8.DecodeRuneInString(text)
			replacement = []byte(text[:length])
		}
		text = text[length:]
		if n.trimsSpaces && followsSpace {
			replacement = bytes.TrimLeft(replacement, " ")
		}
		if len(replacement) > 0 {
			normalized = append(normalized, replacement...)
			followsSpace = replacement[len(replacement)-1] == ' '
		}
	}
	if n.trimsSpaces {
		normalized = bytes.TrimRight(normalized, " "+wordMark)
	}
	return string(bytes.ReplaceAll(normalized, []byte(" "), []byte(wordMark)))
}
