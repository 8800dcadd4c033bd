package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/requant-project/requant/job"
)

func TestParse(t *testing.T) {
	for source, want := range map[string]Repo{
		"Org-1/Name_2.5":      {ID: "Org-1/Name_2.5", Revision: "main"},
		"o/n@refs/pr/1":       {ID: "o/n", Revision: "refs/pr/1"},
		"o/n@" + testCommit:   {ID: "o/n", Revision: testCommit},
		"name":                {},
		"./name":              {},
		"/o/n":                {},
		"o/n/":                {},
		"o/n@":                {},
		"o/n@a/../b":          {},
		"o--x/n":              {},
		"s3://bucket":         {},
		"dir/one.safetensors": {},
	} {
		if got, ok := Parse(source); got != want || ok != (want != Repo{}) {
			t.Errorf("%s: got %v, %v", source, got, ok)
		}
	}
}

func TestFromEnvironment(t *testing.T) {
	home := t.TempDir()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") ||
			name == "TRANSFORMERS_OFFLINE" {
			t.Setenv(name, "")
		}
	}
	t.Setenv("HF_HOME", home)
	must(t, os.WriteFile(filepath.Join(home, "token"), []byte("saved\r\n"), 0o600))
	if c := FromEnvironment(); c.Token != "saved" || c.CacheDir != filepath.Join(home, "hub") || c.Offline ||
		c.Endpoint != "https://huggingface.co" {
		t.Errorf("got %+v", c)
	}
	for name, value := range map[string]string{"HOME": home, "HF_TOKEN": "set", "HF_HUB_CACHE": "~/c",
		"HF_HUB_OFFLINE": "true", "HF_ENDPOINT": "http://localhost/"} {
		t.Setenv(name, value)
	}
	if c := FromEnvironment(); c.Token != "set" || c.CacheDir != filepath.Join(home, "c") || !c.Offline ||
		c.Endpoint != "http://localhost" {
		t.Errorf("got %+v", c)
	}
}

func TestFillsTheStandardCacheOnce(t *testing.T) {
	hub := newFakeHub(t)
	var done, total int64
	dir, err := hub.client.Download(t.Context(), testRepo, func(d, t int64) { done, total = d, t })
	must(t, err)
	entry := filepath.Join(hub.cache.root, "models--org--name")
	ref, _ := os.ReadFile(filepath.Join(entry, "refs/main"))
	if want := int64(len(weights) + 2*len(smallText)); dir != entry+"/snapshots/"+testCommit ||
		string(ref) != testCommit || done != want || total != want {
		t.Errorf("snapshot %s, ref %q, progress %d of %d", dir, ref, done, total)
	}
	for path, want := range map[string]string{weightsName: "../../blobs/" + weightsDigest,
		oddName: "../../../blobs/" + smallDigest} {
		if got, _ := os.Readlink(filepath.Join(dir, path)); got != want {
			t.Errorf("%s links to %q", path, got)
		}
	}
	must(t, os.RemoveAll(dir)) // as for a new commit with the same blobs
	if hub.mustDownload(t); hub.requests() != `[""]` {
		t.Errorf("requests: %s", hub.requests())
	}
}

func TestDownloadsOnlyWhatIsKept(t *testing.T) {
	hub := newFakeHub(t)
	hub.client.Keep = func(paths []string) []string {
		return slices.DeleteFunc(paths, func(path string) bool { return path == weightsName })
	}
	for _, hub.client.Offline = range []bool{false, true} {
		if _, err := hub.client.Download(t.Context(), testRepo, nil); err != nil || hub.requests() != "[]" {
			t.Errorf("error %v, requests %s", err, hub.requests())
		}
	}
}

func TestOfflineNeedsOnlySomeFiles(t *testing.T) {
	hub := newFakeHub(t)
	hub.client.Need = func([]string) []string { return []string{weightsName} }
	hub.mustDownload(t)
	must(t, os.Remove(hub.cache.link(testCommit, oddName)))
	hub.mustDownload(t) // with the Hub in reach, every file is fetched

	hub.client.Offline = true
	must(t, os.Remove(hub.cache.link(testCommit, oddName)))
	_, err := hub.client.Download(t.Context(), testRepo, nil)
	must(t, err)
	must(t, os.Remove(hub.cache.link(testCommit, weightsName)))
	if _, err := hub.client.Download(t.Context(), testRepo, nil); !strings.Contains(fmt.Sprint(err), weightsName) {
		t.Errorf("without the weights: %v", err)
	}
}

