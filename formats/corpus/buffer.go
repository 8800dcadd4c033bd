package corpus

import (
	"errors"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

const (
	// spareTokens are read beyond the last window, since cutting a text changes the tokens near the cut.
	spareTokens = 1024
	// typicalTokenBytes sizes the first attempt at tokenizing; it doubles until the windows are full.
	typicalTokenBytes = 6
	// maxTokenBytes stops the doubling on text of which the tokenizer drops nearly everything.
	maxTokenBytes = 256
)

// errFull signals that enough data has been read. It is not a failure.
var errFull = errors.New("the windows are full")

// tokenBuffer gathers either text or ready token ids until they fill the windows.
type tokenBuffer struct {
	openTokenizer func() (*tokenizer.Tokenizer, error)
	tokenizer     *tokenizer.Tokenizer // opened by the first text
	count, length int

	text        strings.Builder
	nextAttempt int // the length of text at which it is next tokenized

	ids            []int32
	isPretokenized bool
}

func newTokenBuffer(openTokenizer func() (*tokenizer.Tokenizer, error), count, length int) *tokenBuffer {
	firstAttempt := (count*length + spareTokens) * typicalTokenBytes
	return &tokenBuffer{openTokenizer: openTokenizer, count: count, length: length, nextAttempt: firstAttempt}
}

var errMixed = job.Refuse("the data mixes input_ids with text; keep one of the two")

// addDocument starts a text, with a blank line between it and the one before.
func (t *tokenBuffer) addDocument(text string) error {
	if t.text.Len() > 0 {
		before := t.text.String()
		lineBreaks := len(before) - len(strings.TrimRight(before, "\n"))
		t.text.WriteString("\n\n"[min(lineBreaks, 2):])
	}
	return t.addText(text)
}

// addText continues the text. All of it is tokenized as one, so how it arrives in pieces makes no difference.
func (t *tokenBuffer) addText(text string) (err error) {
	if t.isPretokenized {
		return errMixed
	}
	t.tokenizer, err = t.openTokenizer()
	if err != nil {
		return err
	}
	t.text.WriteString(text)
	wanted := t.count*t.length + spareTokens
	for ; t.text.Len() >= t.nextAttempt; t.nextAttempt *= 2 {
		ids := t.tokenizer.Encode(t.text.String()[:t.nextAttempt])
		if len(ids) >= wanted || t.nextAttempt >= wanted*maxTokenBytes {
			t.ids, t.text = ids, strings.Builder{}
			return errFull
		}
	}
	return nil
}

func (t *tokenBuffer) addIDs(ids []int32) error {
	if t.text.Len() > 0 {
		return errMixed
	}
	t.ids = append(t.ids, ids...)
	t.isPretokenized = true
	if len(t.ids) >= t.count*t.length {
		return errFull
	}
	return nil
}

// windows cuts the ids into windows. It returns nil if there are fewer than 2 tokens.
func (t *tokenBuffer) windows() [][]int32 {
	ids := t.ids
	if t.text.Len() > 0 {
		ids = t.tokenizer.Encode(t.text.String())
	}
	if len(ids) < 2 {
		return nil
	}
	var start []int32
	if !t.isPretokenized {
		start = t.tokenizer.Prefix()
		start = start[:min(len(start), t.length-1)]
	}
	var windows [][]int32
	for len(windows) < t.count && len(ids) > 0 {
		prefix := start
		if len(start) > 0 && ids[0] == start[0] { // a chat template writes its own
			prefix = nil
		}
		taken := min(t.length-len(prefix), len(ids))
		if len(prefix)+taken == t.length || windows == nil {
			windows = append(windows, slices.Concat(prefix, ids[:taken]))
		}
		ids = ids[taken:]
	}
	return windows
}
