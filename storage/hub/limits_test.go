package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/requant-project/requant/job"
)

func TestWaitsAsLongAsTheHubAsks(t *testing.T) {
	for name, test := range map[string]struct {
		code          int
		header, value string
		want          time.Duration
		wantReason    string
	}{
		"limit used up": {429, "RateLimit", `"api";r=0;t=287`, 288 * time.Second,
			"rate limit is used up; trying again within 5 min"},
		"second limit":   {429, "RateLimit", `"pages";r=9;t=3, "resolvers"; r=0; t=40`, 41 * time.Second, "within 1 min"},
		"limit not hit":  {429, "RateLimit", `"api";r=10;t=287`, time.Second, ""},
		"not a 429":      {500, "RateLimit", `"api";r=0;t=287`, time.Second, ""},
		"seconds":        {503, "Retry-After", "90", 90 * time.Second, "busy; trying again within 2 min"},
		"date":           {429, "Retry-After", "Sat, 01 Jan 2000 00:02:00 GMT", 2 * time.Minute, "within 2 min"},
		"an absurd time": {429, "RateLimit", `"api";r=0;t=99999999999999`, maxWait, "within 10 min"},
	} {
		synctest.Test(t, func(t *testing.T) { // its clock starts in 2000, and only pretends to wait
			response := &http.Response{StatusCode: test.code, Header: http.Header{}}
			response.Header.Set(test.header, test.value)
			var reasons []string
			ctx := job.WithWaitListener(t.Context(), func(reason string) { reasons = append(reasons, reason) })
			start := time.Now()
			must(t, (&Client{}).pause(ctx, time.Second, statusError{code: test.code, wait: requestedWait(response)}))
			heard := strings.Join(reasons, "|")
			if waited := time.Since(start); waited != test.want || (heard == "") != (test.wantReason == "") || heard != "" &&
				!strings.HasSuffix(heard, test.wantReason+"|") {
				t.Errorf("%s: waited %v, and said %q", name, waited, heard)
			}
		})
	}
}

func TestRateLimitWaitEndsWithItsContext(t *testing.T) {
	hub := newFakeHub(t)
	hub.onWeights = func(_ int, w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("RateLimit", `"resolvers";r=0;t=299`)
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	listening := job.WithWaitListener(ctx, func(reason string) {
		if strings.Contains(reason, "rate limit") {
			cancel()
		}
	})
	if _, err := hub.client.Download(listening, testRepo, nil); !errors.Is(err, context.Canceled) ||
		hub.requests() != `[""]` {
		t.Errorf("got %v after the requests %s", err, hub.requests())
	}
	if _, err := hub.client.Download(t.Context(), testRepo, nil); job.IsRefusal(err) ||
		!strings.Contains(fmt.Sprint(err), "try again in 5 min") {
		t.Errorf("with nobody to tell of the wait: %v", err)
	}
}

func TestLargeFilesComeInBoundedRanges(t *testing.T) {
	for want, ignoresRanges := range map[string]bool{`["bytes=7-4006" "bytes=4007-8006" "bytes=8007-9999"]`: false,
		`["bytes=7-4006"]`: true} {
		hub := newFakeHub(t)
		hub.client.rangeBytes, hub.client.RetryDelay = 4000, time.Hour
		hub.leavePartial(t, weights[:7])
		hub.onWeights = func(_ int, _ http.ResponseWriter, r *http.Request) bool {
			if ignoresRanges {
				r.Header.Del("Range")
			}
			return false
		}
		if hub.mustDownload(t); hub.requests() != want {
			t.Errorf("requests: %s, want %s", hub.requests(), want)
		}
	}
}

func TestExpiredTokenDoesNotLockTheCache(t *testing.T) {
	hub := newFakeHub(t)
	hub.mustDownload(t)
	hub.client.Token = "hf_expired"
	hub.mustDownload(t)
	if dir, err := hub.client.View(t.Context(), testRepo); dir != hub.cache.snapshot(testCommit) {
		t.Errorf("the view is %q, %v", dir, err)
	}
	must(t, os.Rename(hub.cache.path(), filepath.Join(hub.cache.root, "datasets--org--name")))
	if dataset, err := hub.client.OpenDataset(t.Context(), testRepo); err != nil || len(dataset.Paths()) != len(testFiles) {
		t.Errorf("the data set is %v, %v", dataset, err)
	}
	if _, err := hub.client.Download(t.Context(), testRepo, nil); !job.IsRefusal(err) ||
		!strings.Contains(err.Error(), "has expired") {
		t.Errorf("with nothing cached: %v", err)
	}
}

func TestDenialInMidDownloadIsNoRefusal(t *testing.T) {
	hub := newFakeHub(t)
	hub.onWeights = func(n int, w http.ResponseWriter, _ *http.Request) bool {
		if n == 1 {
			sendStart(w)
		} else {
			w.WriteHeader(http.StatusUnauthorized)
		}
		return true
	}
	if _, err := hub.client.Download(t.Context(), testRepo, nil); err == nil || job.IsRefusal(err) {
		t.Errorf("in mid-download: %v", err)
	}
	hub.client.Keep = func([]string) []string { return []string{weightsName} }
	if _, err := hub.client.Download(t.Context(), testRepo, nil); !job.IsRefusal(err) {
		t.Errorf("from the start: %v", err)
	}
}

func TestExpiredAddressAndTokenAreReplaced(t *testing.T) {
	fileServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusForbidden)
	}))
	defer fileServer.Close()
	hub := newFakeHub(t)
	hub.client.Token, hub.client.tokenFile = "hf_expired", filepath.Join(t.TempDir(), "token")
	must(t, os.WriteFile(hub.client.tokenFile, []byte(testToken+"\n"), 0o600))
	hub.onWeights = func(n int, w http.ResponseWriter, r *http.Request) bool {
		if n < maxAttempts {
			http.Redirect(w, r, fileServer.URL, http.StatusFound)
		}
		return n < maxAttempts
	}
	hub.mustDownload(t)
}

