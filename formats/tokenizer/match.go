package tokenizer

import (
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/dlclark/regexp2"
)

// matcher reports the byte range of each match in text, in order.
type matcher func(text string, found func(start, end int))

func matchString(delimiter string) matcher {
	return func(text string, found func(start, end int)) {
		for end := 0; ; {
			gap := strings.Index(text[end:], delimiter)
			if gap < 0 {
				return
			}
			end += gap + len(delimiter)
			found(end-len(delimiter), end)
		}
	}
}

func matchCharacter(accepts func(rune) bool) matcher {
	return func(text string, found func(start, end int)) {
		for start, character := range text {
			if accepts(character) {
				found(start, start+utf8.RuneLen(character))
			}
		}
	}
}

func matchScanned(scan scanner) matcher {
	return func(text string, found func(start, end int)) {
		for start, end := 0, 0; start < len(text); start = end {
			end = start + scan(text[start:])
			found(start, end)
		}
	}
}

func matchPattern(pattern string) (matcher, error) {
	if scan, known := scanners[pattern]; known {
		return matchScanned(scan), nil
	}
	return matchRegexp(pattern)
}

// portableSyntax is what regexp2 and Oniguruma, the engine of Hugging Face tokenizers, read alike. It leaves out word
// classes and boundaries, nested and intersected classes and most flags. It also leaves out repeated groups,
// with which a file could make matching take exponential time.
var portableSyntax = func() *regexp.Regexp {
	const (
		escape = `\\(?:[pP]\{\w+\}|[sSdDrntf]|[^0-9A-Za-z])`
		class  = `\[(?:` + escape + `|&?[^\\\[\]&]|&` + escape + `)+&?\]`
		atom   = `(?:` + escape + `|` + class + `|[^\\\[(){*+?])`
		repeat = `(?:[*+?]\??|\{\d+\}|\{\d+,\d*\}\??)?`
		group  = `\((?:\?(?:i?:|<?[=!]|>))?|\)\??`
	)
	return regexp.MustCompile(`^(?:` + atom + repeat + `|` + group + `)+$`)
}()

func matchRegexp(pattern string) (matcher, error) {
	if !portableSyntax.MatchString(pattern) {
		return nil, unsupported("the syntax of split pattern %.200q", pattern)
	}
	expression, err := regexp2.Compile(pattern, regexp2.Multiline)
	if err != nil {
		return nil, unsupported("the syntax of split pattern %.200q", pattern)
	}
	return func(text string, found func(start, end int)) {
		characters := []rune(text)
		index, offset := 0, 0
		offsetOf := func(target int) int {
			for ; index < target; index++ {
				offset += utf8.RuneLen(characters[index])
			}
			return offset
		}
		// Matching fails only on a timeout, and none is set.
		match, _ := expression.FindRunesMatch(characters)
		for previousEnd := -1; match != nil; match, _ = expression.FindNextMatch(match) {
			// Oniguruma reports no empty match where another has just ended.
			if match.Length > 0 || match.Index != previousEnd {
				previousEnd = match.Index + match.Length
				found(offsetOf(match.Index), offsetOf(previousEnd))
			}
		}
	}, nil
}
