package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/storage"
)

// copyPartSize is the most that one request copies. S3 refuses 5 GB, and is quicker in parallel.
const copyPartSize = 256 << 20

// Move implements storage.Store by a copy on the server and a deletion. A folder moves object by object.
func (s *Store) Move(ctx context.Context, from, to string) error {
	entry, err := s.Stat(ctx, from)
	if err != nil {
		return err
	}
	if !entry.IsDir {
		return s.moveObject(ctx, from, to, entry)
	}
	return s.eachBelow(ctx, from, func(ctx context.Context, below storage.Entry) error {
		if below.Name == "" || strings.HasSuffix(below.Name, "/") {
			return s.remove(ctx, storage.Join(from, below.Name))
		}
		return s.moveObject(ctx, storage.Join(from, below.Name), storage.Join(to, below.Name), below)
	})
}

func (s *Store) eachBelow(ctx context.Context, dir string, do func(context.Context, storage.Entry) error) error {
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
	source := new(strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(strings.TrimPrefix(from, scheme))))
	if entry.Size > copyPartSize {
		err = s.copyInParts(ctx, source, to, entry)
	} else {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		bucket, key := split(to)
		_, err = s.client.CopyObject(ctx, &s3.CopyObjectInput{Bucket: bucket, Key: key, CopySource: source, CopySourceIfMatch: &entry.Stamp})
		err = explain(from, err)
	}
	if err != nil {
		return err
	}
	if copied, err := s.Stat(ctx, to); err != nil {
		return err
	} else if copied.Size != entry.Size {
		return errors.Join(fmt.Errorf("%s has %d bytes, and the original %d", to, copied.Size, entry.Size), s.remove(ctx, to))
	}
	return s.remove(ctx, from)
}

func (s *Store) copyInParts(ctx context.Context, source *string, to string, entry storage.Entry) error {
	m, err := s.beginMultipart(ctx, to, int((entry.Size-1)/copyPartSize+1))
	if err != nil {
		return err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for index := range m.parts {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(groupCtx, requestTimeout)
			defer cancel()
			first := int64(index) * copyPartSize
			copied, err := s.client.UploadPartCopy(ctx, &s3.UploadPartCopyInput{
				Bucket: m.bucket, Key: m.key, UploadId: m.id, PartNumber: partNumber(index), CopySource: source, CopySourceIfMatch: &entry.Stamp,
				CopySourceRange: new(fmt.Sprintf("bytes=%d-%d", first, min(first+copyPartSize, entry.Size)-1)),
			})
			if err == nil {
				m.parts[index] = types.CompletedPart{PartNumber: partNumber(index), ETag: copied.CopyPartResult.ETag}
			}
			return explain(to, err)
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

// RemoveAll implements storage.Store. It also frees the uploads that killed workers left under a folder.
func (s *Store) RemoveAll(ctx context.Context, path string) error {
	var freeing sync.WaitGroup
	freeing.Go(func() { s.abortUploads(ctx, path) })
	err := s.eachBelow(ctx, path, func(ctx context.Context, below storage.Entry) error {
		return s.remove(ctx, storage.Join(path, below.Name))
	})
	if freeing.Wait(); err != nil {
		return err
	}
	return s.remove(ctx, path)
}

// abortUploads does what it can. Listing uploads takes a permission of its own; without it, a lifecycle rule has to free them.
func (s *Store) abortUploads(ctx context.Context, dir string) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	bucket, keys := prefix(dir)
	unfinished, err := s.client.ListMultipartUploads(ctx, &s3.ListMultipartUploadsInput{Bucket: bucket, Prefix: keys})
	if err != nil {
		return
	}
	for _, left := range unfinished.Uploads {
		if strings.HasPrefix(aws.ToString(left.Key), *keys) {
			_ = (&multipart{store: s, url: dir, bucket: bucket, key: left.Key, id: left.UploadId}).abort(ctx)
		}
	}
}

func (s *Store) remove(ctx context.Context, url string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	bucket, key := split(url)
	_, err := s.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: bucket, Key: key})
	if err = explain(url, err); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
