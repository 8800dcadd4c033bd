package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

func TestDisk(t *testing.T) { storagetest.Run(t, storage.Disk{}, t.TempDir()) }

func TestBucketInMemory(t *testing.T) {
	bucket := storagetest.NewBucket()
	storagetest.Run(t, bucket, bucket.URL)
}

func TestURLsThatCouldMisleadAreRefused(t *testing.T) {
	for _, url := range []string{"s3://", "s3://bucket/a/../b", "s3://bucket//a", "s3://bucket/./a",
		"s3://KEY:SECRET@bucket/a"} {
		if got, err := storage.Absolute(url); !job.IsRefusal(err) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s gives %q, %v", url, got, err)
		}
	}
	if got, err := storage.Absolute("s3://bucket/models/"); got != "s3://bucket/models" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := (storage.Any{}).Stat(t.Context(), "gs://bucket/model"); !job.IsRefusal(err) {
		t.Errorf("an unknown scheme gives %v", err)
	}
}

func TestRoots(t *testing.T) {
	top := t.TempDir()
	at := func(name string) string { return filepath.Join(top, name) }
	for _, dir := range []string{"models/sound", "models/leaky/sub", "models/indirect", "models-private"} {
		if err := os.MkdirAll(at(dir), 0o777); err != nil {
			t.Fatal(err)
		}
	}
	for link, target := range map[string]string{
		"models/exit": "../models-private", "models/dangling": "../nowhere", "entrance": "models", "models/sound/self": ".",
		"models/leaky/sub/config.json": "../../../models-private", "models/indirect/sub": "../leaky",
	} {
		if err := os.Symlink(target, at(link)); err != nil {
			t.Fatal(err)
		}
	}
	roots, err := storage.NewRoots(at("entrance"), "s3://bucket/team/")
	if err != nil {
		t.Fatal(err)
	}
	for path, allowed := range map[string]bool{
		at("models/sound"): true, at("entrance/sound"): true, at("models/new/deeper"): true, "s3://bucket/team/model": true,
		at("models-private"): false, at("models/exit/new"): false, at("models/dangling"): false, at("models/leaky"): false,
		at("models/indirect"):               false,
		at("models") + "/../models-private": false, "s3://bucket/team-2": false, "s3://bucket/team/../other": false,
		"s3://other/team": false,
	} {
		if err := roots.AllowTree(path); (err == nil) != allowed || err != nil && !job.IsRefusal(err) {
			t.Errorf("%s: got %v, want allowed = %v", path, err, allowed)
		}
	}
}
