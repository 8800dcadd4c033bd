package tokenizer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"
	"strings"

	"github.com/clipperhouse/uax29/v2/graphemes"
)

// charsmap is SentencePiece's precompiled normalization: a double-array trie whose leaves point to replacements.
type charsmap struct {
	units        []byte // of 4 bytes each
	replacements []byte // each ends in a zero
}

func newCharsmap(content []byte) (charsmap, error) {
	if len(content) < 4 || int(binary.LittleEndian.Uint32(content)) > len(content)-4 {
		return charsmap{}, errors.New("the precompiled_charsmap is cut short")
	}
	end := 4 + int(binary.LittleEndian.Uint32(content))
	return charsmap{units: content[4:end], replacements: content[end:]}, nil
}

// normalize follows Hugging Face tokenizers, which tries a short grapheme as a whole before its characters.
func (c charsmap) normalize(text string) string {
	const shortGrapheme = 5
	var result strings.Builder
	for clusters := graphemes.FromString(text); clusters.Next(); {
		grapheme := clusters.Value()
		if replacement, found := c.lookUp(grapheme); found && len(grapheme) <= shortGrapheme {
			result.Write(replacement)
			continue
		}
		for _, character := range grapheme {
			if replacement, found := c.lookUp(string(character)); found {
				result.Write(replacement)
			} else {
				result.WriteRune(character)
			}
		}
	}
	return result.String()
}

// lookUp returns the replacement of the shortest prefix of key that has one.
func (c charsmap) lookUp(key string) (replacement []byte, found bool) {
	for _, replacement := range c.rules(key) {
		return replacement, true
	}
	return nil, false
}

// longestRule returns the replacement of the longest prefix of text that has one, or a length of 0.
func (c charsmap) longestRule(text string) (replacement []byte, length int) {
	for prefix, found := range c.rules(text) {
		replacement, length = found, prefix
	}
	return replacement, length
}

// rules yields the length and the replacement of each prefix of text that has one, the shortest first.
func (c charsmap) rules(text string) iter.Seq2[int, []byte] {
	const leafFlag, valueFlag, labelMask = 1 << 8, 1 << 31, 0xFF
	offset := func(unit uint32) uint32 { return unit >> 10 << (unit & (1 << 9) >> 6) }
	return func(yield func(int, []byte) bool) {
		position := offset(c.unit(0))
		for i := range len(text) {
			position ^= uint32(text[i])
			unit := c.unit(position)
			if text[i] == 0 || unit&(valueFlag|labelMask) != uint32(text[i]) {
				return
			}
			position ^= offset(unit)
			if unit&leafFlag == 0 {
				continue
			}
			start := min(int(c.unit(position)&^valueFlag), len(c.replacements))
			if replacement, _, _ := bytes.Cut(c.replacements[start:], []byte{0}); !yield(i+1, replacement) {
				return
			}
		}
	}
}

// unit returns 0, which matches no byte, for a position outside the trie.
func (c charsmap) unit(position uint32) uint32 {
	if int(position) >= len(c.units)/4 {
		return 0
	}
	return binary.LittleEndian.Uint32(c.units[4*int(position):])
}
