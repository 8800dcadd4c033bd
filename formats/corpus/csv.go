package corpus

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

// maxTitleRows is how many rows may stand above the header.
const maxTitleRows = 10

var csvExtensions = []string{".csv", ".tsv"}

// missingCells are those that pandas, and so datasets, reads as null.
var missingCells = []string{
	"", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA",
	"NULL", "NaN", "None", "n/a", "nan", "null",
}

// readCSV reads a header, and then each row as a record.
func (r *reader) readCSV(ctx context.Context, source io.Reader, extension string) error {
	buffered := bufio.NewReaderSize(source, 64<<10)
	start, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return classify(err)
	}
	delimiter, titleRows := findHeader(start, extension)
	rows := csvReader{source: buffered, delimiter: delimiter}
	var header []string
	for number := 1; ctx.Err() == nil; number++ {
		cells, err := rows.next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			err = classify(err)
		case number <= titleRows || isBlank(cells):
		case header == nil:
			header = cells
			// Under a header such as "id, text", the space after a delimiter is no part of a cell.
			rows.skipsSpace = len(header) > 1 && strings.HasPrefix(header[1], " ")
		default:
			err = r.addCSVRow(ctx, header, cells)
		}
		if err != nil {
			return fmt.Errorf("row %d: %w", number, err)
		}
	}
	return ctx.Err()
}

// findHeader looks for the first row that names a known column, with any of the delimiters that spreadsheets write.
// Without one, the header is the first row, and the delimiter is the one that cuts it into the most cells.
func findHeader(start []byte, extension string) (delimiter byte, titleRows int) {
	delimiters := []byte(",;\t|")
	if extension == ".tsv" {
		delimiters = []byte("\t,;|")
	}
	readers := make([]csvReader, len(delimiters))
	for i, candidate := range delimiters {
		readers[i] = csvReader{source: bufio.NewReader(bytes.NewReader(start)), delimiter: candidate}
	}
	delimiter = delimiters[0]
	widest := 1
	for row := range maxTitleRows + 1 {
		for _, reader := range readers {
			cells, _ := reader.next() // a fault is reported when the file is read
			// A row that is no wider than the first is data, even if one of its cells is a word such as "code".
			if hasKnownLayout(canonicalAll(cells)) && (row == 0 || widest == 1 || len(cells) > widest) {
				return reader.delimiter, row
			}
			if filled := len(slices.DeleteFunc(cells, isEmpty)); row == 0 && filled > widest {
				delimiter, widest = reader.delimiter, filled
			}
		}
	}
	return delimiter, 0
}

func canonicalAll(columns []string) []string {
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = canonical(column)
	}
	return names
}

func isEmpty(cell string) bool { return strings.TrimSpace(cell) == "" }

func isBlank(cells []string) bool { return isEmpty(strings.Join(cells, "")) }

func (r *reader) addCSVRow(ctx context.Context, header, cells []string) error {
	if len(cells) > len(header) && !isBlank(cells[len(header):]) {
		return job.Refuse("it has %d cells under a header of %d; put quotes around each cell that holds "+
			"the delimiter, or rename the file to .txt to read it as plain text", len(cells), len(header))
	}
	row := []byte("{")
	for i, name := range header {
		cell := ""
		if i < len(cells) {
			cell = cells[i]
		}
		if !utf8.ValidString(cell) {
			return errNotUTF8
		}
		row = append(jsontext.AppendQuoted(row, name), ':')
		row = append(appendCSVCell(row, canonical(name), cell), ',')
	}
	row[len(row)-1] = '}'
	return r.addRow(ctx, row)
}

// appendCSVCell writes a number in an unknown column as null, so that the column is not taken for the text.
func appendCSVCell(row []byte, column, cell string) []byte {
	_, err := strconv.ParseFloat(strings.TrimSpace(cell), 64)
	isKnown := slices.Contains(dataColumns, column) || slices.Contains(pairColumns, column)
	if slices.Contains(missingCells, cell) || err == nil && !isKnown {
		return append(row, "null"...)
	}
	return jsontext.AppendQuoted(row, cell)
}

// csvReader splits rows as pandas does. encoding/csv either rejects a quote inside a cell or, with LazyQuotes,
// lets one swallow the rows after it.
type csvReader struct {
	source     *bufio.Reader
	delimiter  byte
	skipsSpace bool
}

// next returns the cells of a row, or io.EOF.
func (c csvReader) next() (cells []string, err error) {
	var cell []byte
	isQuoted := false
	for size := 0; size <= maxRowBytes; size++ {
		character, err := c.source.ReadByte()
		if character == '\r' {
			c.skip('\n')
			character = '\n'
		}
		switch {
		case errors.Is(err, io.EOF) && isQuoted:
			return nil, job.Refuse("a quoted cell is not closed")
		case errors.Is(err, io.EOF) && size > 0, character == '\n' && !isQuoted:
			return append(cells, string(cell)), nil
		case err != nil:
			return nil, err
		case character == '"' && isQuoted && !c.skip('"'):
			isQuoted = false
		case character == '"' && !isQuoted && len(cell) == 0:
			isQuoted = true
		case character == c.delimiter && !isQuoted:
			cells, cell = append(cells, string(cell)), cell[:0]
			if c.skipsSpace {
				c.skip(' ')
			}
		default:
			cell = append(cell, character)
		}
	}
	return nil, errLongTableRow
}

// skip reads the next byte if it is the wanted one.
func (c csvReader) skip(wanted byte) bool {
	if ahead, _ := c.source.Peek(1); len(ahead) == 0 || ahead[0] != wanted {
		return false
	}
	_, err := c.source.Discard(1)
	return err == nil
}