func TestRecovers(t *testing.T) {
	for name, test := range map[string]struct {
		partial    string
		firstReply http.HandlerFunc
		want       string
	}{
		"earlier run":      {partial: weights[:7], want: `["bytes=7-"]`},
		"finished earlier": {partial: weights, want: `[]`},
		"damaged partial":  {partial: "damaged", want: `["bytes=7-" ""]`},
		"overlong partial": {partial: weights + "x", want: `[""]`},
		"range ignored": {weights[:7], func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, weights)
		}, `["bytes=7-"]`},
		"wrong range": {weights[:7], func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusPartialContent)
		}, `["bytes=7-" ""]`},
		"server busy": {"", func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusTooManyRequests)
		}, `["" ""]`},
		"connection cut": {"", func(w http.ResponseWriter, _ *http.Request) { sendStart(w) }, `["" "bytes=4000-"]`},
	} {
		t.Run(name, func(t *testing.T) {
			hub := newFakeHub(t)
			hub.leavePartial(t, test.partial)
			hub.onWeights = func(n int, w http.ResponseWriter, r *http.Request) bool {
				if n > 1 || test.firstReply == nil {
					return false
				}
				test.firstReply(w, r)
				return true
			}
			if hub.mustDownload(t); hub.requests() != test.want {
				t.Errorf("requests: %s, want %s", hub.requests(), test.want)
			}
		})
	}
}

func TestGivesUpOnAStalledReply(t *testing.T) {
	hub := newFakeHub(t)
	hub.client.StallTimeout = 300 * time.Millisecond
	hub.onWeights = func(n int, w http.ResponseWriter, r *http.Request) bool {
		if n == 1 {
			sendStart(w)
			<-r.Context().Done()
		}
		return n == 1
	}
	hub.mustDownload(t)
}

func TestRefusesCorruptContent(t *testing.T) {
	hub := newFakeHub(t)
	hub.onWeights = func(_ int, w http.ResponseWriter, _ *http.Request) bool {
		fmt.Fprint(w, "x"+weights[1:])
		return true
	}
	_, err := hub.client.Download(t.Context(), testRepo, nil)
	if !job.IsRefusal(err) || !strings.Contains(err.Error(), weightsName+": the download does not match") {
		t.Errorf("got %v", err)
	}
	if left, _ := filepath.Glob(hub.cache.blob(weightsDigest) + "*"); len(left) > 0 {
		t.Errorf("left %v", left)
	}
	hub.client.Offline = true
	if _, err := hub.client.Download(t.Context(), Repo{ID: testRepo.ID, Revision: testCommit}, nil); !job.IsRefusal(err) {
		t.Errorf("an unfinished snapshot was taken for a whole one: %v", err)
	}
}

func TestUsesOnlyAWholeCacheWithoutTheHub(t *testing.T) {
	for _, offline := range []bool{false, true} {
		for _, listed := range []bool{false, true} {
			hub := newFakeHub(t)
			hub.mustDownload(t)
			hub.Close()
			if hub.client.Offline = offline; !listed {
				must(t, os.RemoveAll(hub.cache.path("trees")))
			}
			hub.mustDownload(t)
			must(t, os.Remove(hub.cache.blob(weightsDigest)))
			_, err := hub.client.Download(t.Context(), testRepo, nil)
			if err == nil || job.IsRefusal(err) != offline || !strings.Contains(err.Error(), weightsName+" is missing") {
				t.Errorf("offline %v, listed %v: got %v", offline, listed, err)
			}
		}
	}
}

