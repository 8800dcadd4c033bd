package hub

import (
	"context"
	"fmt"
	"io/fs"
	"os"

	"github.com/requant-project/requant/job"
)

// Dataset is one commit of a data set, whose files are downloaded one by one as they are needed.
type Dataset struct {
	client Client
	repo   Repo
	cache  cache
	commit string
	files  listing
}

// OpenDataset lists a data set. Offline, or when the Hub cannot be reached, it goes by the cache.
func (c *Client) OpenDataset(ctx context.Context, repo Repo) (*Dataset, error) {
	repo.isDataset = true
	cache, err := c.cacheOf(repo)
	if err != nil {
		return nil, err
	}
	dataset := &Dataset{client: *c, repo: repo, cache: cache, commit: cache.commitOf(repo.Revision)}
	dataset.files = cache.knownFiles(dataset.commit)
	var cacheErr error
	if len(dataset.files) == 0 {
		cacheErr = fmt.Errorf("the data set is not in the cache at %s", cache.root)
	}
	commit, files, err := c.resolve(ctx, repo, cache, cacheErr)
	if files != nil {
		dataset.commit, dataset.files = commit, files
		// With these, an offline run can tell that this revision has nothing to offer. The cache may be read-only.
		if cacheErr != nil && cache.writeListing(ctx, commit, files) == nil {
			_ = cache.writeRef(ctx, repo.Revision, commit)
		}
	}
	return dataset, err
}

// knownFiles is a commit's cached listing or, without one, the sizes of the files that its snapshot holds.
func (c cache) knownFiles(commit string) listing {
	if commit == "" {
		return nil
	}
	if files, err := c.readListing(commit); err == nil {
		return files
	}
	files := listing{}
	_ = fs.WalkDir(os.DirFS(c.snapshot(commit)), ".", func(path string, _ fs.DirEntry, _ error) error { // never fails
		if info, err := os.Stat(c.link(commit, path)); err == nil && info.Mode().IsRegular() {
			files[path] = remoteFile{Size: info.Size()}
		}
		return nil
	})
	return files
}

// Paths returns the slash-separated paths of the files, sorted.
func (d *Dataset) Paths() []string { return d.files.paths() }

// Fetch returns the local path of one of Paths, which it downloads unless the cache has it.
func (d *Dataset) Fetch(ctx context.Context, path string, progress func(done, total int64)) (string, error) {
	local := d.cache.link(d.commit, path)
	if hasSize(local, d.files[path].Size) {
		return local, nil
	}
	if d.client.Offline {
		return "", job.Refuse("offline mode is on (HF_HUB_OFFLINE), and %s is not in the cache at %s", path, d.cache.root)
	}
	client := d.client
	client.Keep = func([]string) []string { return []string{path} }
	if err := client.fetchSnapshot(ctx, d.repo, d.cache, d.commit, d.files, progress); err != nil {
		return "", fmt.Errorf("downloading: %w", explainPermission(err))
	}
	return local, nil
}
