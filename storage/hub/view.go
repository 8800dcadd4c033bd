package hub

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/requant-project/requant/storage"
)

// View returns a folder from which a model can be read without downloading it: its cached
// snapshot if that is whole, and otherwise a URL that package storage reads by ranges.
// Such reads are not checked against the Hub's digests, so a view suits plans and not conversions.
func (c *Client) View(ctx context.Context, repo Repo) (string, error) {
	cache, err := c.cacheOf(repo)
	if err != nil {
		return "", err
	}
	cached, cacheErr := cache.snapshotWith(repo.Revision, c.needed)
	commit, files, err := c.resolve(ctx, repo, cache, cacheErr)
	if err != nil {
		return "", fmt.Errorf("%s: %w", repo, err)
	}
	if files == nil || cached == cache.snapshot(commit) && cache.checkListed(commit, files, c.wanted(files)) == nil {
		return cached, nil
	}
	root := viewScheme + "://" + repo.ID + "/" + commit
	views.Store(root, &view{client: c, repo: repo, commit: commit, files: files, wanted: c.wanted(files)})
	return root, nil
}

const viewScheme = "hub"

// views holds a *view by its root URL. A commit never changes.
var views sync.Map

func init() { storage.Register(viewScheme, func() (storage.Remote, error) { return viewer{}, nil }) }

type view struct {
	client *Client
	repo   Repo
	commit string
	files  listing
	wanted []string
}

// viewer is the storage.Remote of all views.
type viewer struct{}

func findView(url string) (v *view, relative string, err error) {
	// The root is scheme://ORG/NAME/COMMIT.
	if parts := strings.SplitN(url+"/", "/", 6); len(parts) == 6 {
		if found, exists := views.Load(strings.Join(parts[:5], "/")); exists {
			return found.(*view), strings.TrimSuffix(parts[5], "/"), nil
		}
	}
	return nil, "", &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
}

func (viewer) List(_ context.Context, dir string) (entries []storage.Entry, err error) {
	v, relative, err := findView(dir)
	if err != nil {
		return nil, err
	}
	for _, file := range v.wanted {
		if below, inside := strings.CutPrefix(file, strings.TrimPrefix(relative+"/", "/")); inside {
			entry := storage.Entry{Name: below, Size: v.files[file].Size, Stamp: v.files[file].digest()}
			if folder, _, isDeeper := strings.Cut(below, "/"); isDeeper {
				entry = storage.Entry{Name: folder, IsDir: true}
			}
			entries = append(entries, entry)
		}
	}
	return slices.Compact(entries), nil
}

func (r viewer) Stat(ctx context.Context, url string) (storage.Entry, error) {
	v, relative, err := findView(url)
	if err != nil {
		return storage.Entry{}, err
	}
	if file, found := v.files[relative]; found {
		return storage.Entry{Name: path.Base(url), Size: file.Size, Stamp: file.digest()}, nil
	}
	if below, _ := r.List(ctx, url); len(below) == 0 {
		return storage.Entry{}, &fs.PathError{Op: "find", Path: url, Err: fs.ErrNotExist}
	}
	return storage.Entry{Name: path.Base(url), IsDir: true}, nil
}

func (r viewer) Open(ctx context.Context, url string) (io.ReadCloser, error) {
	file, err := storage.OpenInput(ctx, r, url)
	if err != nil {
		return nil, err
	}
	return io.NopCloser(file.Stream()), nil
}

func (viewer) ReadAt(ctx context.Context, url, _ string, dst []byte, offset int64) error {
	v, relative, err := findView(url)
	if err != nil {
		return err
	}
	address := v.client.fileAddress(v.repo, v.commit, relative)
	byteRange := fmt.Sprintf("%d-%d", offset, offset+int64(len(dst))-1)
	err = v.client.retry(ctx, maxAttempts, func() (bool, error) {
		return false, v.client.get(ctx, address, byteRange, func(response *http.Response) error {
			if response.StatusCode != http.StatusPartialContent { // a mirror may ignore the range
				if _, err := io.CopyN(io.Discard, response.Body, offset); err != nil {
					return err
				}
			}
			_, err := io.ReadFull(response.Body, dst)
			return err
		})
	})
	return refuseIfInaccessible(err)
}
