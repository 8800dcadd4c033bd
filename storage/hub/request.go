package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage/internal/stall"
)

const (
	maxAttempts = 5
	// maxWait is twice the length of the Hub's rate limit window.
	maxWait = 10 * time.Minute
	// maxSilentWait is the longest wait that is made when nobody can be told of it.
	maxSilentWait = time.Minute
)

// connections is shared by all clients.
var connections = func() *http.Transport {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 32 // a view reads many headers at once
	stall.UseHTTP1(transport)
	return transport
}()

// tokenTransport adds the token to each request for the Hub itself, and to no other. net/http's own rule for
// redirects would also pass it to subdomains and other ports.
type tokenTransport struct {
	hub   *url.URL
	token string
}

func (t tokenTransport) isHub(address *url.URL) bool {
	return address.Scheme == t.hub.Scheme && strings.EqualFold(address.Host, t.hub.Host)
}

func (t tokenTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Del("Referer")
	if t.token != "" && t.isHub(request.URL) {
		request.Header.Set("Authorization", "Bearer "+t.token)
	}
	return connections.RoundTrip(request)
}

// currentToken reads a saved token again, since a login may have replaced it during a long download.
func (c *Client) currentToken() string {
	saved, _ := os.ReadFile(c.tokenFile) // most users have none
	return cmp.Or(strings.TrimSpace(string(saved)), c.Token)
}

// get requests address, or a range of it such as "100-", and hands a successful response to read. It gives up
// when nothing arrives for StallTimeout. Its errors name no address in full, since signed ones are credentials too.
func (c *Client) get(ctx context.Context, address, byteRange string, read func(*http.Response) error) error {
	hub, err := url.Parse(c.Endpoint)
	if err != nil || hub.Host == "" || hub.Scheme != "http" && hub.Scheme != "https" {
		return job.Refuse("HF_ENDPOINT is not an http:// or https:// address")
	}
	transport := tokenTransport{hub: hub, token: c.currentToken()}
	if strings.ContainsFunc(transport.token, unicode.IsControl) {
		return job.Refuse("the Hub token holds a line break or another control character")
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return job.Refuse("the address of the request is malformed")
	}
	request.Header.Set("User-Agent", "requant")
	request.Header.Set("Accept-Encoding", "identity") // offsets count the file's own bytes
	if byteRange != "" {
		request.Header.Set("Range", "bytes="+byteRange)
	}
	response, err := stall.Do((&http.Client{Transport: transport}).Do, request, c.StallTimeout)
	if err != nil {
		if withAddress, found := errors.AsType[*url.Error](err); found {
			err = withAddress.Err
		}
		return fmt.Errorf("cannot reach %s: %w", hub.Host, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		return statusError{
			code: response.StatusCode, cause: response.Header.Get("X-Error-Code"), wait: requestedWait(response),
			fromHub: transport.isHub(response.Request.URL), hadToken: transport.token != "",
		}
	}
	return read(response)
}

// retry runs attempt until it succeeds, fails for good, or fails that many times in a row without progress.
func (c *Client) retry(ctx context.Context, attempts int, attempt func() (progressed bool, err error)) error {
	for failures := 1; ; failures++ {
		progressed, err := attempt()
		if progressed {
			failures = 1
		}
		if err == nil || failures >= min(attempts, attemptsFor(err)) {
			return err
		}
		if err := c.pause(ctx, c.RetryDelay<<(failures-1), err); err != nil {
			return err
		}
	}
}

// attemptsFor is how often a request that fails with err is worth making.
func attemptsFor(err error) int {
	switch status := statusOf(err); {
	case job.IsRefusal(err), status.isNotFound(), errors.Is(err, syscall.ENOSPC), errors.Is(err, os.ErrPermission):
		return 1
	case status.isDenial():
		return 2
	}
	return maxAttempts
}

// pause waits before a retry, for longer if the failed reply asked for that.
func (c *Client) pause(ctx context.Context, delay time.Duration, failure error) error {
	if status := statusOf(failure); status.wait > delay {
		delay = min(status.wait, maxWait)
		reason := "the Hub is busy"
		if status.code == http.StatusTooManyRequests {
			reason = "the Hub's rate limit is used up"
		}
		minutes := math.Ceil(delay.Round(10 * time.Second).Minutes())
		hasListener := job.ReportWait(ctx, fmt.Sprintf("%s; trying again within %.0f min", reason, max(minutes, 1)))
		defer job.ReportWait(ctx, "")
		if !hasListener && delay > maxSilentWait {
			return fmt.Errorf("%s, so try again in %.0f min: %w", reason, minutes, failure)
		}
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(delay):
		return nil
	}
}
