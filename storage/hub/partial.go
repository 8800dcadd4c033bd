package hub

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/requant-project/requant/storage"
)

// On some shared file systems flock succeeds for every caller, so a lock cannot make it safe to share a
// partial file. Each download writes a file of its own, and takes over another only by renaming or copying it.
const (
	incompleteSuffix = ".incomplete"
	// pausedSuffix marks a partial file that its download has closed, so that the next may take it.
	pausedSuffix = ".requant" + incompleteSuffix
	// abandonedAfter is longer than a live download ever leaves its file unchanged.
	abandonedAfter = maxAttempts*maxWait + time.Minute
)

// partial is the file that one download of a blob writes.
type partial struct {
	*os.File
	blob string
}

// openPartial starts a partial file with as much of the blob as earlier downloads left.
func openPartial(ctx context.Context, blob string) (partial, error) {
	path := blob + ".requant-" + storage.UniqueName() + incompleteSuffix
	largest := largestPartial(blob)
	if isAbandoned(largest) {
		_ = os.Rename(largest, path) // if another download was quicker, this one starts from nothing
		largest = ""
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return partial{}, err
	}
	// The owner of any other file may have been killed, or may still be writing it.
	if largest != "" {
		copyPrefix(ctx, file, largest)
	}
	for _, leftover := range leftovers(blob) {
		if leftover != path && isAbandoned(leftover) {
			os.Remove(leftover)
		}
	}
	return partial{file, blob}, nil
}

// leftovers lists the partial files of a blob that may still be in use: requant's, and the one that older tools share.
func leftovers(blob string) []string {
	dir, digest := filepath.Split(blob)
	paths, _ := fs.Glob(os.DirFS(filepath.Clean(dir)), digest+".requant-*"+incompleteSuffix) // the pattern is valid
	for i, name := range paths {
		paths[i] = dir + name
	}
	return append(paths, blob+incompleteSuffix)
}

func sizeOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}

func isAbandoned(path string) bool {
	info, err := os.Stat(path)
	return err == nil && (strings.HasSuffix(path, pausedSuffix) || time.Since(info.ModTime()) > abandonedAfter)
}

// reusableBytes is how much of a blob a download can take over without a copy.
func reusableBytes(blob string) int64 {
	if largest := largestPartial(blob); isAbandoned(largest) {
		return sizeOf(largest)
	}
	return 0
}

// largestPartial returns "" if no partial file holds anything. Of equal ones it prefers the paused one.
func largestPartial(blob string) (largest string) {
	var most int64 = 1
	for _, path := range append(leftovers(blob), blob+pausedSuffix) {
		if size := sizeOf(path); size >= most {
			largest, most = path, size
		}
	}
	return largest
}

// copyPrefix copies as much of a file as it can. Whatever is missing is downloaded.
func copyPrefix(ctx context.Context, destination *os.File, path string) {
	source, err := os.Open(path)
	if err != nil {
		return
	}
	defer source.Close()
	for err == nil && ctx.Err() == nil {
		_, err = io.CopyN(destination, source, 64<<20)
	}
}

// finish makes the file the blob, and deletes the other partial files.
func (p partial) finish() error {
	syncErr := p.Sync()
	if err := errors.Join(syncErr, p.Close()); err != nil {
		return err
	}
	if err := os.Rename(p.Name(), p.blob); err != nil {
		return err
	}
	for _, leftover := range append(leftovers(p.blob), p.blob+pausedSuffix) {
		os.Remove(leftover)
	}
	return nil
}

// pause leaves an unfinished file for the next download. It does nothing after finish.
func (p partial) pause() {
	p.Close()
	if sizeOf(p.Name()) <= sizeOf(p.blob+pausedSuffix) {
		os.Remove(p.Name())
		return
	}
	_ = os.Rename(p.Name(), p.blob+pausedSuffix) // under its own name it would be copied instead
}
