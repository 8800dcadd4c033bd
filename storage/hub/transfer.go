package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/requant-project/requant/job"
)

const (
	lockPoll        = 100 * time.Millisecond
	copyBufferBytes = 1 << 20
)

// transfer is the download of one file.
type transfer struct {
	client  *Client
	file    remoteFile
	address string
	onSize  func(held int64)

	partial *os.File
	digest  hash.Hash // of the bytes in partial
	held    int64
}

// into makes link point at the file's blob, which it downloads unless the cache has it.
func (t *transfer) into(ctx context.Context, cache cache, link string) error {
	blob, lockPath := cache.blob(t.file.digest()), cache.lock(t.file.digest())
	if err := errors.Join(ctx.Err(), os.MkdirAll(filepath.Dir(blob), 0o777), os.MkdirAll(filepath.Dir(lockPath), 0o777)); err != nil {
		return err
	}
	lock := flock.New(lockPath, flock.SetPermissions(0o664))
	defer lock.Close()
	if err := t.acquire(ctx, lock); err != nil {
		return err
	}
	if !hasSize(blob, t.file.Size) {
		if err := t.fetch(ctx, blob); err != nil {
			return err
		}
	}
	t.onSize(t.file.Size)
	target, err := filepath.Rel(filepath.Dir(link), blob)
	if err != nil {
		return err
	}
	return replace(link, func(temporary string) error { return os.Symlink(target, temporary) })
}

// acquire waits for another process's download of the same blob, and shows that it is still alive meanwhile.
func (t *transfer) acquire(ctx context.Context, lock *flock.Flock) error {
	for {
		if locked, err := lock.TryLock(); locked || err != nil {
			return err
		}
		t.onSize(0)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(lockPoll):
		}
	}
}

func (t *transfer) fetch(ctx context.Context, blob string) (err error) {
	if t.partial, err = os.OpenFile(blob+incompleteSuffix, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666); err != nil {
		return err
	}
	defer t.partial.Close()
	t.resetDigest()
	if err := t.absorb(ctx, io.Discard, t.partial); err != nil {
		return err
	}
	// A first mismatch may be due to damaged bytes from an earlier run or from the network.
	for range 2 {
		if err := t.fetchRest(ctx); err != nil {
			return err
		}
		if t.held == t.file.Size && hex.EncodeToString(t.digest.Sum(nil)) == t.file.digest() {
			if err := t.partial.Sync(); err != nil {
				return err
			}
			return os.Rename(t.partial.Name(), blob)
		}
		if err := t.restart(); err != nil {
			return err
		}
	}
	return errors.Join(job.Refuse("the download does not match the Hub's checksum %s, twice in a row", t.file.digest()), os.Remove(t.partial.Name()))
}

func (t *transfer) fetchRest(ctx context.Context) error {
	furthest := t.held
	return t.client.retry(ctx, maxAttempts, func() (gained bool, err error) {
		if t.held >= t.file.Size {
			return false, nil
		}
		rest := ""
		if t.held > 0 {
			rest = fmt.Sprintf("%d-", t.held)
		}
		err = t.client.get(ctx, t.address, rest, func(response *http.Response, body io.Reader) error {
			if response.StatusCode == http.StatusOK { // the server sends the whole file, whatever was asked
				if err := t.restart(); err != nil {
					return err
				}
			} else if !strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", t.held)) {
				return errors.Join(errors.New("the server sent another range than the one asked for"), t.restart())
			}
			// One byte too many is enough to fail the check, and an endless reply cannot fill the disk.
			return t.absorb(ctx, t.partial, io.LimitReader(body, t.file.Size-t.held+1))
		})
		if err == nil && t.held < t.file.Size {
			err = fmt.Errorf("the download ended after %d of %d bytes", t.held, t.file.Size)
		}
		gained, furthest = t.held > furthest, max(furthest, t.held)
		return gained, err
	})
}

// absorb copies source to destination, and adds exactly the bytes that were written to the digest.
func (t *transfer) absorb(ctx context.Context, destination io.Writer, source io.Reader) error {
	buffer := make([]byte, min(copyBufferBytes, t.file.Size)+1)
	for ctx.Err() == nil {
		read, readErr := source.Read(buffer)
		written, writeErr := destination.Write(buffer[:read])
		t.digest.Write(buffer[:written])
		t.held += int64(written)
		t.onSize(min(t.held, t.file.Size))
		if errors.Is(readErr, io.EOF) {
			return writeErr
		}
		if err := errors.Join(readErr, writeErr); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (t *transfer) restart() error {
	t.resetDigest()
	return t.partial.Truncate(0)
}

// resetDigest starts the hash that the Hub knows the file by: SHA-256 for large files, else git's.
func (t *transfer) resetDigest() {
	t.held, t.digest = 0, sha256.New()
	if sha1Digest.MatchString(t.file.digest()) {
		t.digest = sha1.New()
		fmt.Fprintf(t.digest, "blob %d\x00", t.file.Size)
	}
}

// meter sums the progress of parallel transfers.
type meter struct {
	mutex       sync.Mutex
	report      func(done, total int64)
	held        map[string]int64
	done, total int64
}

func (m *meter) set(path string, held int64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.done += held - m.held[path]
	m.held[path] = held
	if m.report != nil {
		m.report(m.done, m.total)
	}
}
