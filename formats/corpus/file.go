package corpus

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	gzipMagic      = "\x1f\x8b"
	textChunkBytes = 16 << 10
)

var (
	jsonExtensions = []string{".json", ".jsonl", ".ndjson"}
	lineEndings    = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

// extension ignores case and a final .gz.
func extension(path string) string {
	return filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
}

func (r *reader) readFile(ctx context.Context, path string) error {
	file, err := storage.OpenInput(ctx, storage.Any{}, path)
	if err != nil {
		return err
	}
	defer file.Close()
	r.layout = layout{}
	if err = r.readContent(ctx, file, extension(path)); err == nil {
		err = r.guessColumn()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// readContent knows gzip and tables by their first bytes, and JSON and CSV by their extensions. The rest is text.
func (r *reader) readContent(ctx context.Context, file *storage.Input, extension string) error {
	const sniffBytes = 64
	buffered := file.Stream()
	start, err := buffered.Peek(sniffBytes)
	isGzipped := bytes.HasPrefix(start, []byte(gzipMagic))
	if isGzipped {
		var content io.Reader
		if content, err = gzip.NewReader(buffered); err != nil {
			return classify(err)
		}
		buffered = bufio.NewReader(content)
		start, err = buffered.Peek(sniffBytes)
	}
	switch cause := storage.FailedDownload(start); {
	case err != nil && !errors.Is(err, io.EOF):
		return classify(err)
	case isTable(start) && isGzipped:
		return r.readGzippedTable(ctx, buffered)
	case isTable(start) && file.Local != nil:
		return r.readTable(ctx, file.Local)
	case isTable(start):
		return r.readRemoteTable(ctx, file.SectionReader)
	case storage.IsLFSPointer(start), len(start) > 0 && cause != "" && slices.Contains(rowExtensions(), extension):
		return job.Refuse("%s", cause)
	case slices.Contains(tableExtensions, extension):
		return job.Refuse("it starts like neither a Parquet nor an Arrow file")
	case slices.Contains(jsonExtensions, extension):
		return r.readJSON(ctx, storage.Text(buffered))
	case slices.Contains(csvExtensions, extension):
		return r.readCSV(ctx, storage.Text(buffered), extension)
	}
	return r.readText(ctx, storage.Text(buffered))
}

func rowExtensions() []string { return slices.Concat(jsonExtensions, tableExtensions, csvExtensions) }

// classify turns a read error into a refusal, unless the cause is the disk or the network.
func classify(err error) error {
	if err == nil || storage.IsFault(err) || job.IsRefusal(err) {
		return err
	}
	return job.Refuse("the file is damaged or cut short: %w", err)
}

func (r *reader) readText(ctx context.Context, source io.Reader) error {
	chunks := bufio.NewScanner(source)
	chunks.Split(splitChunks)
	for line, add := 1, r.buffer.addDocument; ctx.Err() == nil && chunks.Scan(); add = r.buffer.addText {
		chunk := lineEndings.Replace(chunks.Text())
		if offset := invalidOffset(chunk); offset >= 0 && chunks.Err() == nil {
			return job.Refuse("not UTF-8 text: line %d has the byte 0x%02X; save it as plain text in UTF-8",
				line+strings.Count(chunk[:offset], "\n"), chunk[offset])
		}
		if err := add(chunk); err != nil {
			return err
		}
		line += strings.Count(chunk, "\n")
	}
	return errors.Join(ctx.Err(), classify(chunks.Err()))
}

// splitChunks cuts a text neither inside a character nor inside a CRLF.
func splitChunks(data []byte, atEOF bool) (int, []byte, error) {
	end := len(data)
	if end > textChunkBytes {
		for end = textChunkBytes; end > textChunkBytes-utf8.UTFMax && !utf8.RuneStart(data[end]); {
			end--
		}
		end = len(bytes.TrimSuffix(data[:end], []byte("\r")))
	} else if !atEOF || end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

// invalidOffset finds the first byte that is not text, or returns -1.
func invalidOffset(text string) int {
	for offset, character := range text {
		if character == 0 || character == utf8.RuneError && !strings.HasPrefix(text[offset:], string(utf8.RuneError)) {
			return offset
		}
	}
	return -1
}
