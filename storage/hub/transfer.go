package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/requant-project/requant/job"
)

const (
	lockPoll        = 100 * time.Millisecond
	copyBufferBytes = 1 << 20
	// defaultRangeBytes is well below the 50 GB over which the Hub's file servers refuse a request.
	defaultRangeBytes = 8 << 30
)

// transfer is the download of one file.
type transfer struct {
	client  *Client
	file    remoteFile
	address string
	onSize  func(held int64)
	// hasReceived is set once any file of the download has been served.
	hasReceived *atomic.Bool

	partial partial
	digest  hash.Hash // of the bytes in partial
	held    int64
}

// downloadAndLink makes link point at the file's blob, which it downloads unless the cache has it.
func (t *transfer) downloadAndLink(ctx context.Context, cache cache, link string) error {
	blob, lockPath := cache.blob(t.file.digest()), cache.lock(t.file.digest())
	for _, path := range []string{blob, lockPath, link} {
		if err := cmp.Or(ctx.Err(), os.MkdirAll(filepath.Dir(path), 0o777)); err != nil {
			return err
		}
	}
	lock := flock.New(lockPath, flock.SetPermissions(0o664))
	defer lock.Close()
	if err := t.acquire(ctx, lock); err != nil {
		return err
	}
	if !hasSize(blob, t.file.Size) {
		// Where locks do nothing, another download may finish first and delete this one's partial file.
		if err := t.fetch(ctx, blob); err != nil && !hasSize(blob, t.file.Size) {
			return err
		}
	}
	t.onSize(t.file.Size)
	target, err := filepath.Rel(filepath.Dir(link), blob)
	if err != nil {
		return err
	}
	if current, _ := os.Readlink(link); current != target {
		os.Remove(link) // a damaged copy may be in its place
	}
	if err := os.Symlink(target, link); err != nil && !hasSize(link, t.file.Size) {
		return err
	}
	return nil
}

// acquire waits for another process's download of the same blob, and keeps reporting progress meanwhile.
func (t *transfer) acquire(ctx context.Context, lock *flock.Flock) error {
	for hasWaited := false; ; hasWaited = true {
		locked, err := lock.TryLock()
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.ENOLCK) {
			return nil // the lock only saves a second download
		}
		if locked || err != nil {
			return err
		}
		if !hasWaited {
			job.ReportWait(ctx, "another process is downloading the same file")
			defer job.ReportWait(ctx, "")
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
	if t.partial, err = openPartial(ctx, blob); err != nil {
		return err
	}
	defer t.partial.pause()
	t.resetDigest()
	if err := t.copyAndHash(ctx, io.Discard, io.NewSectionReader(t.partial, 0, math.MaxInt64)); err != nil {
		return err
	}
	// A first mismatch may be due to damaged bytes from an earlier run or from the network.
	for range 2 {
		if err := t.fetchRest(ctx); err != nil {
			return err
		}
		if t.held == t.file.Size && hex.EncodeToString(t.digest.Sum(nil)) == t.file.digest() {
			return t.partial.finish()
		}
		if err := t.restart(); err != nil {
			return err
		}
	}
	return job.Refuse("the download does not match the Hub's checksum %s, twice in a row", t.file.digest())
}

func (t *transfer) fetchRest(ctx context.Context) error {
	furthest := t.held
	return t.client.retry(ctx, maxAttempts, func() (progressed bool, err error) {
		for err == nil && t.held < t.file.Size {
			err = t.fetchRange(ctx)
		}
		progressed = t.held > furthest
		furthest = max(furthest, t.held)
		return progressed, err
	})
}

// fetchRange makes one request, for the bytes that follow those held.
func (t *transfer) fetchRange(ctx context.Context) error {
	end, byteRange := t.file.Size, ""
	if limit := cmp.Or(t.client.rangeBytes, defaultRangeBytes); t.file.Size > limit {
		end = min(t.held+limit, t.file.Size)
		byteRange = fmt.Sprintf("%d-%d", t.held, end-1)
	} else if t.held > 0 {
		byteRange = fmt.Sprintf("%d-", t.held)
	}
	err := t.client.get(ctx, t.address, byteRange, func(response *http.Response) error {
		t.hasReceived.Store(true)
		if response.StatusCode == http.StatusOK { // the server sends the whole file, whatever was asked
			end = t.file.Size
			if err := t.restart(); err != nil {
				return err
			}
		} else if !strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", t.held)) {
			return errors.Join(errors.New("the server sent another range than the one asked for"), t.restart())
		}
		// One byte too many is enough to fail the check, and an endless reply cannot fill the disk.
		return t.copyAndHash(ctx, t.partial, io.LimitReader(response.Body, t.file.Size-t.held+1))
	})
	if err == nil && t.held < end {
		return fmt.Errorf("the download ended after %d of %d bytes", t.held, t.file.Size)
	}
	return err
}

// copyAndHash copies source to destination, and adds exactly the bytes that were written to the digest.
func (t *transfer) copyAndHash(ctx context.Context, destination io.Writer, source io.Reader) error {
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
