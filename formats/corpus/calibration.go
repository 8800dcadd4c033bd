package corpus

import (
	"context"
	"embed"
	"fmt"
	"io"
	"io/fs"

	"github.com/requant-project/requant/formats/tokenizer"
)

//go:embed builtin/*.txt
var builtin embed.FS

// Request says which windows of token ids are wanted.
type Request struct {
	// Name is a file, a folder or a Hub data set. "" means the built-in text.
	Name      string
	Tokenizer *tokenizer.Tokenizer
	// ModelDir is the checkpoint's folder, which holds the chat template.
	ModelDir      string
	Count, Length int
	// Vocabulary is the number of rows of the embedding, which pre-tokenized ids must stay below.
	Vocabulary int
	// Progress may be nil. It is called with bytes held and bytes wanted while a Hub file is downloaded.
	Progress func(done, total int64)
}

// Calibration returns up to Count windows, all of the same length. The notes say where the data fell short of the
// request; they hold no paths and none of the text.
func Calibration(_ context.Context, request Request) (windows [][]int32, notes []string, err error) {
	var parts []io.Reader
	names, _ := fs.Glob(builtin, "builtin/*.txt")
	for _, name := range names {
		part, err := builtin.Open(name)
		if err != nil {
			return nil, nil, err
		}
		parts = append(parts, part)
	}
	windows, err = cut(request.Name, io.MultiReader(parts...), request.Tokenizer, request.Count, request.Length)
	if err == nil && len(windows)*len(windows[0]) < request.Count*request.Length {
		notes = append(notes, fmt.Sprintf("the calibration data fills only %d windows of %d tokens, not %d of %d",
			len(windows), len(windows[0]), request.Count, request.Length))
	}
	return windows, notes, err
}
