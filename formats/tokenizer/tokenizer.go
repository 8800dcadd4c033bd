// Package tokenizer turns text into the same ids as Hugging Face tokenizers does from a tokenizer.json.
// It implements BPE, both byte-level and SentencePiece-style, and refuses whatever else a file asks for.
package tokenizer

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// ErrUnsupported marks a well-formed tokenizer that uses something this package does not implement.
var ErrUnsupported = errors.New("not supported")

const maxFileBytes = 256 << 20

// Tokenizer encodes text. It is safe for concurrent use.
type Tokenizer struct {
	rawTokens        addedTokens // cut out of the text as it is
	normalizers      []normalizer
	normalizedTokens addedTokens // cut out of the normalized text
	preTokenizers    []preTokenizer
	model            *bpe
	prefix           []int32   // what the post-processor puts before a text
	encoders         sync.Pool // of *encoder
}

// latest is the file that was loaded last. Several steps of a job each load the same one.
var latest atomic.Pointer[loaded]

type loaded struct {
	path, stamp string
	tokenizer   *Tokenizer
}

// Load reads a tokenizer.json. Its truncation and padding shape batches, not ids, and play no part here.
func Load(path string) (*Tokenizer, error) {
	entry, err := storage.Any{}.Stat(context.Background(), path)
	if err != nil {
		return nil, inputfile.Classify(path, err)
	}
	if last := latest.Load(); last != nil && last.path == path && last.stamp == entry.Stamp {
		return last.tokenizer, nil
	}
	text, err := inputfile.ReadText(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	tokenizer, err := parse(text)
	if err != nil {
		return nil, job.Refuse("%s: %w", path, err)
	}
	latest.Store(&loaded{path: path, stamp: entry.Stamp, tokenizer: tokenizer})
	return tokenizer, nil
}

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
