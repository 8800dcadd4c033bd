package corpus

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/array"
	"github.com/apache/arrow/go/v17/arrow/ipc"
	"github.com/apache/arrow/go/v17/parquet"

	"github.com/requant-project/requant/job"
)

// tableToJSON is the child's side of readTable.
func tableToJSON(input *os.File, output io.Writer) error {
	table, err := seekable(input)
	if err != nil {
		return err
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

// seekable gives random access to a local file, a remote one, or a stream, which it has to read whole.
func seekable(input *os.File) (parquet.ReaderAtSeeker, error) {
	if _, err := input.Seek(0, io.SeekStart); err == nil {
		return input, nil
	}
	if info, err := input.Stat(); err == nil && info.Mode()&os.ModeSocket != 0 {
		return openRemoteTable(input)
	}
	content, err := io.ReadAll(input)
	return bytes.NewReader(content), err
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

// usefulColumns returns those that addRecord looks for or, if there are none, the only column of strings.
func usefulColumns(schema *arrow.Schema) ([]int, error) {
	var names []string
	var texts []int
	hasPromptList := false
	for i, field := range schema.Fields() {
		names = append(names, field.Name)
		if slices.Contains([]arrow.Type{arrow.STRING, arrow.LARGE_STRING, arrow.STRING_VIEW}, field.Type.ID()) {
			texts = append(texts, i)
		}
		_, isList := field.Type.(arrow.ListLikeType)
		hasPromptList = hasPromptList || isList && canonical(field.Name) == promptColumn
	}
	var wanted []string
	switch known := canonicalAll(names); {
	case hasAny(known, dataColumns):
		wanted = slices.Concat(dataColumns, companionColumns)
	case hasPair(known) || hasPromptList:
		wanted = slices.Concat(pairColumns, companionColumns)
	case len(texts) == 1:
		return texts, nil
	default:
		return nil, noColumn(names)
	}
	var columns []int
	for i, name := range names {
		if slices.Contains(wanted, canonical(name)) {
			columns = append(columns, i)
		}
	}
	return columns, nil
}

var errLongTableRow = job.Refuse("a row is over the limit of %d MiB", maxRowBytes>>20)

func writeRows(output io.Writer, batch arrow.Record, columns []int) error {
	names, values := make([]string, len(columns)), make([]arrow.Array, len(columns))
	for i, column := range columns {
		names[i], values[i] = batch.ColumnName(column), batch.Column(column)
	}
	var line []byte
	for row := range int(batch.NumRows()) {
		line = append(appendObject(line[:0], names, values, row), '\n')
		if len(line) > maxRowBytes {
			return errLongTableRow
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
	// A template prints the 2.0 of a tool's arguments differently from 2.
	if _, isFloat := value.(float64); isFloat && !bytes.ContainsAny(text, ".e") {
		text = append(text, ".0"...)
	}
	return append(line, text...)
}
