package s3

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/storage"
)

const (
	minPartSize = 8 << 20
	maxParts    = 10_000
)

func (s *Store) put(ctx context.Context, url string, data []byte, options ...option) error {
	bucket, key := split(url)
	_, err := send(ctx, s, url, func(route option) (*s3.PutObjectOutput, error) {
		request := &s3.PutObjectInput{Bucket: bucket, Key: key, Body: bytes.NewReader(data)}
		return s.client.PutObject(ctx, request, append(options, route)...)
	})
	return err
}

// multipart is an upload in parts, from memory or from another object.
type multipart struct {
	store       *Store
	url         string
	bucket, key *string
	id          *string
	parts       []types.CompletedPart
}

func (s *Store) beginMultipart(ctx context.Context, url string, parts int) (*multipart, error) {
	m := &multipart{store: s, url: url, parts: make([]types.CompletedPart, parts)}
	m.bucket, m.key = split(url)
	request := &s3.CreateMultipartUploadInput{Bucket: m.bucket, Key: m.key}
	begun, err := call(ctx, s, url, s.client.CreateMultipartUpload, request)
	if err != nil {
		return nil, err
	}
	m.id = begun.UploadId
	return m, nil
}

func partNumber(index int) *int32 { return new(int32(index + 1)) }

func (m *multipart) complete(ctx context.Context) error {
	_, err := call(ctx, m.store, m.url, m.store.client.CompleteMultipartUpload, &s3.CompleteMultipartUploadInput{
		Bucket: m.bucket, Key: m.key, UploadId: m.id, MultipartUpload: &types.CompletedMultipartUpload{Parts: m.parts},
	})
	return err
}

// abort frees the parts, which are billed until then. It runs even for a cancelled job.
func (m *multipart) abort(ctx context.Context) error {
	ctx, cancel := storage.CleanupContext(ctx)
	defer cancel()
	request := &s3.AbortMultipartUploadInput{Bucket: m.bucket, Key: m.key, UploadId: m.id}
	_, err := call(ctx, m.store, m.url, m.store.client.AbortMultipartUpload, request)
	return err
}

// upload sends each part of a file as soon as all of it has been written, and so holds only a few.
type upload struct {
	ctx            context.Context
	store          *Store
	url            string
	size, partSize int64
	// multipart is nil for a file of one part.
	multipart *multipart

	mutex   sync.Mutex
	filling map[int]*part
	written int64

	sending          *errgroup.Group
	sendingCtx       context.Context
	finished, synced bool
}

type part struct {
	data   []byte
	filled int
}

// Create implements storage.Store.
func (s *Store) Create(ctx context.Context, url string, size int64) (storage.File, error) {
	partSize := max(minPartSize, size/maxParts+1)
	u := &upload{ctx: ctx, store: s, url: url, size: size, partSize: partSize, filling: map[int]*part{}}
	u.sending, u.sendingCtx = errgroup.WithContext(ctx)
	u.sending.SetLimit(parallelRequests / 2)
	var err error
	if size > u.partSize {
		u.multipart, err = s.beginMultipart(ctx, url, int((size-1)/u.partSize+1))
	}
	return u, err
}

func (u *upload) WriteAt(data []byte, offset int64) (int, error) {
	if offset < 0 || offset+int64(len(data)) > u.size {
		return 0, fmt.Errorf("%s: a write at %d passes the file's size, %d", u.url, offset, u.size)
	}
	for rest := data; len(rest) > 0; {
		index := int(offset / u.partSize)
		n, full := u.fill(index, rest, int(offset%u.partSize))
		if full != nil {
			u.sending.Go(func() error { return u.sendPart(index, full) })
		}
		rest, offset = rest[n:], offset+int64(n)
	}
	return len(data), context.Cause(u.sendingCtx)
}

// fill copies what fits into a part, and returns the part's bytes if it is ready to be sent.
func (u *upload) fill(index int, data []byte, at int) (n int, full []byte) {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	p := u.filling[index]
	if p == nil {
		p = &part{data: make([]byte, min(u.partSize, u.size-int64(index)*u.partSize))}
		u.filling[index] = p
	}
	n = copy(p.data[at:], data)
	u.written += int64(n)
	p.filled += n
	if p.filled < len(p.data) || u.multipart == nil {
		return n, nil
	}
	delete(u.filling, index)
	return n, p.data
}

func (u *upload) sendPart(index int, data []byte) error {
	m := u.multipart
	sent, err := send(u.sendingCtx, u.store, u.url, func(route option) (*s3.UploadPartOutput, error) {
		return u.store.client.UploadPart(u.sendingCtx, &s3.UploadPartInput{
			Bucket: m.bucket, Key: m.key, UploadId: m.id, PartNumber: partNumber(index), Body: bytes.NewReader(data),
		}, route)
	})
	if err == nil {
		m.parts[index] = types.CompletedPart{PartNumber: partNumber(index), ETag: sent.ETag}
	}
	return err
}

func (u *upload) Finish() error {
	err := u.sending.Wait()
	switch {
	case err != nil:
	case u.written != u.size:
		err = fmt.Errorf("%s: %d of its %d bytes were written", u.url, u.written, u.size)
	case u.multipart != nil:
		err = u.multipart.complete(u.ctx)
	default:
		var data []byte
		if only := u.filling[0]; only != nil {
			data = only.data
		}
		err = u.store.put(u.ctx, u.url, data)
	}
	u.finished = err == nil
	return err
}

// Sync has nothing to wait for: an object is durable once it can be read.
func (u *upload) Sync() error {
	u.synced = u.finished
	return nil
}

func (u *upload) Close() error {
	_ = u.sending.Wait() // Finish or WriteAt has reported it
	switch {
	case u.finished && !u.synced:
		ctx, cancel := storage.CleanupContext(u.ctx)
		defer cancel()
		return u.store.Remove(ctx, u.url)
	case !u.finished && u.multipart != nil:
		return u.multipart.abort(u.ctx)
	}
	return nil
}
