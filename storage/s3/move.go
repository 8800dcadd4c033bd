package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/storage"
)

// Move implements storage.Store by a copy on the server and a deletion. A folder moves object by object.
func (s *Store) Move(ctx context.Context, from, to string) error {
	entry, err := s.Stat(ctx, from)
	if err != nil {
		return err
	}
	if !entry.IsDir {
		return s.moveObject(ctx, from, to, entry)
	}
	return s.forEachObject(ctx, from, func(ctx context.Context, below storage.Entry) error {
		if below.Name == "" || strings.HasSuffix(below.Name, "/") {
			return s.Remove(ctx, storage.Join(from, below.Name))
		}
		return s.moveObject(ctx, storage.Join(from, below.Name), storage.Join(to, below.Name), below)
	})
}

func (s *Store) forEachObject(ctx context.Context, dir string, do func(context.Context, storage.Entry) error) error {
	entries, err := s.list(ctx, dir, nil)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for _, entry := range entries {
		group.Go(func() error { return do(ctx, entry) })
	}
	return group.Wait()
}

// moveObject copies only the version that entry describes.
func (s *Store) moveObject(ctx context.Context, from, to string, entry storage.Entry) (err error) {
	// Not every server has each kind of copy: Google Cloud Storage cannot copy in parts.
	methods := []func(ctx context.Context, from, to string, entry storage.Entry) error{
		s.copyInParts, s.copyWhole, s.copyThroughWorker,
	}
	if entry.Size <= s.copyPartSize {
		methods = methods[1:]
	}
	for _, method := range methods {
		if err = method(ctx, from, to, entry); !isUnsupported(err) {
			break
		}
	}
	if err != nil {
		return err
	}
	if copied, err := s.Stat(ctx, to); err != nil {
		return err
	} else if copied.Size != entry.Size {
		err := fmt.Errorf("%s has %d bytes, and the original %d", to, copied.Size, entry.Size)
		return errors.Join(err, s.Remove(ctx, to))
	}
	return s.Remove(ctx, from)
}

func copySource(from string) *string {
	return new(strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(strings.TrimPrefix(from, scheme))))
}

func (s *Store) copyWhole(ctx context.Context, from, to string, entry storage.Entry) error {
	bucket, key := split(to)
	request := &s3.CopyObjectInput{Bucket: bucket, Key: key, CopySource: copySource(from), CopySourceIfMatch: &entry.Stamp}
	_, err := call(ctx, s, to, s.client.CopyObject, request)
	return err
}

func (s *Store) copyThroughWorker(ctx context.Context, from, to string, entry storage.Entry) error {
	object, err := s.get(ctx, from, s3.GetObjectInput{IfMatch: &entry.Stamp})
	if err != nil {
		return err
	}
	defer object.Body.Close()
	return storage.Write(ctx, s, to, object.Body, entry.Size)
}

func (s *Store) copyInParts(ctx context.Context, from, to string, entry storage.Entry) error {
	m, err := s.beginMultipart(ctx, to, int((entry.Size-1)/s.copyPartSize+1))
	if err != nil {
		return err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for index := range m.parts {
		group.Go(func() error {
			first := int64(index) * s.copyPartSize
			request := &s3.UploadPartCopyInput{
				Bucket: m.bucket, Key: m.key, UploadId: m.id, PartNumber: partNumber(index),
				CopySource: copySource(from), CopySourceIfMatch: &entry.Stamp,
				CopySourceRange: new(fmt.Sprintf("bytes=%d-%d", first, min(first+s.copyPartSize, entry.Size)-1)),
			}
			copied, err := call(groupCtx, s, to, s.client.UploadPartCopy, request)
			if ignoredTheSource(copied, err) {
				return reply{status: http.StatusNotImplemented, code: "NotImplemented"}
			}
			if err != nil {
				return err
			}
			m.parts[index] = types.CompletedPart{PartNumber: partNumber(index), ETag: copied.CopyPartResult.ETag}
			return nil
		})
	}
	if err = group.Wait(); err == nil {
		err = m.complete(ctx)
	}
	if err != nil {
		return errors.Join(err, m.abort(ctx))
	}
	return nil
}

// ignoredTheSource reports whether a server took the copy of a part for the upload of an empty one.
// It then answers 200 without a result, which the SDK may or may not turn into an error.
func ignoredTheSource(copied *s3.UploadPartCopyOutput, err error) bool {
	if err == nil {
		return copied.CopyPartResult == nil || copied.CopyPartResult.ETag == nil
	}
	response, wasAnswered := errors.AsType[*awshttp.ResponseError](err)
	return wasAnswered && response.HTTPStatusCode() == http.StatusOK
}

// RemoveAll implements storage.Store. It also frees the uploads that killed workers left under a folder.
func (s *Store) RemoveAll(ctx context.Context, path string) error {
	var freeing sync.WaitGroup
	freeing.Go(func() { s.abortUploads(ctx, path) })
	err := s.forEachObject(ctx, path, func(ctx context.Context, below storage.Entry) error {
		return s.Remove(ctx, storage.Join(path, below.Name))
	})
	freeing.Wait()
	if err != nil {
		return err
	}
	return s.Remove(ctx, path)
}

// abortUploads aborts the unfinished uploads under a folder, and ignores errors. Listing uploads
// takes a permission of its own; without it, a lifecycle rule has to free them.
func (s *Store) abortUploads(ctx context.Context, dir string) {
	bucket, keys := prefix(dir)
	route, _, err := s.route(ctx, dir)
	if err != nil {
		return
	}
	// This goes around send, which would renew the credentials after each denial.
	request := &s3.ListMultipartUploadsInput{Bucket: bucket, Prefix: keys}
	unfinished, err := s.client.ListMultipartUploads(ctx, request, route)
	if err != nil {
		return
	}
	for _, left := range unfinished.Uploads {
		if strings.HasPrefix(aws.ToString(left.Key), *keys) {
			_ = (&multipart{store: s, url: dir, bucket: bucket, key: left.Key, id: left.UploadId}).abort(ctx)
		}
	}
}

// Remove implements storage.Store.
func (s *Store) Remove(ctx context.Context, url string) error {
	bucket, key := split(url)
	_, err := call(ctx, s, url, s.client.DeleteObject, &s3.DeleteObjectInput{Bucket: bucket, Key: key})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
