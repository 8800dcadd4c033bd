// Package inputfile opens the files that users supply. It tells their mistakes, which no retry mends,
// from passing I/O faults.
package inputfile

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// Classify words a file system error about path, as a refusal if the path itself is at fault.
func Classify(path string, err error) error {
	if storage.IsURL(path) && !errors.Is(err, fs.ErrNotExist) {
		return err // a store has named the path, and told the two kinds apart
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
	for _, lasting := range []error{fs.ErrNotExist, fs.ErrPermission, syscall.ELOOP, syscall.ENOTDIR, syscall.ENAMETOOLONG, syscall.EINVAL} {
		if errors.Is(err, lasting) {
			return job.Refuse("%s: %w", path, err)
		}
	}
	return fmt.Errorf("%s: %w", path, err)
}

// Open opens a regular file for reading. It looks first, because opening a named pipe would block.
func Open(path string) (*os.File, fs.FileInfo, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, nil, Classify(path, err)
	case info.IsDir():
		return nil, nil, job.Refuse("%s: a folder, not a file", path)
	case !info.Mode().IsRegular():
		return nil, nil, job.Refuse("%s: a pipe, socket or device, not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, Classify(path, err)
	}
	return file, info, nil
}

// File is an open local or remote file.
type File struct {
	*io.SectionReader
	io.Closer
}

// OpenAny is Open for a path or a URL. Cancelling ctx ends every read of a remote file.
func OpenAny(ctx context.Context, path string) (File, error) {
	if storage.IsURL(path) {
		remote, err := storage.OpenRemote(ctx, path)
		if err != nil {
			return File{}, Classify(path, err)
		}
		return File{io.NewSectionReader(faultMarker{remote}, 0, remote.Size), io.NopCloser(nil)}, nil
	}
	file, info, err := Open(path)
	if err != nil {
		return File{}, err
	}
	return File{io.NewSectionReader(file, 0, info.Size()), file}, nil
}

// Local returns the file if it is on a local disk, and otherwise nil.
func (f File) Local() *os.File {
	local, _ := f.Closer.(*os.File)
	return local
}

// Stream reads the file from its start, in steps of a size that suits a remote one, where each is a request.
func (f File) Stream() *bufio.Reader {
	step := int64(1 << 20)
	if f.Local() != nil {
		step = 64 << 10
	}
	return bufio.NewReaderSize(io.NewSectionReader(f, 0, f.Size()), int(step))
}

// remoteFault is a failed request.
type remoteFault struct{ error }

func (f remoteFault) Unwrap() error { return f.error }

type faultMarker struct{ source io.ReaderAt }

func (m faultMarker) ReadAt(buffer []byte, offset int64) (int, error) {
	read, err := m.source.ReadAt(buffer, offset)
	if err != nil && err != io.EOF {
		err = remoteFault{err}
	}
	return read, err
}

// IsFault reports whether an error from reading a File is the disk's or the network's, and so says nothing about the content.
func IsFault(err error) bool {
	_, isLocal := errors.AsType[*fs.PathError](err)
	_, isRemote := errors.AsType[remoteFault](err)
	return isLocal || isRemote
}

// Text removes a byte order mark from source, and decodes UTF-16 where the mark announces it.
// Other bytes pass unchanged, so the caller can still refuse invalid UTF-8.
func Text(source io.Reader) io.Reader {
	return transform.NewReader(source, unicode.BOMOverride(transform.Nop))
}

// ReadText reads a whole text file of at most limit bytes through Text.
func ReadText(ctx context.Context, path string, limit int64) ([]byte, error) {
	file, err := OpenAny(ctx, path)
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
	if len(text) > 0 && text[0] >= utf8.RuneSelf { // only then can there be a mark, and large files are spared a copy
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
