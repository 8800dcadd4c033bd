package hub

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
	"testing"
	"time"
)

const (
	testCommit = "0123456789abcdef0123456789abcdef01234567"
	testToken  = "hf_secret"

	weightsName = "model.safetensors"
	oddName     = "docs/a b#?%.md"
	smallText   = "hello\n"
	smallDigest = "ce013625030ba8dba906f756967f9e9ca394464a" // from git hash-object
)

var (
	testRepo      = Repo{ID: "org/name", Revision: "main"}
	weights       = strings.Repeat("0123456789", 1000)
	weightsDigest = fmt.Sprintf("%x", sha256.Sum256([]byte(weights)))
	testFiles     = map[string]string{"config.json": smallText, oddName: smallText, weightsName: weights}
)

// fakeHub serves testFiles, with a listing of two pages.
type fakeHub struct {
	*httptest.Server
	client *Client
	cache  cache

	extraPath string // listed as well
	// onWeights may answer the nth request for the weights, counted from 1, in place of the usual handler.
	onWeights func(n int, w http.ResponseWriter, r *http.Request) (answered bool)

	mutex  sync.Mutex
	ranges []string // of the requests for the weights
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newFakeHub(t *testing.T) *fakeHub {
	hub := &fakeHub{cache: cache{root: t.TempDir(), entry: "models--org--name"}}
	routes := http.NewServeMux()
	routes.HandleFunc("/api/models/org/name/revision/{revision}", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"sha":%q}`, testCommit)
	})
	routes.HandleFunc("/api/models/org/name/tree/"+testCommit, hub.serveListing)
	routes.HandleFunc("/org/name/resolve/"+testCommit+"/{path...}", hub.serveFile)
	hub.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+testToken {
			http.Error(w, "bad token "+r.Header.Get("Authorization"), http.StatusUnauthorized)
			return
		}
		routes.ServeHTTP(w, r)
	}))
	t.Cleanup(hub.Close)
	hub.client = &Client{Endpoint: hub.URL, Token: testToken, CacheDir: hub.cache.root, StallTimeout: time.Minute,
		RetryDelay: time.Millisecond}
	return hub
}

func (h *fakeHub) serveListing(w http.ResponseWriter, r *http.Request) {
	small := func(path string) map[string]any {
		return map[string]any{"type": "file", "path": path, "oid": smallDigest, "size": len(smallText)}
	}
	page := []map[string]any{{"type": "directory", "path": "docs"}, small(oddName), small("config.json")}
	if r.URL.Query().Has("cursor") {
		lfs := map[string]any{"oid": weightsDigest, "size": len(weights)}
		page = []map[string]any{{"type": "file", "path": weightsName, "oid": testCommit, "size": len(weights), "lfs": lfs}}
	} else {
		w.Header().Set("Link", fmt.Sprintf(`<%s%s?cursor=2>; rel="next"`, h.URL, r.URL.Path))
	}
	if h.extraPath != "" {
		page = append(page, small(h.extraPath))
	}
	_ = json.NewEncoder(w).Encode(page)
}

func (h *fakeHub) serveFile(w http.ResponseWriter, r *http.Request) {
	if r.PathValue("path") == weightsName {
		h.mutex.Lock()
		h.ranges = append(h.ranges, r.Header.Get("Range"))
		n := len(h.ranges)
		h.mutex.Unlock()
		if h.onWeights != nil && h.onWeights(n, w, r) {
			return
		}
	}
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(testFiles[r.PathValue("path")]))
}

func (h *fakeHub) requests() string {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return fmt.Sprintf("%q", h.ranges)
}

// mustDownload checks the whole snapshot against testFiles.
func (h *fakeHub) mustDownload(t *testing.T) {
	t.Helper()
	dir, err := h.client.Download(t.Context(), testRepo, nil)
	must(t, err)
	for path, want := range testFiles {
		if got, err := os.ReadFile(filepath.Join(dir, path)); string(got) != want {
			t.Errorf("%s holds %.20q: %v", path, got, err)
		}
	}
}

func (h *fakeHub) leavePartial(t *testing.T, content string) {
	must(t, os.MkdirAll(h.cache.path("blobs"), 0o755))
	must(t, os.WriteFile(h.cache.blob(weightsDigest)+incompleteSuffix, []byte(content), 0o644))
}

// sendStart promises all the weights and sends only their start.
func sendStart(w http.ResponseWriter) {
	w.Header().Set("Content-Length", fmt.Sprint(len(weights)))
	fmt.Fprint(w, weights[:4000])
	w.(http.Flusher).Flush()
}
