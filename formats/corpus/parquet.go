package corpus

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/apache/arrow/go/v17/arrow"
	"github.com/apache/arrow/go/v17/arrow/memory"
	"github.com/apache/arrow/go/v17/parquet"
	"github.com/apache/arrow/go/v17/parquet/file"
	"github.com/apache/arrow/go/v17/parquet/metadata"
	"github.com/apache/arrow/go/v17/parquet/pqarrow"

	"github.com/requant-project/requant/formats/internal/child"
)

// openParquet reads only the useful columns, a page at a time.
func openParquet(table parquet.ReaderAtSeeker) (batchReader, error) {
	properties := parquet.NewReaderProperties(memory.DefaultAllocator)
	properties.BufferedStreamEnabled = true
	properties.BufferSize = readAheadBytes
	container, err := file.NewParquetReader(table, file.WithReadProps(properties))
	if err != nil {
		return nil, err
	}
	// The stored Arrow schema only refines types, and newer writers put some in it that this version lacks.
	stored := container.MetaData().FileMetaData
	stored.KeyValueMetadata = nil
	options := pqarrow.ArrowReadProperties{BatchSize: parquetBatchRows}
	converter, err := pqarrow.NewFileReader(container, options, memory.DefaultAllocator)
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
	reader := &parquetReader{footer: container.MetaData()}
	for leaf := range reader.footer.Schema.NumColumns() {
		root := reader.footer.Schema.ColumnRoot(leaf).Name()
		if slices.ContainsFunc(columns, func(i int) bool { return schema.Field(i).Name == root }) {
			reader.leaves = append(reader.leaves, leaf)
		}
	}
	child.AdviseOnPanic(reader.advice()) // the library panics on valid pages of delta-packed 64-bit integers
	reader.batchReader, err = converter.GetRecordReader(context.Background(), reader.leaves, nil)
	if err != nil {
		return nil, reader.explain(err)
	}
	return reader, nil
}

// parquetReader counts rows, because the library takes some pages that it cannot decode for the end of the table.
type parquetReader struct {
	batchReader
	footer *metadata.FileMetaData
	leaves []int
	rows   int64
}

func (p *parquetReader) Read() (arrow.Record, error) {
	batch, err := p.batchReader.Read()
	switch {
	case err == nil:
		p.rows += batch.NumRows()
		return batch, nil
	case !errors.Is(err, io.EOF):
		return nil, p.explain(err)
	case p.rows < p.footer.GetNumRows():
		return nil, p.explain(fmt.Errorf("only %d of its %d rows could be decoded", p.rows, p.footer.GetNumRows()))
	}
	return nil, io.EOF
}

func (p *parquetReader) explain(cause error) error {
	return fmt.Errorf("%.120s; %s", cause.Error(), p.advice())
}

// advice says how the columns are stored, since that and not damage may be the cause of a failure.
func (p *parquetReader) advice() string {
	var storage []string
	for _, leaf := range p.leaves {
		if len(p.footer.GetRowGroups()) == 0 {
			break
		}
		if chunk, err := p.footer.RowGroup(0).ColumnChunk(leaf); err == nil {
			way := fmt.Sprintf("%s compression with the encodings %s", chunk.Compression(), chunk.Encodings())
			storage = appendNew(storage, way)
		}
	}
	const advice = "unless the file is damaged, save it again with pyarrow's defaults: it uses "
	return advice + strings.Join(storage, ", and ")
}
