package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"

	"github.com/requant-project/requant/storage/internal/stall"
)

const (
	// idleConnections covers all the readers and writers of a job.
	// The SDK keeps 10, and would repeat TLS handshakes.
	idleConnections = 64
	// credentialsTimeout bounds a request to a service that hands out credentials.
	credentialsTimeout = 30 * time.Second

	// maxAttempts is for a busy server, a broken connection, and credentials that have worked and then run out.
	maxAttempts = 8
	// fewAttempts is for a denial, a silent server and a reply that breaks off.
	fewAttempts = 3
)

// Store is a storage.Store, Remote and Swapper. A folder is the prefix of its objects' keys.
type Store struct {
	client      *s3.Client
	http        *httpClient
	credentials *credentials
	// regions holds the region of each bucket that is not in the configured one.
	regions sync.Map
	// copyPartSize is the most that one request copies. S3 refuses 5 GB, and is quicker in parallel.
	copyPartSize int64
	backOff      func(attempt int) time.Duration
}

// FromEnvironment configures a Store as the aws command would be.
func FromEnvironment(ctx context.Context) (*Store, error) {
	settings, err := loadSettings(ctx)
	if err != nil {
		return nil, fmt.Errorf("the AWS settings cannot be read: %w", err)
	}
	store := New(settings)
	store.credentials.reload = loadSettings
	return store, nil
}

func loadSettings(ctx context.Context) (aws.Config, error) {
	client := awshttp.NewBuildableClient().WithTimeout(credentialsTimeout)
	return config.LoadDefaultConfig(ctx, config.WithLogger(logging.Nop{}), config.WithHTTPClient(client))
}

// New returns a Store with the given settings.
func New(settings aws.Config) *Store {
	settings.Region = cmp.Or(settings.Region, "us-east-1")
	s := &Store{
		http: newHTTPClient(settings), credentials: &credentials{provider: settings.Credentials},
		copyPartSize: 256 << 20, backOff: backOff,
	}
	s.client = s3.NewFromConfig(settings, func(options *s3.Options) {
		options.HTTPClient = s.http
		options.HTTPSignerV4 = portableSigner{options.HTTPSignerV4}
		options.Retryer = retry.NewStandard(func(retries *retry.StandardOptions) {
			// S3 answers 503 to throttle, and the SDK's default quota of retries runs out under that.
			retries.MaxAttempts, retries.RateLimiter = maxAttempts, ratelimit.None
			retries.Backoff = retry.BackoffDelayerFunc(func(attempt int, _ error) (time.Duration, error) {
				return s.backOff(attempt), nil
			})
			ours := []retry.IsErrorRetryable{retry.IsErrorRetryableFunc(shouldRetry)}
			retries.Retryables = append(ours, retries.Retryables...)
		})
		// Other servers rarely have a host name for each bucket, or the newest checksums.
		// Everything written is read back anyway.
		options.UsePathStyle = options.BaseEndpoint != nil
		options.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		options.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	})
	return s
}

func backOff(attempt int) time.Duration { return rand.N(50 * time.Millisecond << min(attempt, 8)) }

// shouldRetry adds to the SDK's own rules.
func shouldRetry(err error) aws.Ternary {
	switch {
	case errors.Is(err, stall.ErrSilent):
		return aws.FalseTernary // send tries these again, fewer times
	case replyOf(err).status == http.StatusTooManyRequests:
		return aws.TrueTernary // other servers throttle with 429
	}
	return aws.UnknownTernary
}

// httpClient gives up on a silent server, and notes whether the server is Google's.
type httpClient struct {
	send func(*http.Request) (*http.Response, error)
	// silence is how long a read may make no progress.
	silence               time.Duration
	hasAnswered, isGoogle atomic.Bool
}

func newHTTPClient(settings aws.Config) *httpClient {
	client, isConfigured := settings.HTTPClient.(*awshttp.BuildableClient) // it holds AWS_CA_BUNDLE
	if !isConfigured {
		client = awshttp.NewBuildableClient()
	}
	client = client.WithTimeout(0).WithTransportOptions(func(transport *http.Transport) {
		transport.MaxIdleConnsPerHost = idleConnections
		stall.UseHTTP1(transport)
	})
	return &httpClient{send: client.Do, silence: 20 * time.Second}
}

