package stall

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

// slowReader takes a pause before each read, unless its request is ended first.
type slowReader struct {
	io.Reader
	request *http.Request
	pause   time.Duration
}

func (r slowReader) Read(buffer []byte) (int, error) {
	select {
	case <-r.request.Context().Done():
		return 0, r.request.Context().Err()
	case <-time.After(r.pause):
		return iotest.OneByteReader(r.Reader).Read(buffer)
	}
}

func TestOnlySilenceEndsARequest(t *testing.T) {
	const limit, short, long = time.Minute, 59 * time.Second, 61 * time.Second
	for name, test := range map[string]struct {
		upload, download, caller time.Duration
		want                     error
	}{
		"slow but steady":  {upload: short, download: short},
		"a slow caller":    {caller: time.Hour},
		"stalled upload":   {upload: long, want: ErrSilent},
		"stalled download": {download: long, want: ErrSilent},
	} {
		synctest.Test(t, func(t *testing.T) {
			echo := func(request *http.Request) (*http.Response, error) {
				sent, err := io.ReadAll(slowReader{request.Body, request, test.upload})
				return &http.Response{Body: io.NopCloser(slowReader{strings.NewReader(string(sent)), request, test.download})}, err
			}
			response, err := Do(echo,
				httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/", strings.NewReader("some bytes")), limit)
			if err == nil {
				defer response.Body.Close()
				time.Sleep(test.caller)
				_, err = io.ReadAll(response.Body)
			}
			if !errors.Is(err, test.want) {
				t.Errorf("%s: got %v", name, err)
			}
		})
	}
}

func TestUseHTTP1OnAServerThatOffersHTTP2(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	defer server.Close()
	transport := server.Client().Transport.(*http.Transport).Clone()
	UseHTTP1(transport)
	response, err := (&http.Client{Transport: transport}).Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.ProtoMajor != 1 {
		t.Errorf("the request went over %s", response.Proto)
	}
}
