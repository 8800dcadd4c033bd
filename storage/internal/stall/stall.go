// Package stall ends HTTP requests that have stopped making progress, however long a healthy one takes.
package stall

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

// ErrSilent is wrapped by the error of a request that was given up on.
var ErrSilent = errors.New("the server was silent")

// UseHTTP1 gives each request of a transport a connection of its own. Under HTTP/2 all would share
// one, which limits their speed, and a retry would be sent over the connection that has just stalled.
func UseHTTP1(transport *http.Transport) {
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetHTTP1(true)
	if transport.TLSClientConfig != nil {
		transport.TLSClientConfig.NextProtos = nil // a cloned transport already offers h2
	}
}

// Do sends a request, and ends it once no byte has been sent or received for the length of limit.
// The time between the caller's reads of the response does not count.
func Do(
	send func(*http.Request) (*http.Response, error), request *http.Request, limit time.Duration,
) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	w := &watchdog{ctx: ctx, cancel: cancel, limit: limit}
	w.timer = time.AfterFunc(limit, func() { cancel(fmt.Errorf("%w for %s", ErrSilent, limit)) })
	request = request.WithContext(ctx)
	if request.Body != nil && request.Body != http.NoBody {
		request.Body = requestBody{request.Body, w}
	}
	response, err := send(request)
	w.timer.Stop()
	if err != nil {
		err = w.explain(err)
		cancel(nil)
		return nil, err
	}
	response.Body = responseBody{response.Body, w}
	return response, nil
}

type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	limit  time.Duration
	timer  *time.Timer
}

func (w *watchdog) explain(err error) error {
	if cause := context.Cause(w.ctx); err != nil && errors.Is(cause, ErrSilent) {
		return cause
	}
	return err
}

type requestBody struct {
	io.ReadCloser
	*watchdog
}

func (b requestBody) Read(buffer []byte) (int, error) {
	b.timer.Reset(b.limit)
	return b.ReadCloser.Read(buffer)
}

type responseBody struct {
	io.ReadCloser
	*watchdog
}

func (b responseBody) Read(buffer []byte) (int, error) {
	b.timer.Reset(b.limit)
	n, err := b.ReadCloser.Read(buffer)
	b.timer.Stop()
	return n, b.explain(err)
}

func (b responseBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