func (c *httpClient) Do(request *http.Request) (*http.Response, error) {
	limit := c.silence
	switch {
	case request.Header.Get("X-Amz-Copy-Source") != "",
		request.Method == http.MethodPost && request.URL.Query().Has("uploadId"):
		limit *= 15 // a server may say nothing while it copies an object or joins its parts
	case request.Method == http.MethodPut:
		limit *= 3 // the system's buffers hide the end of a slow upload
	}
	response, err := stall.Do(c.send, request, limit)
	if err != nil {
		return nil, err
	}
	if response.Header.Get("X-Guploader-Uploadid") != "" {
		c.isGoogle.Store(true)
	}
	c.hasAnswered.Store(true)
	return response, nil
}

// option directs one of the SDK's calls to a bucket's region, with the current credentials.
type option = func(*s3.Options)

// send makes a request about a URL. Beyond the SDK's own retries, it follows a bucket to its region, renews
// credentials that the server rejects, and tries a silent server again. Its error has been through explain.
func send[T any](ctx context.Context, s *Store, url string, request func(option) (T, error)) (result T, err error) {
	for attempt := 1; ; attempt++ {
		var route option
		var identity identity
		if route, identity, err = s.route(ctx, url); err == nil {
			result, err = request(route)
		}
		if err == nil {
			s.credentials.haveWorked.Store(true)
			return result, nil
		}
		if ctx.Err() != nil {
			return result, fmt.Errorf("%s: %w", url, ctx.Err())
		}
		if attempt >= s.prepareRetry(ctx, url, route, identity, err) {
			return result, explain(url, identity, err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(s.backOff(attempt)):
		}
	}
}

// call is send for a method of the SDK whose input has no body, and so can be sent again as it is.
func call[In, Out any](
	ctx context.Context, s *Store, url string, method func(context.Context, In, ...option) (Out, error), input In,
) (Out, error) {
	return send(ctx, s, url, func(route option) (Out, error) { return method(ctx, input, route) })
}

func (s *Store) route(ctx context.Context, url string) (option, identity, error) {
	identity, err := s.credentials.get(ctx)
	bucket, _ := split(url)
	region, isElsewhere := s.regions.Load(*bucket)
	return func(options *s3.Options) {
		options.Credentials = identity.signWith
		if isElsewhere {
			options.Region = region.(string)
		}
	}, identity, err
}

// prepareRetry corrects the region or the credentials after a failure, and returns the total attempts to allow.
func (s *Store) prepareRetry(ctx context.Context, url string, route option, identity identity, err error) int {
	reply := replyOf(err)
	switch {
	case errors.Is(err, stall.ErrSilent), reply.mayBeWrongRegion() && s.findRegion(ctx, url, route, reply):
		return fewAttempts
	case errors.Is(err, errNoCredentials), reply.isExpired():
		s.credentials.renew(ctx, identity)
		if s.credentials.haveWorked.Load() {
			return maxAttempts
		}
		return 2
	case reply.isDenial() && identity.signWith == nil:
		s.credentials.renew(ctx, identity)
		return 2 // each attempt looks for an instance role, which takes seconds where there is none
	case reply.isDenial(), reply.isBareBadRequest():
		s.credentials.renew(ctx, identity)
		return fewAttempts
	}
	return 1
}

// findRegion records a bucket's region, and reports whether the failed request went to another one.
func (s *Store) findRegion(ctx context.Context, url string, route option, failed reply) bool {
	bucket, _ := split(url)
	region := failed.region
	if region == "" { // a reply about the bucket itself always names it, even a denial
		found, err := s.client.HeadBucket(ctx, &s3.HeadBucketInput{Bucket: bucket}, route)
		if region = replyOf(err).region; err == nil {
			region = aws.ToString(found.BucketRegion)
		}
	}
	tried := s3.Options{Region: s.client.Options().Region}
	route(&tried)
	if region == "" || region == tried.Region {
		return false
	}
	s.regions.Store(*bucket, region)
	return true
}
