package corpus

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"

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

func seekable(input *os.File) (parquet.ReaderAtSeeker, error) {
	if _, err := input.Seek(0, io.SeekStart); err == nil {
		return input, nil
	}
	if lent, err := child.Borrow(input); lent != nil || err != nil {
		return lent, err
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
