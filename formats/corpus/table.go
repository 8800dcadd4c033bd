package corpus

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/array"
	"github.com/apache/arrow/go/v17/arrow/ipc"
	"github.com/apache/arrow/go/v17/arrow/memory"
	"github.com/apache/arrow/go/v17/parquet"
	"github.com/apache/arrow/go/v17/parquet/file"
	"github.com/apache/arrow/go/v17/parquet/pqarrow"

	"github.com/requant-project/requant/formats/internal/child"
	"github.com/requant-project/requant/job"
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

// readTable hands over a plain file itself, so that the child can seek, and a gzipped one as a stream.
func (r *reader) readTable(ctx context.Context, content io.Reader, buffered *bufio.Reader) error {
	var input io.Reader = classifiedReader{buffered}
	if plain, isFile := content.(*os.File); isFile {
		input = plain
	}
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

// classifiedReader keeps damage to a gzip stream apart from a failure to run the child.
type classifiedReader struct{ source io.Reader }

func (c classifiedReader) Read(buffer []byte) (int, error) {
	read, err := c.source.Read(buffer)
	if errors.Is(err, io.EOF) {
		return read, err
	}
	return read, classify(err)
}

// tableToJSON is the child's side of readTable.
func tableToJSON(input *os.File, output io.Writer) error {
	var table parquet.ReaderAtSeeker = input
	if _, err := input.Seek(0, io.SeekStart); err != nil {
		content, err := io.ReadAll(input)
		if err != nil {
			return err
		}
		table = bytes.NewReader(content)
	}
	start := make([]byte, len(arrowFileMagic))
	if _, err := table.ReadAt(start, 0); err != nil {
		return err
	}
	open := openArrowStream
	if bytes.HasPrefix(start, []byte(parquetMagic)) {
		open = openParquet
	} else if string(start) == arrowFileMagic {
		open = openArrowFile
	}
	batches, err := open(table)
	if err != nil {
		return err
	}
	columns, err := usefulColumns(batches.Schema())
	for err == nil {
		var batch arrow.Record
		if batch, err = batches.Read(); err == nil {
			err = writeRows(output, batch, columns)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

type batchReader interface {
	Schema() *arrow.Schema
	Read() (arrow.Record, error)
}

func openArrowStream(table parquet.ReaderAtSeeker) (batchReader, error) {
	return ipc.NewReader(io.NewSectionReader(table, 0, 1<<62))
}

func openArrowFile(table parquet.ReaderAtSeeker) (batchReader, error) {
	return ipc.NewFileReader(struct {
		io.Reader
		parquet.ReaderAtSeeker
	}{io.NewSectionReader(table, 0, 1<<62), table})
}

// openParquet reads only the useful columns, a page at a time.
func openParquet(table parquet.ReaderAtSeeker) (batchReader, error) {
	properties := parquet.NewReaderProperties(memory.DefaultAllocator)
	properties.BufferedStreamEnabled = true
	container, err := file.NewParquetReader(table, file.WithReadProps(properties))
	if err != nil {
		return nil, err
	}
	// The stored Arrow schema only refines types, and newer writers put some in it that this version lacks.
	stored := container.MetaData().FileMetaData
	stored.KeyValueMetadata = nil
	converter, err := pqarrow.NewFileReader(container, pqarrow.ArrowReadProperties{BatchSize: parquetBatchRows}, memory.DefaultAllocator)
	if err != nil {
		return nil, err
	}
	schema, err := converter.Schema()
	if err != nil {
		return nil, err
	}
	columns, err := usefulColumns(schema)
	if err != nil {
		return nil, err
	}
	var leaves []int
	for leaf, layout := 0, container.MetaData().Schema; leaf < layout.NumColumns(); leaf++ {
		if slices.ContainsFunc(columns, func(i int) bool { return schema.Field(i).Name == layout.ColumnRoot(leaf).Name() }) {
			leaves = append(leaves, leaf)
		}
	}
	return converter.GetRecordReader(context.Background(), leaves, nil)
}

// usefulColumns returns those that addRecord looks for or, if there are none, the only column of strings.
func usefulColumns(schema *arrow.Schema) ([]int, error) {
	var known, companions, texts []int
	var names []string
	for i, field := range schema.Fields() {
		names = append(names, field.Name)
		switch name := canonical(field.Name); {
		case slices.Contains(dataColumns(), name):
			known = append(known, i)
		case name == maskColumn || name == toolsColumn:
			companions = append(companions, i)
		case slices.Contains([]arrow.Type{arrow.STRING, arrow.LARGE_STRING, arrow.STRING_VIEW}, field.Type.ID()):
			texts = append(texts, i)
		}
	}
	switch {
	case len(known) > 0:
		return append(known, companions...), nil
	case len(texts) == 1:
		return texts, nil
	}
	return nil, noColumn(names)
}

func writeRows(output io.Writer, batch arrow.Record, columns []int) error {
	names, values := make([]string, len(columns)), make([]arrow.Array, len(columns))
	for i, column := range columns {
		names[i], values[i] = batch.ColumnName(column), batch.Column(column)
	}
	var line []byte
	for row := range int(batch.NumRows()) {
		line = append(appendObject(line[:0], names, values, row), '\n')
		if len(line) > maxRowBytes {
			return job.Refuse("a row is over the limit of %d MiB", maxRowBytes>>20)
		}
		if _, err := output.Write(line); err != nil {
			return err
		}
	}
	return nil
}

func appendObject(line []byte, names []string, values []arrow.Array, row int) []byte {
	line = append(line, '{')
	for i, name := range names {
		line = append(appendScalar(line, name), ':')
		line = append(appendCell(line, values[i], row), ',')
	}
	return append(bytes.TrimSuffix(line, []byte(",")), '}')
}

// appendCell differs from Arrow's own JSON in that fields keep their order and bytes count as text.
func appendCell(line []byte, column arrow.Array, row int) []byte {
	if column.IsNull(row) {
		return append(line, "null"...)
	}
	switch column := column.(type) {
	case *array.Struct:
		names, values := make([]string, column.NumField()), make([]arrow.Array, column.NumField())
		for i, field := range column.DataType().(*arrow.StructType).Fields() {
			names[i], values[i] = field.Name, column.Field(i)
		}
		return appendObject(line, names, values, row)
	case array.ListLike:
		line = append(line, '[')
		for i, end := column.ValueOffsets(row); i < end; i++ {
			line = append(appendCell(line, column.ListValues(), int(i)), ',')
		}
		return append(bytes.TrimSuffix(line, []byte(",")), ']')
	case interface{ Value(int) []byte }:
		return appendScalar(line, string(column.Value(row)))
	}
	return appendScalar(line, column.GetOneForMarshal(row))
}

func appendScalar(line []byte, value any) []byte {
	text, err := json.Marshal(value)
	if err != nil { // NaN, which is how pandas spells a missing value
		return append(line, "null"...)
	}
	return append(line, text...)
}
