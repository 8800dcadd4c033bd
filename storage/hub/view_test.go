package hub

import (
	"os"
	"slices"
	"testing"

	"github.com/requant-project/requant/storage"
)

func TestViewReadsRangesAndDownloadsNothing(t *testing.T) {
	hub := newFakeHub(t)
	root, err := hub.client.View(t.Context(), testRepo)
	must(t, err)
	entries, err := storage.Any{}.List(t.Context(), root)
	must(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name)
	}
	if !slices.Equal(names, []string{"config.json", "docs", weightsName}) || !entries[1].IsDir {
		t.Errorf("the view holds %v", entries)
	}
	if text, err := storage.ReadFile(t.Context(), storage.Any{}, storage.Join(root, oddName)); string(text) != smallText {
		t.Errorf("read %q, %v", text, err)
	}
	file, err := storage.OpenInput(t.Context(), storage.Any{}, storage.Join(root, weightsName))
	must(t, err)
	middle := make([]byte, 4)
	if _, err := file.ReadAt(middle, 5003); string(middle) != "3456" || hub.requests() != `["bytes=5003-5006"]` {
		t.Errorf("read %q by the ranges %s, %v", middle, hub.requests(), err)
	}
	if cached, _ := os.ReadDir(hub.client.CacheDir); len(cached) > 0 {
		t.Errorf("the cache holds %v", cached)
	}

	snapshot, err := hub.client.Download(t.Context(), testRepo, nil)
	must(t, err)
	if root, err := hub.client.View(t.Context(), testRepo); root != snapshot {
		t.Errorf("with a whole snapshot the view is %s, %v", root, err)
	}
}
