// Package corpus turns a text file, or a built-in passage, into windows of token ids for validation and calibration.
package corpus

import (
	"bytes"
	"cmp"
	_ "embed"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
)

// passage changes kind every few paragraphs, so that even a few short windows see varied text.
//
//go:embed passage.txt
var passage string

const (
	// spareTokens are read beyond the last window, since cutting a text changes the tokens near the cut.
	spareTokens = 1024
	// typicalTokenBytes sizes the first read; it doubles until the windows are full.
	typicalTokenBytes = 6
)

var lineEndings = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Windows tokenizes a text file as one document and returns its first count consecutive windows of length
// tokens. Where the tokenizer adds a BOS token, each window starts with one, which counts in its length.
// An empty path means the built-in passage.
//
// A short text gives as many whole windows as it fills, or else a single short one.
func Windows(path string, tok *tokenizer.Tokenizer, count, length int) ([][]int32, error) {
	return cut(path, strings.NewReader(passage), tok, count, length)
}

func cut(path string, source io.Reader, tok *tokenizer.Tokenizer, count, length int) ([][]int32, error) {
	if count < 1 || length < 2 || count > math.MaxInt32/length {
		return nil, job.Refuse("cannot take %d windows of %d tokens: it needs at least 1 of 2, and under 2^31 tokens in all", count, length)
	}
	if path != "" {
		file, _, err := inputfile.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		source = inputfile.Text(file)
	}
	var prefix []int32
	if bos, ok := tok.BOS(); ok {
		prefix = []int32{bos}
	}
	name, stride := cmp.Or(path, "the built-in passage"), length-len(prefix)
	ids, err := readTokens(source, tok, count*stride)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if len(ids) < 2 {
		return nil, job.Refuse("%s: the text is empty or has fewer than 2 tokens", name)
	}
	stride = min(stride, len(ids))
	windows := make([][]int32, min(count, len(ids)/stride))
	for i := range windows {
		windows[i] = slices.Concat(prefix, ids[i*stride:(i+1)*stride])
	}
	return windows, nil
}

// readTokens encodes enough of source for its first wanted ids to be those of the whole text.
func readTokens(source io.Reader, tok *tokenizer.Tokenizer, wanted int) ([]int32, error) {
	var buffer bytes.Buffer
	for limit := (wanted + spareTokens) * typicalTokenBytes; ; limit *= 2 {
		if _, err := buffer.ReadFrom(io.LimitReader(source, int64(limit-buffer.Len()))); err != nil {
			return nil, err
		}
		text, isWhole := buffer.Bytes(), buffer.Len() < limit
		if !isWhole {
			text = dropLastCharacter(text)
		}
		if err := checkText(text); err != nil {
			return nil, err
		}
		if ids := tok.Encode(lineEndings.Replace(string(text))); isWhole || len(ids) >= wanted+spareTokens {
			return ids, nil
		}
	}
}

// dropLastCharacter removes a character that a cut may have split.
func dropLastCharacter(text []byte) []byte {
	end := len(text) - 1
	for end > len(text)-utf8.UTFMax && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end]
}

func checkText(text []byte) error {
	if inputfile.IsLFSPointer(text) {
		return job.Refuse("%s", inputfile.FailedDownload(text))
	}
	for offset := 0; offset < len(text); {
		character, size := utf8.DecodeRune(text[offset:])
		if character == 0 || character == utf8.RuneError && size == 1 {
			return job.Refuse("not UTF-8 text: line %d has the byte 0x%02X; save it as plain text in UTF-8",
				1+bytes.Count(text[:offset], []byte("\n")), text[offset])
		}
		offset += size
	}
	return nil
}
