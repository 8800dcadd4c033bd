package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/requant-project/requant/job"
)

const (
	maxAttempts   = 5
	maxRetryAfter = 5 * time.Minute
	accessHint    = "if the repository is gated or private, accept its terms on the Hub and set HF_TOKEN"
)

// tokenTransport adds the token to each request for the Hub itself, and to no other. net/http's own rule for
// redirects would also pass it to subdomains and other ports.
type tokenTransport struct {
	hub   *url.URL
	token string
}

func (t tokenTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Del("Referer")
	if t.token != "" && request.URL.Scheme == t.hub.Scheme && strings.EqualFold(request.URL.Host, t.hub.Host) {
		request.Header.Set("Authorization", "Bearer "+t.token)
	}
	return http.DefaultTransport.RoundTrip(request)
}

// get requests address, or a range of it such as "100-", and hands a successful response to read. It gives up
// when nothing arrives for StallTimeout. Its errors name no address in full, since signed ones are credentials too.
func (c *Client) get(ctx context.Context, address, byteRange string, read func(response *http.Response, body io.Reader) error) error {
	hub, err := url.Parse(c.Endpoint)
	if err != nil || hub.Host == "" || hub.Scheme != "http" && hub.Scheme != "https" {
		return job.Refuse("HF_ENDPOINT is not an http:// or https:// address")
	}
	if strings.ContainsFunc(c.Token, unicode.IsControl) {
		return job.Refuse("the Hub token holds a line break or another control character")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(c.StallTimeout, func() { cancel(fmt.Errorf("nothing arrived for %s", c.StallTimeout)) })
	defer watchdog.Stop()

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return job.Refuse("the address of the request is malformed")
	}
	request.Header.Set("User-Agent", "requant")
	request.Header.Set("Accept-Encoding", "identity") // offsets count the file's own bytes
	if byteRange != "" {
		request.Header.Set("Range", "bytes="+byteRange)
	}
	response, err := (&http.Client{Transport: tokenTransport{hub: hub, token: c.Token}}).Do(request)
	if err != nil {
		return fmt.Errorf("cannot reach %s: %w", hub.Host, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if err := checkStatus(response); err != nil {
		return err
	}
	return read(response, watchedReader{response.Body, func() { watchdog.Reset(c.StallTimeout) }})
}

type watchedReader struct {
	io.Reader
	alive func()
}

func (r watchedReader) Read(buffer []byte) (int, error) {
	r.alive()
	return r.Reader.Read(buffer)
}

// statusError is a reply that may be different later.
type statusError struct {
	code       int
	retryAfter time.Duration
}

func (e statusError) Error() string {
	return fmt.Sprintf("the Hub answered %d %s", e.code, http.StatusText(e.code))
}

func checkStatus(response *http.Response) error {
	seconds, _ := strconv.ParseInt(response.Header.Get("Retry-After"), 10, 32)
	status := statusError{code: response.StatusCode, retryAfter: min(time.Duration(seconds)*time.Second, maxRetryAfter)}
	switch status.code {
	case http.StatusOK, http.StatusPartialContent:
		return nil
	case http.StatusUnauthorized, http.StatusForbidden:
		return job.Refuse("%w: check the name; %s", status, accessHint)
	case http.StatusNotFound:
		return job.Refuse("%w: no such repository, revision or file; %s", status, accessHint)
	}
	return status
}

// retry runs attempt until it succeeds, fails for good, or fails so many times in a row without gaining ground.
func (c *Client) retry(ctx context.Context, attempts int, attempt func() (gained bool, err error)) error {
	for failures := 1; ; failures++ {
		gained, err := attempt()
		if gained {
			failures = 1
		}
		if err == nil || failures >= attempts || job.IsRefusal(err) || errors.Is(err, syscall.ENOSPC) || errors.Is(err, os.ErrPermission) {
			return err
		}
		status, _ := errors.AsType[statusError](err)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(max(c.RetryDelay<<(failures-1), status.retryAfter)):
		}
	}
}
