// Package s3 serves s3:// URLs, on AWS or any server that speaks its protocol. Importing
// it registers the scheme. Credentials, region and endpoint come from AWS's usual
// variables and files, and appear in no error.
package s3

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	scheme = "s3://"
	// requestTimeout bounds a request of at most a part's size, retries included.
	requestTimeout = 5 * time.Minute
	// parallelRequests is how many requests one operation has in flight.
	parallelRequests = 8
	// idleConnections covers all the readers and writers of a job. The SDK keeps 10, and would shake hands again and again.
	idleConnections = 64
)

func init() {
	storage.Register("s3", func() (storage.Remote, error) { return FromEnvironment(context.Background()) })
}

// Store is a storage.Store, Remote and Swapper. A folder is the prefix of its objects' keys.
type Store struct{ client *s3.Client }

// FromEnvironment configures a Store as the aws command would be.
func FromEnvironment(ctx context.Context) (*Store, error) {
	client := awshttp.NewBuildableClient().WithTransportOptions(func(transport *http.Transport) { transport.MaxIdleConnsPerHost = idleConnections })
	settings, err := config.LoadDefaultConfig(ctx, config.WithLogger(logging.Nop{}), config.WithHTTPClient(client))
	if err != nil {
		return nil, job.Refuse("the AWS settings cannot be read: %w", err)
	}
	return New(settings), nil
}

// New returns a Store with the given settings.
func New(settings aws.Config) *Store {
	settings.Region = cmp.Or(settings.Region, "us-east-1")
	return &Store{client: s3.NewFromConfig(settings, func(options *s3.Options) {
		options.Retryer = retry.NewStandard(func(retries *retry.StandardOptions) {
			// S3 answers 503 to ask for patience, which the default quota of retries runs out of.
			retries.MaxAttempts, retries.RateLimiter, retries.Backoff = 8, ratelimit.None, retry.BackoffDelayerFunc(backOff)
		})
		// Other servers rarely have a host name for each bucket, or the newest checksums.
		// Everything written is read back anyway.
		options.UsePathStyle = options.BaseEndpoint != nil
		options.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		options.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	})}
}

func backOff(attempt int, _ error) (time.Duration, error) {
	return rand.N(50 * time.Millisecond << min(attempt, 8)), nil
}

func split(url string) (bucket, key *string) {
	b, k, _ := strings.Cut(strings.TrimPrefix(url, scheme), "/")
	return &b, &k
}

// prefix is what the keys in a folder start with.
func prefix(dir string) (bucket, keys *string) { return split(storage.Join(dir, "")) }

// explain words an error by its code alone: the rest of a reply may quote the request's credentials.
func explain(url string, err error) error {
	reply, wasAnswered := errors.AsType[*awshttp.ResponseError](err)
	code := ""
	if cause, found := errors.AsType[smithy.APIError](err); found {
		code = cause.ErrorCode()
	}
	switch {
	case err == nil:
		return nil
	case !wasAnswered && strings.Contains(err.Error(), "get identity"):
		return job.Refuse("%s: this worker has no working AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", url)
	case !wasAnswered || code == "":
		return fmt.Errorf("%s: %w", url, err)
	case code == "NoSuchBucket":
		return job.Refuse("%s: there is no such bucket", url)
	}
	switch reply.HTTPStatusCode() {
	case http.StatusNotFound:
		return &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
	case http.StatusUnauthorized, http.StatusForbidden:
		return job.Refuse("%s: %w (%s): check this worker's AWS credentials and the bucket's policy", url, fs.ErrPermission, code)
	case http.StatusMovedPermanently:
		return job.Refuse("%s: the bucket is in another region: set AWS_REGION=%s", url, reply.Response.Header.Get("X-Amz-Bucket-Region"))
	case http.StatusPreconditionFailed, http.StatusConflict:
		return fmt.Errorf("%s: %w", url, storage.ErrChanged)
	}
	return fmt.Errorf("%s: S3 answered %d (%s)", url, reply.HTTPStatusCode(), code)
}

