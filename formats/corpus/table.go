package corpus

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/requant-project/requant/formats/internal/child"
)

const (
	parquetMagic     = "PAR1"
	arrowFileMagic   = "ARROW1"
	arrowStreamMagic = "\xff\xff\xff\xff"

	parquetBatchRows = 64
)

var tableExtensions = []string{".parquet", ".arrow", ".arrows", ".feather"}

// Arrow's readers trust the sizes in a file and panic on goroutines of their own, so a child turns a table into
// JSON Lines. It is ended as soon as the windows are full.
var decoding = child.Task{Name: "table", Run: tableToJSON, Memory: 2 << 30, Time: 20 * time.Second}

func init() { decoding.Serve() }

func isTable(start []byte) bool {
	// Text can begin with the letters of a magic number, but does not go on with control characters.
	hasMagic := bytes.HasPrefix(start, []byte(parquetMagic)) || bytes.HasPrefix(start, []byte(arrowFileMagic))
	return bytes.HasPrefix(start, []byte(arrowStreamMagic)) || hasMagic && bytes.ContainsAny(start, "\x00\x15")
}

func (r *reader) readGzippedTable(ctx context.Context, content io.Reader) error {
	source := &watchedReader{source: content}
	err := r.readTable(ctx, source)
	return cmp.Or(classify(source.failure), err)
}

// watchedReader keeps the cause of a stream's early end, which the child sees only as a damaged table.
type watchedReader struct {
	source  io.Reader
	failure error
}

func (w *watchedReader) Read(buffer []byte) (int, error) {
	read, err := w.source.Read(buffer)
	if err != nil && !errors.Is(err, io.EOF) {
		w.failure = err
	}
	return read, err
}

// readTable takes a local file, the socket of readRemoteTable, or a stream.
func (r *reader) readTable(ctx context.Context, input io.Reader) error {
	rows, err := decoding.Start(ctx, input)
	if err != nil {
		return err
	}
	defer rows.Close()
	decoder := json.NewDecoder(rows)
	for number := 1; ; number++ {
		var row json.RawMessage
		if err := decoder.Decode(&row); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("cannot read the table: %w", err)
		}
		if err := r.addRow(ctx, row); err != nil {
			return fmt.Errorf("row %d: %w", number, err)
		}
	}
}
