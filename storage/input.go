package storage

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/requant-project/requant/job"
)

var permanentErrors = []error{
	fs.ErrNotExist, fs.ErrPermission, syscall.ELOOP, syscall.ENOTDIR, syscall.ENAMETOOLONG, syscall.EINVAL,
}

// Classify adds path to an error of the file system. If no retry could succeed, the result is a refusal.
func Classify(path string, err error) error {
	if IsURL(path) && !errors.Is(err, fs.ErrNotExist) {
		return err // a remote store has done this already
	}
	var pathError *fs.PathError
	if errors.As(err, &pathError) {
		err = pathError.Err
	}
	if errors.Is(err, fs.ErrNotExist) {
		if target, linkErr := os.Readlink(path); linkErr == nil {
			return job.Refuse("%s: a link to %s: %w", path, target, err)
		}
	}
	if slices.ContainsFunc(permanentErrors, func(cause error) bool { return errors.Is(err, cause) }) {
		return job.Refuse("%s: %w", path, err)
	}
	return fmt.Errorf("%s: %w", path, err)
}

// Input is a local or remote file that is open for reading at any offset.
type Input struct {
	*io.SectionReader
	// Stamp identifies the version of the file that was opened.
	Stamp string
	// Local is nil for a remote file.
	Local *os.File
}

// OpenInput opens a file that a user may have supplied, and refuses anything but a regular one.
// Cancelling ctx ends every read of a remote file.
func OpenInput(ctx context.Context, store Reader, path string) (*Input, error) {
	entry, err := store.Stat(ctx, path) // opening a named pipe would block
	switch {
	case err != nil:
		return nil, Classify(path, err)
	case entry.IsDir:
		return nil, job.Refuse("%s: a folder, not a file", path)
	case !entry.Mode.IsRegular():
		return nil, job.Refuse("%s: a pipe, socket or device, not a regular file", path)
	case IsURL(path):
		ranges := rangeReader{ctx, store.(Remote), path, entry.Stamp}
		return &Input{io.NewSectionReader(ranges, 0, entry.Size), entry.Stamp, nil}, nil
	}
	opened, err := store.Open(ctx, path)
	if err != nil {
		return nil, Classify(path, err)
	}
	file := opened.(*os.File)
	return &Input{io.NewSectionReader(file, 0, entry.Size), entry.Stamp, file}, nil
}

// Close closes a local file. A remote one holds nothing open.
func (f *Input) Close() error {
	if f.Local == nil {
		return nil
	}
	return f.Local.Close()
}

// Stream reads the file from its start. It reads a remote one in larger steps, since each is a request.
func (f *Input) Stream() *bufio.Reader {
	step := 1 << 20
	if f.Local != nil {
		step = 64 << 10
	}
	return bufio.NewReaderSize(io.NewSectionReader(f, 0, f.Size()), step)
}

// rangeReader makes one request for each read. Its SectionReader keeps it inside the file.
type rangeReader struct {
	ctx         context.Context
	remote      Remote
	path, stamp string
}

func (r rangeReader) ReadAt(dst []byte, offset int64) (int, error) {
	if len(dst) == 0 {
		return 0, nil
	}
	if err := r.remote.ReadAt(r.ctx, r.path, r.stamp, dst, offset); err != nil {
		return 0, requestError{err}
	}
	return len(dst), nil
}

type requestError struct{ error }

func (e requestError) Unwrap() error { return e.error }

// IsFault reports whether an error from reading an Input is the disk's or the network's, and not the content's.
func IsFault(err error) bool {
	return errors.As(err, new(*fs.PathError)) || errors.As(err, new(requestError))
}

// Text removes a byte order mark from source, and decodes UTF-16 where the mark announces it.
// Other bytes pass unchanged, so the caller can still refuse invalid UTF-8.
func Text(source io.Reader) io.Reader {
	return transform.NewReader(source, unicode.BOMOverride(transform.Nop))
}

// ReadText reads a whole text file of at most limit bytes through Text.
func ReadText(ctx context.Context, store Reader, path string, limit int64) ([]byte, error) {
	file, err := OpenInput(ctx, store, path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if file.Size() > limit {
		return nil, job.Refuse("%s: %d bytes is over the limit of %d", path, file.Size(), limit)
	}
	text := make([]byte, file.Size())
	if _, err := io.ReadFull(file, text); err != nil {
		return nil, Classify(path, err)
	}
	if len(text) > 0 && text[0] >= utf8.RuneSelf { // otherwise there is no mark, and no need for a copy
		if text, err = io.ReadAll(Text(bytes.NewReader(text))); err != nil {
			return nil, Classify(path, err)
		}
	}
	if cause := FailedDownload(text); cause != "" {
		return nil, job.Refuse("%s: %s", path, cause)
	}
	return text, nil
}

// FailedDownload recognizes what a failed download leaves in a file's place. It returns "" for anything else.
func FailedDownload(content []byte) string {
	start := bytes.ToLower(bytes.TrimSpace(content[:min(len(content), 64)]))
	switch {
	case len(content) == 0:
		return "the file is empty"
	case IsLFSPointer(content):
		return "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
	case bytes.HasPrefix(start, []byte("<!doctype html")), bytes.HasPrefix(start, []byte("<html")):
		return "an HTML page, not the file itself; download it again from its raw address"
	}
	return ""
}

// IsLFSPointer reports whether content is the stub that a clone without Git LFS has in place of a large file.
func IsLFSPointer(content []byte) bool {
	return bytes.HasPrefix(content, []byte("version https://git-lfs"))
}
