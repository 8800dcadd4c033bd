package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

const (
	hubModel  = "org/tiny"
	hubCommit = "0123456789abcdef0123456789abcdef01234567"
	hubToken  = "hf_notARealToken"
)

// fakeHub serves the sample as hubModel. Until release is called it answers nothing,
// which holds a job in its first activity, with its output claimed, at no cost.
type fakeHub struct {
	release func()
	waiting atomic.Int32
}

func (s *sandbox) heldHub() *fakeHub {
	released := make(chan struct{})
	hub := &fakeHub{release: sync.OnceFunc(func() { close(released) })}
	var listing []map[string]any
	for _, entry := range must(os.ReadDir(sample))(s.t) {
		content := readFile(s.t, filepath.Join(sample, entry.Name()))
		lfs := map[string]any{"oid": fmt.Sprintf("%x", sha256.Sum256([]byte(content))), "size": len(content)}
		listing = append(listing,
			map[string]any{"type": "file", "path": entry.Name(), "oid": hubCommit, "size": len(content), "lfs": lfs})
	}
	routes, files := http.NewServeMux(), "/"+hubModel+"/resolve/"+hubCommit+"/"
	for path, answer := range map[string]any{"/revision/main": map[string]string{"sha": hubCommit},
		"/tree/" + hubCommit: listing} {
		routes.HandleFunc("/api/models/"+hubModel+path, func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(answer)
		})
	}
	routes.Handle(files, http.StripPrefix(files, http.FileServer(http.Dir(sample))))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		hub.waiting.Add(1)
		defer hub.waiting.Add(-1)
		select {
		case <-released:
		case <-r.Context().Done():
			return
		}
		if r.Header.Get("Authorization") != "Bearer "+hubToken {
			http.Error(w, "who is this?", http.StatusUnauthorized)
			return
		}
		routes.ServeHTTP(w, r)
	}))
	s.t.Cleanup(server.Close)
	s.t.Cleanup(hub.release)
	delete(s.env, "HF_HUB_OFFLINE")
	s.env["HF_ENDPOINT"], s.env["HF_TOKEN"], s.env["HF_HOME"] = server.URL, hubToken, s.path("hf")
	return hub
}

// holds waits until a process is stuck on the hub.
func (h *fakeHub) holds(p *process) {
	p.t.Helper()
	p.until("ask the hub", func() bool { return h.waiting.Load() > 0 })
}

func TestHubNameDownloadsOnceAndLeaksNothing(t *testing.T) {
	s := newSandbox(t)
	s.heldHub().release()
	writeFile(t, s.path("private", "notes.txt"), strings.Repeat("Once upon a time there was a secret passage. ", 20))
	first := s.run(0, briefly("convert", hubModel, "first", "--to", "nf4", "--text", "private/notes.txt", "--verbose")...)
	if name := readReport(t, s.path("first")).Source.Name; name != hubModel {
		t.Errorf("the report calls the source %q", name)
	}
	for name := range digests(t, s.path("first")) {
		for _, secret := range []string{hubToken, s.dir, "secret passage"} {
			if strings.Contains(readFile(t, s.path("first", name)), secret) {
				t.Errorf("%s holds %q", name, secret)
			}
		}
	}
	if strings.Contains(first.String(), hubToken) {
		t.Errorf("the log holds the token: %v", first)
	}
	s.run(1, conversion("org/missing", "missing", "nf4")...).says("org/missing")
	absent(t, s.path("missing"), workFolder(s.path("missing")))

	s.env["HF_HUB_OFFLINE"] = "1"
	s.run(0, conversion(hubModel, "second", "nf4")...)
	sameOutput(t, s.path("first"), s.path("second"))
}
