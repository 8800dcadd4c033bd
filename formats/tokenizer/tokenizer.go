// Package tokenizer turns text into the same ids as transformers' AutoTokenizer does from a model's folder.
// The files of SentencePiece and tiktoken give the ids of those libraries.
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
	sentencePiece    *sentencePieceNormalizer // replaces normalizers if it is not nil
	normalizedTokens addedTokens              // cut out of the normalized text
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
		t.normalizedTokens.cut(t.normalize(between, first), first, e.addID, e.addText)
	})
	return e.ids
}

// Prefix returns the ids that go before a text: none, BOS, or several such as GLM-4's [gMASK]<sop>.
// The caller must not change them.
func (t *Tokenizer) Prefix() []int32 { return t.prefix }

// IsSentencePiece reports whether the tokenizer was read from a SentencePiece model, and so follows that library.
func (t *Tokenizer) IsSentencePiece() bool { return t.sentencePiece != nil }
