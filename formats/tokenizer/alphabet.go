package tokenizer

import "unicode/utf8"

// alphabetEnd is above every character of the byte-level alphabet.
const alphabetEnd = 0x180

// byteCharacters is GPT-2's alphabet: printable bytes stand for themselves, and the rest take the code
// points from U+0100 up.
var byteCharacters = func() (characters [256]rune) {
	spare := rune(256)
	for value := range rune(256) {
		characters[value] = value
		if value <= ' ' || 127 <= value && value <= 160 || value == 173 {
			characters[value] = spare
			spare++
		}
	}
	return characters
}()

// characterBytes is the inverse of byteCharacters, and zero outside the alphabet.
var characterBytes = func() (values [alphabetEnd]byte) {
	for value, character := range byteCharacters {
		values[character] = byte(value)
	}
	return values
}()

func appendByteLevel(spelling []byte, piece string) []byte {
	for i := range len(piece) {
		spelling = utf8.AppendRune(spelling, byteCharacters[piece[i]])
	}
	return spelling
}
