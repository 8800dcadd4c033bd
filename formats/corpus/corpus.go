// Package corpus turns text, conversations or token ids into windows of token ids, for validation and calibration.
// They come from plain text, JSON, CSV, Parquet or Arrow files, a folder of those, a Hub data set, or text built in.
package corpus

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage/hub"
)

// The validation passage and the calibration corpus share no text. Each changes kind every few paragraphs, so
// that even a few short windows are varied.
//
//go:embed passage.txt builtin/*.txt
var embedded embed.FS

// Passage returns the built-in validation text, which has prose, code, mathematics and several languages.
func Passage() string {
	text, _ := embedded.ReadFile("passage.txt") // it is embedded
	return string(text)
}

// Request says which windows are wanted.
type Request struct {
	// Name is a file, a folder or a Hub data set. "" means the built-in text.
	Name string
	// Tokenizer may be nil. That of ModelDir is then opened if the data holds text; input_ids need none.
	// The error of tokenizer.Open is returned as it is.
	Tokenizer *tokenizer.Tokenizer
	// ModelDir is the checkpoint's folder, which holds the tokenizer and the chat template.
	ModelDir      string
	Count, Length int
	// Vocabulary is the number of rows of the embedding, which pre-tokenized ids must stay below. 0 means unknown.
	Vocabulary int
	// Progress may be nil. It is called with bytes held and bytes wanted while a Hub file is downloaded.
	Progress func(done, total int64)
}

// purpose is what calibration and validation do differently.
type purpose struct {
	builtin string   // a pattern in embedded
	splits  []string // in the order in which they are read; "" is a file that names none
	usesHub bool
}

// Calibration returns the first Count consecutive windows of Length tokens. Where the tokenizer adds a BOS token,
// each window starts with one, which counts in its length; pre-tokenized ids are used as they are.
//
// Too little data gives as many whole windows as it fills, or else a single short one, and a note that says so.
// Notes hold no paths and none of the text.
func Calibration(ctx context.Context, request Request) (windows [][]int32, notes []string, err error) {
	splits := []string{"train", "", "validation", "test"}
	return read(ctx, request, purpose{builtin: "builtin/*.txt", splits: splits, usesHub: true})
}

// Windows is Calibration for validation: it has another built-in text, reads a folder's held-out splits first,
// and downloads nothing.
func Windows(ctx context.Context, request Request) ([][]int32, error) {
	splits := []string{"test", "validation", "", "train"}
	windows, _, err := read(ctx, request, purpose{builtin: "passage.txt", splits: splits})
	return windows, err
}

// reader feeds one request's data to its buffer. Its methods return errFull once the buffer has enough.
type reader struct {
	Request
	purpose
	buffer       *tokenBuffer
	template     *chat.Template // opened by the first conversation
	templateErr  error
	tokenizerErr error
	guessed      string // a column that was read only because no other holds text
	layout       layout // of the current file
	skippedRows  int    // rows that lack the column which the other rows have
	emptyRows    int    // consecutive rows that added nothing
}

func read(ctx context.Context, request Request, purpose purpose) (windows [][]int32, notes []string, err error) {
	count, length := request.Count, request.Length
	if count < 1 || length < 2 || count > math.MaxInt32/length {
		return nil, nil, job.Refuse(
			"cannot take %d windows of %d tokens: it needs at least 1 of 2, and under 2^31 tokens in all",
			count, length)
	}
	r := &reader{Request: request, purpose: purpose}
	r.buffer = newTokenBuffer(func() (*tokenizer.Tokenizer, error) { return r.openTokenizer(ctx) }, count, length)
	err = r.readSource(ctx)
	if r.template != nil {
		r.template.Close()
	}
	if err != nil && !errors.Is(err, errFull) {
		return nil, nil, cmp.Or(r.tokenizerErr, err)
	}
	windows = r.buffer.windows()
	if windows == nil {
		name := cmp.Or(request.Name, "the built-in text")
		return nil, nil, job.Refuse("%s: the text is empty or has fewer than 2 tokens", name)
	}
	if r.guessed != "" {
		notes = append(notes, fmt.Sprintf("the text was taken from the column %.60q, the only one of strings",
			r.guessed))
	}
	if r.skippedRows > 0 {
		notes = append(notes, fmt.Sprintf("rows without the column that the others have were skipped: %d",
			r.skippedRows))
	}
	if held := len(windows) * len(windows[0]); held < count*length {
		subject := "the data"
		if request.Name == "" {
			subject = "the built-in text"
		}
		notes = append(notes, fmt.Sprintf("%s fills only %d x %d tokens of the %d x %d that were asked for",
			subject, len(windows), len(windows[0]), count, length))
	}
	return windows, notes, nil
}

func (r *reader) openTokenizer(ctx context.Context) (*tokenizer.Tokenizer, error) {
	if r.Tokenizer == nil && r.tokenizerErr == nil {
		r.Tokenizer, r.tokenizerErr = tokenizer.Open(ctx, r.ModelDir)
	}
	return r.Tokenizer, r.tokenizerErr
}

func (r *reader) readSource(ctx context.Context) error {
	if r.Name == "" {
		return r.readBuiltin()
	}
	info, err := os.Stat(r.Name)
	if repo, isRepo := hub.Parse(r.Name); isRepo && r.usesHub && errors.Is(err, fs.ErrNotExist) {
		return r.readDataset(ctx, repo)
	}
	if err == nil && info.IsDir() {
		return r.readFolder(ctx, r.Name)
	}
	return r.readFile(ctx, r.Name)
}

func (r *reader) readBuiltin() error {
	names, err := fs.Glob(embedded, r.builtin)
	for i := 0; err == nil && i < len(names); i++ {
		var text []byte
		if text, err = embedded.ReadFile(names[i]); err == nil {
			err = r.buffer.addDocument(string(text))
		}
	}
	return err
}