func TestCacheWithoutRoomFailsBeforeDownloading(t *testing.T) {
	hub := newFakeHub(t)
	must(t, hub.cache.writeListing(t.Context(), testCommit, listing{weightsName: {Size: 1 << 60, BlobID: smallDigest}}))
	_, err := hub.client.Download(t.Context(), testRepo, nil)
	if !errors.Is(err, syscall.ENOSPC) || job.IsRefusal(err) || !strings.Contains(err.Error(), "HF_HOME") ||
		hub.requests() != "[]" {
		t.Errorf("got %v after the requests %s", err, hub.requests())
	}
}

func (h *fakeHub) partialFiles() []string {
	paths, _ := filepath.Glob(h.cache.blob(weightsDigest) + ".*")
	return paths
}

// Deleting the lock file while it is held lets a second download in, as a file system without locks does.
func TestTwoDownloadsWithoutALockLeaveAWholeBlob(t *testing.T) {
	hub := newFakeHub(t)
	hub.client.Keep = func([]string) []string { return []string{weightsName} }
	started, secondEnded := make(chan struct{}), make(chan struct{})
	hub.onWeights = func(n int, w http.ResponseWriter, _ *http.Request) bool {
		if n == 1 {
			sendStart(w)
			<-secondEnded
			fmt.Fprint(w, weights[4000:])
		}
		return n == 1
	}
	var hasStarted atomic.Bool
	first := make(chan error)
	go func() {
		_, err := hub.client.Download(t.Context(), testRepo, func(done, _ int64) {
			if done == 4000 && !hasStarted.Swap(true) {
				close(started)
			}
		})
		first <- err
	}()
	<-started
	must(t, os.Remove(hub.cache.lock(weightsDigest)))
	_, err := hub.client.Download(t.Context(), testRepo, nil)
	close(secondEnded)
	must(t, errors.Join(err, <-first))
	blob, err := os.ReadFile(hub.cache.blob(weightsDigest))
	if string(blob) != weights || hub.requests() != `["" "bytes=4000-"]` || len(hub.partialFiles()) > 0 {
		t.Errorf("the blob has %d bytes after the requests %s, beside %v; %v", len(blob), hub.requests(),
			hub.partialFiles(), err)
	}
}

func TestInterruptedDownloadResumes(t *testing.T) {
	hub := newFakeHub(t)
	hub.client.Keep = func([]string) []string { return []string{weightsName} }
	hub.onWeights = func(n int, w http.ResponseWriter, r *http.Request) bool {
		if n == 1 {
			sendStart(w)
			<-r.Context().Done()
		}
		return n == 1
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := hub.client.Download(ctx, testRepo, func(done, _ int64) {
		if done == 4000 {
			cancel()
		}
	})
	if left := hub.partialFiles(); !errors.Is(err, context.Canceled) || len(left) != 1 ||
		!strings.HasSuffix(left[0], pausedSuffix) {
		t.Fatalf("got %v, and the files %v", err, left)
	}
	hub.client.Keep = nil
	if hub.mustDownload(t); hub.requests() != `["" "bytes=4000-"]` || len(hub.partialFiles()) > 0 {
		t.Errorf("the requests %s left %v", hub.requests(), hub.partialFiles())
	}
}

func TestEachDownloadHasItsOwnConnection(t *testing.T) {
	hub := newFakeHub(t)
	secure := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ProtoMajor != 1 {
			t.Errorf("a request went over %s", r.Proto)
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(weights))
	}))
	secure.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	secure.StartTLS()
	defer secure.Close()
	connections.TLSClientConfig.RootCAs = secure.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	defer func() { connections.TLSClientConfig.RootCAs = nil }()
	hub.onWeights = func(_ int, w http.ResponseWriter, r *http.Request) bool {
		http.Redirect(w, r, secure.URL, http.StatusFound)
		return true
	}
	hub.mustDownload(t)
}