func TestTokenStaysWithTheHub(t *testing.T) {
	seen := make(chan string, 1)
	storage := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- r.Header.Get("Authorization") + r.Header.Get("Range")
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(weights))
	}))
	defer storage.Close()
	hub := newFakeHub(t)
	hub.leavePartial(t, weights[:7])
	hub.onWeights = func(n int, w http.ResponseWriter, r *http.Request) bool {
		target := storage.URL + "/?signature=secret"
		if n == 1 {
			target = r.URL.Path + "?again" // the Hub itself still wants the token
		}
		http.Redirect(w, r, target, http.StatusFound)
		return true
	}
	if hub.mustDownload(t); <-seen != "bytes=7-" {
		t.Error("another port saw the token, or not the range")
	}

	storage.Close()
	must(t, os.Remove(hub.cache.blob(weightsDigest)))
	if _, err := hub.client.Download(t.Context(), testRepo, nil); err == nil || job.IsRefusal(err) ||
		strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func TestTokenNeverDropsToPlainHTTP(t *testing.T) {
	hub := newFakeHub(t)
	client := http.Client{Transport: tokenTransport{&url.URL{Scheme: "https", Host: hub.Listener.Addr().String()}, testToken}}
	response, err := client.Get(hub.URL)
	must(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusUnauthorized {
		t.Errorf("the token arrived: %s", response.Status)
	}
}

func TestRefusals(t *testing.T) {
	for cause, spoil := range map[string]func(*fakeHub, *Repo){
		"set HF_TOKEN":          func(h *fakeHub, _ *Repo) { h.client.Token = "hf_wrong" },
		"control character":     func(h *fakeHub, _ *Repo) { h.client.Token = "hf_a\nb" },
		"404":                   func(_ *fakeHub, r *Repo) { r.ID = "org/other" },
		"not a Hub name":        func(_ *fakeHub, r *Repo) { r.Revision = "../x" },
		"HF_ENDPOINT":           func(h *fakeHub, _ *Repo) { h.client.Endpoint = "localhost" },
		"not in the cache":      func(h *fakeHub, _ *Repo) { h.client.Offline = true },
		`unsafe file name "../`: func(h *fakeHub, _ *Repo) { h.extraPath = "../../escaped" },
	} {
		hub, repo := newFakeHub(t), testRepo
		spoil(hub, &repo)
		_, err := hub.client.Download(t.Context(), repo, nil)
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hf_") {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
		if written, _ := os.ReadDir(hub.cache.root); len(written) > 0 {
			t.Errorf("%s: wrote %v", cause, written)
		}
	}
}

func TestWaitsForAnotherProcessesLock(t *testing.T) {
	hub := newFakeHub(t)
	path := filepath.Join(hub.cache.root, ".locks/models--org--name", weightsDigest+".lock")
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	lock := flock.New(path)
	must(t, lock.Lock())
	ctx, cancel := context.WithTimeout(t.Context(), 3*lockPoll)
	defer cancel()
	if _, err := hub.client.Download(ctx, testRepo, nil); !errors.Is(err, context.DeadlineExceeded) ||
		hub.requests() != "[]" {
		t.Errorf("error %v, requests %s", err, hub.requests())
	}
	must(t, lock.Close())
	hub.mustDownload(t)
}

// FuzzNames checks that neither a user's name nor the Hub's listing can lead out of the cache.
func FuzzNames(f *testing.F) {
	f.Add("o/n@refs/pr/1", `{"a/b":{"size":1,"blob_id":"`+smallDigest+`"}}`)
	f.Add("o/n@..", `{"a/../../b":{"size":1,"blob_id":"../x"}}`)
	f.Fuzz(func(t *testing.T, source, text string) {
		c := cache{root: "/cache", entry: "entry"}
		if repo, ok := Parse(source); ok && !strings.HasPrefix(c.path("refs", repo.Revision), "/cache/entry/refs/") {
			t.Errorf("accepted %q", source)
		}
		var files listing
		if json.Unmarshal([]byte(text), &files) != nil || files.check() != nil {
			return
		}
		for path, file := range files {
			if !strings.HasPrefix(c.link(testCommit, path), c.snapshot(testCommit)+"/") ||
				filepath.Dir(c.blob(file.digest())) != c.path("blobs") {
				t.Errorf("accepted %q: %v", path, file)
			}
		}
	})
}
