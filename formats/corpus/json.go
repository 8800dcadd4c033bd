package corpus

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/tidwall/gjson"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

const maxRowBytes = 64 << 20

var errLongRow = job.Refuse(
	"one JSON value is over the limit of %d MiB; save the rows as JSON Lines, or as a list", maxRowBytes>>20)

// rowLimiter keeps a decoder from buffering more than maxRowBytes.
type rowLimiter struct {
	source  io.Reader
	decoder *json.Decoder
	read    int64
	failure error // of the source or the limit, as opposed to the syntax
}

func (l *rowLimiter) Read(buffer []byte) (read int, err error) {
	if l.read-l.decoder.InputOffset() > maxRowBytes {
		err = errLongRow
	} else {
		read, err = l.source.Read(buffer)
	}
	l.read += int64(read)
	if err != nil && !errors.Is(err, io.EOF) {
		l.failure = err
	}
	return read, err
}

// readJSON reads a list of rows, or else rows one after another, which covers JSON Lines. Neither is held as a whole.
func (r *reader) readJSON(ctx context.Context, source io.Reader) error {
	// In a data set, NaN means a missing value.
	buffered := bufio.NewReader(jsontext.ReplaceNonFinite(source, "null"))
	start, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return classify(err)
	}
	inList := isListOfRows(start)
	input := &rowLimiter{source: buffered}
	decoder := json.NewDecoder(input)
	input.decoder = decoder
	if inList {
		_, _ = decoder.Token() // the bracket that was just seen
	}
	for number := 1; ctx.Err() == nil; number++ {
		var row json.RawMessage
		var err error
		if inList && !decoder.More() {
			_, err = decoder.Token()
			inList = err != nil
		}
		if err == nil {
			err = decoder.Decode(&row)
		}
		switch {
		case err == nil:
			err = r.addRow(ctx, row)
		case input.failure != nil:
			err = classify(input.failure)
		case errors.Is(err, io.EOF) && !inList:
			return nil
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			err = job.Refuse("the JSON is cut short")
		default:
			err = job.Refuse("not valid JSON: %w", err)
		}
		if err != nil {
			return fmt.Errorf("row %d: %w", number, err)
		}
	}
	return ctx.Err()
}

// isListOfRows tells a list of rows from a list that is one row: of ids, or of messages. start may be cut anywhere.
func isListOfRows(start []byte) bool {
	if !jsontext.IsArray(start) {
		return false
	}
	first := gjson.GetBytes(start, "0")
	return first.Type != gjson.Number && !first.Get("role").Exists() && !first.Get("from").Exists()
}

type member struct {
	name  string
	value json.RawMessage
}

// members returns what a valid JSON object or list holds, in order. The items of a list have no names.
func members(container json.RawMessage) []member {
	var all []member
	for name, value := range jsontext.Members(container) {
		all = append(all, member{name, value})
	}
	for value := range jsontext.Elements(container) {
		all = append(all, member{value: value})
	}
	return all
}
