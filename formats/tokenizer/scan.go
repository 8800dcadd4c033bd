package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// scanner is a split pattern written out by hand. It returns the length of the match that starts a text;
// each pattern here matches every text that is not empty.
type scanner func(text string) int

const (
	gpt2Pattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

	contraction = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	wordStart   = `[^\r\n\p{L}\p{N}]?`

	llamaWords = contraction + `|` + wordStart + `\p{L}+`
	llamaRest  = `| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`

	llama3Pattern = llamaWords + `|\p{N}{1,3}` + llamaRest
	qwenPattern   = llamaWords + `|\p{N}` + llamaRest

	// These patterns end a word where the case goes from lower to upper.
	upperCase = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
	lowerCase = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
	lowerWord = wordStart + upperCase + `*` + lowerCase + `+`
	upperWord = wordStart + upperCase + `+` + lowerCase + `*`
	casedRest = `| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`

	tekkenPattern = lowerWord + `|` + upperWord + `|\p{N}` + casedRest
	o200kWords    = lowerWord + contraction + `?|` + upperWord + contraction + `?`
	o200kPattern  = o200kWords + `|\p{N}{1,3}` + casedRest
)

// kimiPattern keeps Han characters apart from other words.
var kimiPattern = `[\p{Han}]+|` + strings.ReplaceAll(o200kWords, `\p{M}]`, `\p{M}&&[^\p{Han}]]`) +
	`|\p{N}{1,3}` + llamaRest

var scanners = map[string]scanner{
	gpt2Pattern:   scanGPT2,
	llama3Pattern: func(text string) int { return scanLlama(text, 3) },
	qwenPattern:   func(text string) int { return scanLlama(text, 1) },
	tekkenPattern: scanTekken,
	o200kPattern:  func(text string) int { return scanO200k(text, 0, "\r\n/") },
	kimiPattern:   scanKimi,
}

// class is a set of the properties that the patterns ask about.
type class uint8

const (
	letter class = 1 << iota
	number
	whitespace
	symbol   // none of the three above
	leadIn   // [^\r\n\p{L}\p{N}], which may start a word
	notLower // [\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]
	notUpper // [\p{Ll}\p{Lm}\p{Lo}\p{M}]
	han      // \p{Han}, which has letters, numbers, symbols and marks
)

func classify(character rune) class {
	const firstHan = 0x2E80
	switch {
	case 0x4E00 <= character && character <= 0x9FFF: // a fast path for CJK ideographs
		return letter | notLower | notUpper | han
	case character >= firstHan && unicode.Is(unicode.Han, character):
		return categoryOf(character) | han
	}
	return categoryOf(character)
}

func categoryOf(character rune) class {
	switch {
	case unicode.IsLetter(character):
		if unicode.IsLower(character) {
			return letter | notUpper
		}
		if unicode.IsUpper(character) || unicode.IsTitle(character) {
			return letter | notLower
		}
		return letter | notLower | notUpper
	case unicode.IsNumber(character):
		return number
	case character == '\r' || character == '\n':
		return whitespace
	case unicode.IsSpace(character):
		return whitespace | leadIn
	case unicode.IsMark(character):
		return symbol | leadIn | notLower | notUpper
	}
	return symbol | leadIn
}

var asciiClasses = func() (classes [utf8.RuneSelf]class) {
	for character := range classes {
		classes[character] = classify(rune(character))
	}
	return classes
}()

// peek returns the class and size of the character at offset, or zeros at the end.
func peek(text string, offset int) (class, int) {
	if offset == len(text) {
		return 0, 0
	}
	if text[offset] < utf8.RuneSelf {
		return asciiClasses[text[offset]], 1
	}
	character, size := utf8.DecodeRuneInString(text[offset:])
	return classify(character), size
}

// skip returns the end of the run of wanted characters that starts at offset.
func skip(text string, offset int, wanted class) int {
	for {
		found, size := peek(text, offset)
		if found&wanted == 0 {
			return offset
		}
		offset += size
	}
}

