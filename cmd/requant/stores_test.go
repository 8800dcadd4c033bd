package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// serveHTTP starts a server that lives as long as the test, and returns its address.
func (s *sandbox) serveHTTP(handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	s.t.Cleanup(server.Close)
	return server.URL
}

func (p *process) endsOnInterrupt() {
	p.t.Helper()
	p.signal(syscall.SIGINT)
	p.exits(exitFailed).says("interrupted")
}

func TestInterruptEndsAReadOfASilentStore(t *testing.T) {
	s := newSandbox(t)
	var requests atomic.Int32
	s.env["AWS_ENDPOINT_URL"] = s.serveHTTP(func(_ http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		<-r.Context().Done()
	})
	for _, command := range []string{"inspect s3://bucket/model", "plan s3://bucket/model --to nf4",
		"convert s3://bucket/model out --to nf4"} {
		requests.Store(0)
		p := s.start(strings.Fields(command)...)
		p.until("ask the store", func() bool { return requests.Load() > 0 })
		if p.endsOnInterrupt(); requests.Load() > 1 {
			t.Errorf("%s went on to make %d requests", command, requests.Load())
		}
	}
}

func TestRateLimitIsShownAndCanBeInterrupted(t *testing.T) {
	s := newSandbox(t)
	delete(s.env, "HF_HUB_OFFLINE")
	s.env["HF_HOME"] = s.path("hf")
	s.env["HF_ENDPOINT"] = s.serveHTTP(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("RateLimit", `"api";r=0;t=280`)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	for _, command := range []string{"inspect org/name", "convert org/name out --to nf4"} {
		s.start(strings.Fields(command)...).says("Waiting: the Hub's rate limit is used up; trying again within 5 min").endsOnInterrupt()
	}
}

func TestMistypedPathsAreNamedFirst(t *testing.T) {
	s := newSandbox(t)
	s.heldHub().release()
	writeFile(t, s.path("org", "tiny-copy", "notes.txt"), "Some text.")
	writeFile(t, s.path("data", "train.txt"), "Some text.")
	s.run(exitFailed, conversion("org/tiny-cpy", "out",
		"nf4")...).says("org/tiny-cpy: no such file or folder; did you mean org/tiny-copy?")
	s.run(exitFailed, "convert", sample, "out", "--to", "awq", "--calibration",
		"data/trian.txt").says("data/trian.txt: no such file or folder; did you mean data/train.txt?")
	s.run(exitFailed, "plan", sample, "--to", "nf4", "--text", "data/trian.txt").says("data/train.txt?")
	s.run(0, "plan", sample, "--to", "awq", "--calibration", "data/trian.txt").says("did you mean data/train.txt?")
	s.run(0, "inspect", hubModel).says("parameters") // though there is a folder called org
}
