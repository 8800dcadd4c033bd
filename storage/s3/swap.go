package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/requant-project/requant/storage"
)

// Swap implements storage.Swapper.
func (s *Store) Swap(ctx context.Context, url, stamp string, data []byte) error {
	name, value, err := s.condition(ctx, url, stamp)
	if err == nil {
		err = s.put(ctx, url, data, s3.WithAPIOptions(smithyhttp.SetHeaderValue(name, value)))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w", url, storage.ErrChanged)
	}
	return err
}

// condition returns the header that lets a write succeed only on an object with the stamp, or on none.
func (s *Store) condition(ctx context.Context, url, stamp string) (name, value string, err error) {
	if !s.http.hasAnswered.Load() { // any reply tells which kind of server this is
		if _, err := s.head(ctx, url); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", "", err
		}
	}
	switch isGoogle := s.http.isGoogle.Load(); {
	case !isGoogle && stamp == "":
		return "If-None-Match", "*", nil
	case !isGoogle:
		return "If-Match", stamp, nil
	case stamp == "":
		return generationMatch, "0", nil
	}
	object, err := s.head(ctx, url)
	if err != nil {
		return "", "", err
	}
	if aws.ToString(object.ETag) != stamp {
		return "", "", fmt.Errorf("%s: %w", url, storage.ErrChanged)
	}
	var header http.Header
	if response, found := awsmiddleware.GetRawResponse(object.ResultMetadata).(*smithyhttp.Response); found {
		header = response.Header
	}
	if value = header.Get("X-Goog-Generation"); value == "" {
		return "", "", fmt.Errorf("%s: the server did not name the object's generation, which a conditional write needs",
			url)
	}
	return generationMatch, value, nil
}