func scanGPT2(text string) int {
	if length := scanContraction(text, func(a, b string) bool { return a == b }); length > 0 {
		return length
	}
	start := afterSpace(text)
	if found, _ := peek(text, start); found&(letter|number|symbol) != 0 {
		return skip(text, start, found&(letter|number|symbol))
	}
	return giveBackSpace(text, skip(text, 0, whitespace))
}

func scanLlama(text string, maxDigits int) int {
	if length := scanContraction(text, strings.EqualFold); length > 0 {
		return length
	}
	if found, size := peek(text, 0); found&(letter|leadIn) != 0 {
		if end := skip(text, size, letter); end > size || found&letter != 0 {
			return end
		}
	}
	return scanNonWord(text, maxDigits, "\r\n")
}

func scanTekken(text string) int {
	if end := scanCasedWord(text, 0); end > 0 {
		return end
	}
	return scanNonWord(text, 1, "\r\n/")
}

func scanO200k(text string, excluded class, trailers string) int {
	if end := scanCasedWord(text, excluded); end > 0 {
		return end + scanContraction(text[end:], strings.EqualFold)
	}
	return scanNonWord(text, 3, trailers)
}

func scanKimi(text string) int {
	if end := skip(text, 0, han); end > 0 {
		return end
	}
	return scanO200k(text, han, "\r\n")
}

// scanCasedWord matches lowerWord or else upperWord, without the excluded characters. It returns 0 for no match.
func scanCasedWord(text string, excluded class) int {
	first, firstSize := peek(text, 0)
	start := 0
	if first&leadIn != 0 {
		start = firstSize
	}
	// lowerWord has to end in a character that is not upper case.
	end, lowerEnd := start, 0
	next, size := peek(text, end)
	for ; next&(notLower|excluded) == notLower; next, size = peek(text, end) {
		end += size
		if next&notUpper != 0 {
			lowerEnd = end
		}
	}
	for ; next&(notUpper|excluded) == notUpper; next, size = peek(text, end) {
		end += size
		lowerEnd = end
	}
	switch {
	case lowerEnd > 0:
		return lowerEnd
	case first&notUpper != 0: // a mark, which is a word by itself as well as a lead-in
		return firstSize
	case end > start:
		return end
	}
	return 0
}

// scanNonWord scans digits, symbols with any trailers after them, or whitespace.
func scanNonWord(text string, maxDigits int, trailers string) int {
	end := 0
	for range maxDigits {
		found, size := peek(text, end)
		if found&number == 0 {
			break
		}
		end += size
	}
	if end > 0 {
		return end
	}
	start := afterSpace(text)
	if end = skip(text, start, symbol); end > start {
		return len(text) - len(strings.TrimLeft(text[end:], trailers))
	}
	end = skip(text, 0, whitespace)
	if lineEnd := strings.LastIndexAny(text[:end], "\r\n"); lineEnd >= 0 {
		return lineEnd + 1
	}
	return giveBackSpace(text, end)
}

func scanContraction(text string, equal func(a, b string) bool) int {
	if text == "" || text[0] != '\'' {
		return 0
	}
	// Two bytes are two letters, or the long s that folds to "s".
	for length := 2; length <= min(3, len(text)); length++ {
		for _, ending := range [...]string{"s", "t", "re", "ve", "m", "ll", "d"} {
			if equal(text[1:length], ending) {
				return length
			}
		}
	}
	return 0
}

func afterSpace(text string) int {
	if text[0] == ' ' {
		return 1
	}
	return 0
}

// giveBackSpace is \s+(?!\S)|\s+ for the whitespace text[:end]: a run leaves its last character to what follows.
func giveBackSpace(text string, end int) int {
	if _, last := utf8.DecodeLastRuneInString(text[:end]); end < len(text) && end > last {
		return end - last
	}
	return end
}
