// Package tokenizer turns text into the same ids as transformers' AutoTokenizer does from a model's folder.
// It implements BPE, both byte-level and SentencePiece-style, and Unigram, and refuses whatever else a file asks for.
package tokenizer

import (
	"strings"
	"sync"
)

// Tokenizer encodes text. It is safe for concurrent use.
type Tokenizer struct {
	rawTokens        addedTokens // cut out of the text as it is
	normalizers      []normalizer
	normalizedTokens addedTokens // cut out of the normalized text
	preTokenizers    []preTokenizer
	model            *model
	prefix           []int32 // what the post-processor puts before a text
	specialTokens    map[string]string
	class            string
	isClassUnknown   bool
	encoders         sync.Pool // of *encoder
}

// Class returns the tokenizer_class that the files name, if any. For an unknown one, tokenizer.json was taken as it is.
func (t *Tokenizer) Class() (name string, isUnknown bool) { return t.class, t.isClassUnknown }

// SpecialTokens returns the text of the special tokens, by names such as bos_token. The caller must not change it.
func (t *Tokenizer) SpecialTokens() map[string]string { return t.specialTokens }

// Encode returns the ids of text and adds no special tokens. Invalid UTF-8 counts as U+FFFD.
func (t *Tokenizer) Encode(text string) []int32 {
	e, isReused := t.encoders.Get().(*encoder)
	if !isReused {
		e = newEncoder(t.model, t.preTokenizers)
	}
	defer t.encoders.Put(e)
	e.ids = make([]int32, 0, len(text)/3)
	t.rawTokens.cut(strings.ToValidUTF8(text, "\uFFFD"), true, e.addID, func(between string, first bool) {
		t.normalizedTokens.cut(t.normalize(between), first, e.addID, e.addText)
	})
	return e.ids
}

// BOS returns the token that the post-processor puts before a text, if it puts one.
func (t *Tokenizer) BOS() (id int32, ok bool) {
	if len(t.prefix) == 0 {
		return 0, false
	}
	return t.prefix[0], true
}