// Open implements storage.Store.
func (s *Store) Open(ctx context.Context, url string) (io.ReadCloser, error) {
	bucket, key := split(url)
	object, err := s.client.GetObject(ctx, &s3.GetObjectInput{Bucket: bucket, Key: key})
	if err != nil {
		return nil, explain(url, err)
	}
	return object.Body, nil
}

// ReadAt implements storage.Remote.
func (s *Store) ReadAt(ctx context.Context, url, stamp string, dst []byte, offset int64) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	bucket, key := split(url)
	request := &s3.GetObjectInput{Bucket: bucket, Key: key, IfMatch: &stamp, Range: new(fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(dst))-1))}
	// The SDK tries a request again, but not a reply that breaks off.
	for tries := 3; ; tries-- {
		object, err := s.client.GetObject(ctx, request)
		if err != nil {
			return explain(url, err)
		}
		if aws.ToInt64(object.ContentLength) != int64(len(dst)) {
			object.Body.Close()
			return fmt.Errorf("%s: the server sent %d bytes for a range of %d", url, aws.ToInt64(object.ContentLength), len(dst))
		}
		_, err = io.ReadFull(object.Body, dst)
		if object.Body.Close(); err == nil || tries == 1 {
			return explain(url, err)
		}
	}
}

// Stat implements storage.Store.
func (s *Store) Stat(ctx context.Context, url string) (storage.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	entry := storage.Entry{Name: path.Base(url)}
	if bucket, key := split(url); *key != "" {
		object, err := s.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: bucket, Key: key})
		if err == nil {
			entry.Size, entry.Stamp = aws.ToInt64(object.ContentLength), aws.ToString(object.ETag)
			// Some servers answer for a folder as if it were an empty object.
			if entry.Size > 0 {
				return entry, nil
			}
		} else if err := explain(url, err); !errors.Is(err, fs.ErrNotExist) {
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
	below, err := s.client.ListObjectsV2(ctx, &s3.ListObjectsV2Input{Bucket: bucket, Prefix: keys, MaxKeys: new(int32(1))})
	return err == nil && (len(below.Contents) > 0 || *keys == ""), explain(url, err)
}

// List implements storage.Store.
func (s *Store) List(ctx context.Context, dir string) ([]storage.Entry, error) {
	return s.list(ctx, dir, new("/"))
}

// list names entries by their keys below dir. Without a delimiter they are all the objects under it.
func (s *Store) list(ctx context.Context, dir string, delimiter *string) ([]storage.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	bucket, keys := prefix(dir)
	var entries []storage.Entry
	for pages := s3.NewListObjectsV2Paginator(s.client, &s3.ListObjectsV2Input{Bucket: bucket, Prefix: keys, Delimiter: delimiter}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, explain(dir, err)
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
				entries = append(entries, storage.Entry{Name: name, Size: aws.ToInt64(object.Size), Stamp: aws.ToString(object.ETag)})
			}
		}
	}
	return entries, nil
}

// Swap implements storage.Swapper.
func (s *Store) Swap(ctx context.Context, url, stamp string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	bucket, key := split(url)
	request := &s3.PutObjectInput{Bucket: bucket, Key: key, Body: bytes.NewReader(data), IfMatch: &stamp}
	if stamp == "" {
		request.IfMatch, request.IfNoneMatch = nil, new("*")
	}
	_, err := s.client.PutObject(ctx, request)
	if err = explain(url, err); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w", url, storage.ErrChanged)
	}
	return err
}

// MakeDir implements storage.Store. A prefix needs no making.
func (*Store) MakeDir(context.Context, string) error { return nil }

// Room implements storage.Store.
func (*Store) Room(context.Context, string) (int64, error) { return storage.Unlimited, nil }
