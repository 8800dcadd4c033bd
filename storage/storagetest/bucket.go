// Package storagetest helps to test code that uses storage: a bucket in memory, a store
// that fails on request, and the suite that every Store passes.
package storagetest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/requant-project/requant/storage"
)

// Bucket keeps objects in memory and behaves as S3 does: it has no folders, and moves one object at a time.
type Bucket struct {
	// URL is the bucket's root, under a scheme of its own.
	URL string
	// OnRead, if set, sees each range request and may fail it.
	OnRead func(path string, length int) error

	mutex   sync.Mutex
	objects map[string][]byte
}

// NewBucket registers an empty bucket.
func NewBucket() *Bucket {
	scheme := "mem" + storage.UniqueName()
	bucket := &Bucket{URL: scheme + "://bucket", objects: map[string][]byte{}}
	storage.Register(scheme, func() (storage.Remote, error) { return bucket, nil })
	return bucket
}

// Put stores an object.
func (b *Bucket) Put(url string, data []byte) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.objects[url] = data
}

func (b *Bucket) get(url string) ([]byte, error) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if data, found := b.objects[url]; found {
		return data, nil
	}
	return nil, &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
}

// Keys lists the URLs of the objects at or under url, in order.
func (b *Bucket) Keys(url string) []string {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	keys := slices.Sorted(maps.Keys(b.objects))
	return slices.DeleteFunc(keys, func(key string) bool { return !storage.Within(key, url) })
}

// stamp stands in for an ETag. An object is never changed in place, so its address tells large ones apart.
func stamp(data []byte) string {
	if len(data) > 1<<16 {
		return fmt.Sprintf("%p", data)
	}
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

// Open implements storage.Store.
func (b *Bucket) Open(_ context.Context, url string) (io.ReadCloser, error) {
	data, err := b.get(url)
	return io.NopCloser(bytes.NewReader(data)), err
}

// ReadAt implements storage.Remote.
func (b *Bucket) ReadAt(_ context.Context, url, want string, dst []byte, offset int64) error {
	data, err := b.get(url)
	if err == nil && stamp(data) != want {
		err = storage.ErrChanged
	}
	if err == nil && b.OnRead != nil {
		err = b.OnRead(url, len(dst))
	}
	if err == nil {
		copy(dst, data[offset:])
	}
	return err
}

// Stat implements storage.Store.
func (b *Bucket) Stat(_ context.Context, url string) (storage.Entry, error) {
	data, err := b.get(url)
	if err != nil && (len(b.Keys(url)) > 0 || url == b.URL) {
		return storage.Entry{Name: path.Base(url), IsDir: true}, nil
	}
	if err != nil {
		return storage.Entry{}, err
	}
	return storage.Entry{Name: path.Base(url), Size: int64(len(data)), Stamp: stamp(data)}, nil
}

// List implements storage.Store.
func (b *Bucket) List(ctx context.Context, dir string) (entries []storage.Entry, _ error) {
	for _, key := range b.Keys(dir) {
		name, _, _ := strings.Cut(strings.TrimPrefix(key, dir+"/"), "/")
		if entry, err := b.Stat(ctx, storage.Join(dir, name)); err == nil && !slices.Contains(entries, entry) {
			entries = append(entries, entry)
		}
	}
	return entries, nil
}

// Swap implements storage.Swapper.
func (b *Bucket) Swap(_ context.Context, url, want string, data []byte) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if old, found := b.objects[url]; found != (want != "") || found && stamp(old) != want {
		return storage.ErrChanged
	}
	b.objects[url] = data
	return nil
}

// Move implements storage.Store.
func (b *Bucket) Move(ctx context.Context, from, to string) error {
	if _, err := b.Stat(ctx, from); err != nil {
		return err
	}
	for _, key := range b.Keys(from) {
		data, _ := b.get(key)
		b.Put(to+strings.TrimPrefix(key, from), data)
	}
	return b.RemoveAll(ctx, from)
}

// Remove implements storage.Store.
func (b *Bucket) Remove(_ context.Context, url string) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	delete(b.objects, url)
	return nil
}

// RemoveAll implements storage.Store.
func (b *Bucket) RemoveAll(_ context.Context, url string) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	maps.DeleteFunc(b.objects, func(key string, _ []byte) bool { return storage.Within(key, url) })
	return nil
}

// MakeDir implements storage.Store.
func (*Bucket) MakeDir(context.Context, string) error { return nil }

// Room implements storage.Store.
func (*Bucket) Room(context.Context, string) (int64, error) { return storage.Unlimited, nil }

// Create implements storage.Store.
func (b *Bucket) Create(_ context.Context, url string, size int64) (storage.File, error) {
	return &object{bucket: b, url: url, data: make([]byte, size)}, nil
}

type object struct {
	bucket           *Bucket
	url              string
	data             []byte
	finished, synced bool
}

func (o *object) WriteAt(data []byte, offset int64) (int, error) {
	return copy(o.data[offset:], data), nil
}

func (o *object) Finish() error {
	o.bucket.Put(o.url, o.data)
	o.finished = true
	return nil
}

func (o *object) Sync() error {
	o.synced = true
	return nil
}

func (o *object) Close() error {
	if o.finished && !o.synced {
		return o.bucket.RemoveAll(context.Background(), o.url)
	}
	return nil
}
