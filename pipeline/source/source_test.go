package source

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// inFolderWithModels starts a Hub that has only models/gated, and moves to a folder with a few local names.
func inFolderWithModels(t *testing.T) {
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/models/gated/") {
			w.Header().Set("X-Error-Code", "GatedRepo")
		}
		w.WriteHeader(http.StatusUnauthorized)
	}))
	t.Cleanup(hub.Close)
	t.Chdir(t.TempDir())
	for name, value := range map[string]string{"HF_ENDPOINT": hub.URL, "HF_HOME": t.TempDir()} {
		t.Setenv(name, value)
	}
	for _, name := range []string{"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE",
		"TRANSFORMERS_OFFLINE"} {
		t.Setenv(name, "")
	}
	for _, path := range []string{"models/tiny-llama", "models/gates", "data/train.jsonl"} {
		if err := os.MkdirAll(path, 0o777); err != nil {
			t.Fatal(err)
		}
	}
}

func peek(ctx context.Context, name string, roots *storage.Roots) error {
	_, _, err := Opener{Store: storage.Any{}, Roots: roots}.Peek(ctx, name)
	return err
}

func TestMistypedPathIsNamedFirst(t *testing.T) {
	inFolderWithModels(t)
	here, _ := os.Getwd()
	for name, want := range map[string]string{
		"models/tiny-lama":   "models/tiny-lama: no such file or folder; did you mean models/tiny-llama? The Hub has no",
		"modles/Tiny-Llama":  "modles/Tiny-Llama: no such file or folder; did you mean models/tiny-llama?",
		"data/train":         "data/train: no such file or folder; did you mean data/train.jsonl?",
		"models/unrelated":   "models/unrelated: no such file or folder. The Hub has no",
		"other/train.jsonl":  "other/train.jsonl: no such file or folder.",
		"./models/tiny-lama": fmt.Sprintf("%s/models/tiny-lama: no such file or directory; did you mean %[1]s/models/tiny-llama?", here),
	} {
		if err := peek(t.Context(), name, nil); !job.IsRefusal(err) || !strings.HasPrefix(err.Error(), want) ||
			strings.Contains(err.Error(), "HF_TOKEN") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	t.Setenv("HF_HUB_OFFLINE", "1")
	if err := peek(t.Context(), "models/tiny-lama", nil); !strings.Contains(fmt.Sprint(err),
		"tiny-llama? Looking for it on the Hub failed too: offline") {
		t.Errorf("offline: %v", err)
	}
}

func TestHubNamesKeepTheHubsAdvice(t *testing.T) {
	inFolderWithModels(t)
	for _, name := range []string{"models/gated", "org/name", "models/tiny-lama@main"} {
		if err := peek(t.Context(), name, nil); !strings.Contains(fmt.Sprint(err), "HF_TOKEN") ||
			strings.Contains(err.Error(), "did you mean") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestNoFileOutsideTheRootsIsSuggested(t *testing.T) {
	inFolderWithModels(t)
	allowed, _ := filepath.Abs("data")
	roots, err := storage.NewRoots(allowed)
	if err != nil {
		t.Fatal(err)
	}
	err = peek(t.Context(), "models/tiny-lama", roots)
	if !strings.HasPrefix(fmt.Sprint(err), "models/tiny-lama"+notHere) || strings.Contains(err.Error(), "tiny-llama") {
		t.Errorf("the worker said: %v", err)
	}
	// The user's own command may look.
	explained := ExplainFailure(errors.New(err.Error()), "", "models/tiny-lama")
	if !strings.HasPrefix(explained.Error(), "models/tiny-lama: no such file or folder; did you mean models/tiny-llama?") {
		t.Errorf("the command said: %v", explained)
	}
}

func TestHubNoteIsOnlyForNamesThatLookLocal(t *testing.T) {
	inFolderWithModels(t)
	if note := HubNote("data/trian.jsonl", nil); !strings.HasSuffix(note, "on the Hub; did you mean data/train.jsonl?") {
		t.Errorf("got %q", note)
	}
	for _, name := range []string{"", "org/name", "data/train.jsonl"} {
		if note := HubNote(name, nil); note != "" {
			t.Errorf("%q: got %q", name, note)
		}
	}
}
