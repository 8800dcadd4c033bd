package report

import (
	"bytes"
	"context"
	"fmt"
	"strconv"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/array"
	"github.com/apache/arrow/go/v17/arrow/memory"
	"github.com/apache/arrow/go/v17/parquet"
	"github.com/apache/arrow/go/v17/parquet/compress"
	"github.com/apache/arrow/go/v17/parquet/pqarrow"
)

// Tensor is one row of the per-tensor table.
type Tensor struct {
	Name         string
	SourceFormat string
	Format       string
	Elements     int64
	Bytes        int64
	// RelativeError is the norm of the error over the norm of the source.
	RelativeError float64
	MaxError      float64
	// IsZero marks a matrix that is all zeros in the source.
	IsZero bool
}

// requiredColumns are those that every table has. Tables from earlier versions lack the others.
const requiredColumns = 7

var tableSchema = func() *arrow.Schema {
	version := arrow.MetadataFrom(map[string]string{"requant.version": strconv.Itoa(Version)})
	return arrow.NewSchema([]arrow.Field{
		{Name: "name", Type: arrow.BinaryTypes.String},
		{Name: "source_format", Type: arrow.BinaryTypes.String},
		{Name: "format", Type: arrow.BinaryTypes.String},
		{Name: "elements", Type: arrow.PrimitiveTypes.Int64},
		{Name: "bytes", Type: arrow.PrimitiveTypes.Int64},
		{Name: "relative_error", Type: arrow.PrimitiveTypes.Float64},
		{Name: "max_error", Type: arrow.PrimitiveTypes.Float64},
		{Name: "is_zero", Type: arrow.FixedWidthTypes.Boolean},
	}, &version)
}()

// MarshalTable renders rows as a Parquet file.
func MarshalTable(rows []Tensor) ([]byte, error) {
	builder := array.NewRecordBuilder(memory.DefaultAllocator, tableSchema)
	defer builder.Release()
	for _, row := range rows {
		builder.Field(0).(*array.StringBuilder).Append(row.Name)
		builder.Field(1).(*array.StringBuilder).Append(row.SourceFormat)
		builder.Field(2).(*array.StringBuilder).Append(row.Format)
		builder.Field(3).(*array.Int64Builder).Append(row.Elements)
		builder.Field(4).(*array.Int64Builder).Append(row.Bytes)
		builder.Field(5).(*array.Float64Builder).Append(row.RelativeError)
		builder.Field(6).(*array.Float64Builder).Append(row.MaxError)
		builder.Field(7).(*array.BooleanBuilder).Append(row.IsZero)
	}
	record := builder.NewRecord()
	defer record.Release()
	table := array.NewTableFromRecords(tableSchema, []arrow.Record{record})
	defer table.Release()

	var file bytes.Buffer
	properties := parquet.NewWriterProperties(parquet.WithCompression(compress.Codecs.Snappy))
	err := pqarrow.WriteTable(table, &file, max(table.NumRows(), 1), properties, pqarrow.DefaultWriterProps())
	return file.Bytes(), err
}

// ParseTable reads a file from MarshalTable.
func ParseTable(data []byte) ([]Tensor, error) {
	table, err := pqarrow.ReadTable(
		context.Background(), bytes.NewReader(data), nil, pqarrow.ArrowReadProperties{}, memory.DefaultAllocator)
	if err != nil {
		return nil, fmt.Errorf("reading a tensor table: %w", err)
	}
	defer table.Release()
	columns := table.Schema().Fields()
	for i, field := range tableSchema.Fields()[:min(max(len(columns), requiredColumns), tableSchema.NumFields())] {
		if i >= len(columns) || columns[i].Name != field.Name || !arrow.TypeEqual(columns[i].Type, field.Type) {
			return nil, fmt.Errorf("the tensor table lacks the column %q", field.Name)
		}
	}
	reader := array.NewTableReader(table, 0)
	defer reader.Release()
	var rows []Tensor
	for reader.Next() {
		record := reader.Record()
		for i := range int(record.NumRows()) {
			rows = append(rows, Tensor{
				Name:          record.Column(0).(*array.String).Value(i),
				SourceFormat:  record.Column(1).(*array.String).Value(i),
				Format:        record.Column(2).(*array.String).Value(i),
				Elements:      record.Column(3).(*array.Int64).Value(i),
				Bytes:         record.Column(4).(*array.Int64).Value(i),
				RelativeError: record.Column(5).(*array.Float64).Value(i),
				MaxError:      record.Column(6).(*array.Float64).Value(i),
				IsZero:        record.NumCols() > requiredColumns && record.Column(7).(*array.Boolean).Value(i),
			})
		}
	}
	return rows, nil
}
