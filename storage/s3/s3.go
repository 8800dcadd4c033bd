// Package s3 serves s3:// URLs, on AWS or any server that speaks its protocol. Importing
// it registers the scheme. Credentials, region and endpoint come from AWS's usual
// variables and files, and appear in no error.
package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/requant-project/requant/storage"
)

const (
	scheme = "s3://"
	// parallelRequests is how many requests one operation has in flight.
	parallelRequests = 8
)

func init() {
	storage.Register("s3", func() (storage.Remote, error) { return FromEnvironment(context.Background()) })
}

func split(url string) (bucket, key *string) {
	b, k, _ := strings.Cut(strings.TrimPrefix(url, scheme), "/")
	return &b, &k
}

// prefix is what the keys in a folder start with.
func prefix(dir string) (bucket, keys *string) { return split(storage.Join(dir, "")) }

// Open implements storage.Store.
func (s *Store) Open(ctx context.Context, url string) (io.ReadCloser, error) {
	object, err := s.get(ctx, url, s3.GetObjectInput{})
	if err != nil {
		return nil, err
	}
	return object.Body, nil
}

func (s *Store) get(ctx context.Context, url string, request s3.GetObjectInput) (*s3.GetObjectOutput, error) {
	request.Bucket, request.Key = split(url)
	return call(ctx, s, url, s.client.GetObject, &request)
}

func (s *Store) head(ctx context.Context, url string) (*s3.HeadObjectOutput, error) {
	bucket, key := split(url)
	return call(ctx, s, url, s.client.HeadObject, &s3.HeadObjectInput{Bucket: bucket, Key: key})
}

// ReadAt implements storage.Remote.
func (s *Store) ReadAt(ctx context.Context, url, stamp string, dst []byte, offset int64) error {
	request := s3.GetObjectInput{IfMatch: &stamp, Range: new(fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(dst))-1))}
	// send retries a failed request, but not a body that breaks off, so that is retried here.
	for attempt := 1; ; attempt++ {
		object, err := s.get(ctx, url, request)
		if err != nil {
			return err
		}
		if length := aws.ToInt64(object.ContentLength); length != int64(len(dst)) {
			object.Body.Close()
			return fmt.Errorf("%s: the server sent %d bytes for a range of %d", url, length, len(dst))
		}
		_, err = io.ReadFull(object.Body, dst)
		object.Body.Close()
		if err == nil {
			return nil
		}
		if attempt == fewAttempts {
			return fmt.Errorf("%s: %w", url, err)
		}
	}
}

// Stat implements storage.Store.
func (s *Store) Stat(ctx context.Context, url string) (storage.Entry, error) {
	entry := storage.Entry{Name: path.Base(url)}
	if _, key := split(url); *key != "" {
		object, err := s.head(ctx, url)
		if err == nil {
			entry.Size, entry.Stamp = aws.ToInt64(object.ContentLength), aws.ToString(object.ETag)
			entry.Modified = aws.ToTime(object.LastModified)
			// Some servers answer for a folder as if it were an empty object.
			if entry.Size > 0 {
				return entry, nil
			}
		} else if !errors.Is(err, fs.ErrNotExist) {
			return entry, err
		}
	}
	var err error
	if entry.IsDir, err = s.isFolder(ctx, url); err == nil && !entry.IsDir && entry.Stamp == "" {
		err = &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
	}
	return entry, err
}

// isFolder reports whether a URL is a bucket, or has objects under it.
func (s *Store) isFolder(ctx context.Context, url string) (bool, error) {
	bucket, keys := prefix(url)
	request := &s3.ListObjectsV2Input{Bucket: bucket, Prefix: keys, MaxKeys: new(int32(1))}
	below, err := call(ctx, s, url, s.client.ListObjectsV2, request)
	return err == nil && (len(below.Contents) > 0 || *keys == ""), err
}

// List implements storage.Store.
func (s *Store) List(ctx context.Context, dir string) ([]storage.Entry, error) {
	return s.list(ctx, dir, new("/"))
}

// list names entries by their keys below dir. Without a delimiter they are all the objects under it.
func (s *Store) list(ctx context.Context, dir string, delimiter *string) ([]storage.Entry, error) {
	bucket, keys := prefix(dir)
	var entries []storage.Entry
	request := &s3.ListObjectsV2Input{Bucket: bucket, Prefix: keys, Delimiter: delimiter}
	pages := s3.NewListObjectsV2Paginator(s.client, request)
	nextPage := func(route option) (*s3.ListObjectsV2Output, error) { return pages.NextPage(ctx, route) }
	for pages.HasMorePages() {
		page, err := send(ctx, s, dir, nextPage)
		if err != nil {
			return nil, err
		}
		for _, folder := range page.CommonPrefixes {
			// Servers that are built on a filesystem go on listing a folder after its last object has gone.
			name := strings.TrimSuffix(strings.TrimPrefix(aws.ToString(folder.Prefix), *keys), "/")
			if exists, err := s.isFolder(ctx, storage.Join(dir, name)); err != nil {
				return nil, err
			} else if exists {
				entries = append(entries, storage.Entry{Name: name, IsDir: true})
			}
		}
		for _, object := range page.Contents {
			// A console marks a folder with an empty object under the folder's own name.
			if name := strings.TrimPrefix(aws.ToString(object.Key), *keys); name != "" || delimiter == nil {
				entry := storage.Entry{Name: name, Size: aws.ToInt64(object.Size), Stamp: aws.ToString(object.ETag)}
				entries = append(entries, entry)
			}
		}
	}
	return entries, nil
}

// MakeDir implements storage.Store. S3 has no folders to create.
func (*Store) MakeDir(context.Context, string) error { return nil }

// Room implements storage.Store.
func (*Store) Room(context.Context, string) (int64, error) { return storage.Unlimited, nil }
