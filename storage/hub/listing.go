package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/job"
)

const (
	maxReplyBytes = 64 << 20
	maxPages      = 1000
)

// remoteFile describes one file of a commit, as the cache's trees/COMMIT.json does.
type remoteFile struct {
	Size      int64  `json:"size"`
	BlobID    string `json:"blob_id"`
	LFSSHA256 string `json:"lfs_sha256,omitempty"`
	LFSSize   int64  `json:"lfs_size,omitempty"`
	XetHash   string `json:"xet_hash,omitempty"`
}

// digest is what the content hashes to, and the name of its blob in the cache.
func (f remoteFile) digest() string { return cmp.Or(f.LFSSHA256, f.BlobID) }

// listing holds a commit's files by path.
type listing map[string]remoteFile

func (l listing) paths() []string { return slices.Sorted(maps.Keys(l)) }

// check refuses anything that is unsafe to use as a path in the cache.
func (l listing) check() error {
	for path, file := range l {
		switch {
		case !fs.ValidPath(path) || path == "." || !filepath.IsLocal(path) || strings.ContainsAny(path, "\\\x00"):
			return job.Refuse("the Hub lists the unsafe file name %q", path)
		case strings.HasPrefix(file.LFSSHA256, "*"):
			return job.Refuse("%w of %q: %s", errHiddenDigest, path, accessHint)
		case file.Size < 0 || !sha1Digest.MatchString(file.digest()) && !sha256Digest.MatchString(file.digest()):
			return job.Refuse("the Hub lists %q without a valid size and digest", path)
		}
	}
	return nil
}

// describe resolves a revision and lists its files. A commit never changes, so a cached listing is final.
func (c *Client) describe(
	ctx context.Context, repo Repo, cache cache, attempts int,
) (commit string, files listing, err error) {
	api := c.Endpoint + "/api/" + repo.kind() + "/" + repo.ID
	if commit = repo.Revision; !sha1Digest.MatchString(commit) {
		var model struct {
			SHA string `json:"sha"`
		}
		if _, err := c.getJSON(ctx, api+"/revision/"+url.PathEscape(repo.Revision), &model, attempts); err != nil {
			return "", nil, err
		}
		if commit = model.SHA; !sha1Digest.MatchString(commit) {
			return "", nil, job.Refuse("the Hub names the invalid commit %.60q", commit)
		}
	}
	if files, err = cache.readListing(commit); err == nil {
		return commit, files, nil
	}
	files = listing{}
	for page, address := 0, api+"/tree/"+commit+"?recursive=true&expand=false"; address != ""; page++ {
		if page == maxPages {
			return "", nil, job.Refuse("the list of files is over the limit of %d pages", maxPages)
		}
		var entries []treeEntry
		if address, err = c.getJSON(ctx, address, &entries, attempts); err != nil {
			return "", nil, err
		}
		for _, entry := range entries {
			if entry.Type == "file" {
				files[entry.Path] = remoteFile{
					Size: entry.Size, BlobID: entry.OID, XetHash: entry.XetHash,
					LFSSHA256: entry.LFS.OID, LFSSize: entry.LFS.Size,
				}
			}
		}
	}
	return commit, files, files.check()
}

type treeEntry struct {
	Type    string `json:"type"`
	Path    string `json:"path"`
	OID     string `json:"oid"`
	Size    int64  `json:"size"`
	XetHash string `json:"xetHash"`
	LFS     struct {
		OID  string `json:"oid"`
		Size int64  `json:"size"`
	} `json:"lfs"`
}

var nextLink = regexp.MustCompile(`<([^>]+)>\s*;\s*rel="?next"?`)

// getJSON decodes one reply, and returns the address of the next page if there is one.
func (c *Client) getJSON(ctx context.Context, address string, into any, attempts int) (next string, err error) {
	err = c.retry(ctx, attempts, func() (bool, error) {
		return false, c.get(ctx, address, "", func(response *http.Response) error {
			if err := json.NewDecoder(io.LimitReader(response.Body, maxReplyBytes)).Decode(into); err != nil {
				return fmt.Errorf("reading the Hub's reply: %w", err)
			}
			if link := nextLink.FindStringSubmatch(response.Header.Get("Link")); link != nil {
				page, err := response.Request.URL.Parse(link[1])
				if err != nil {
					return errors.New("the Hub's link to its next page is malformed")
				}
				next = page.String()
			}
			return nil
		})
	})
	return next, refuseIfInaccessible(err)
}

func (c *Client) fileAddress(repo Repo, commit, path string) string {
	base := c.Endpoint
	if repo.isDataset {
		base += "/" + repo.kind()
	}
	return base + "/" + repo.ID + "/resolve/" + commit + "/" + strings.ReplaceAll(url.PathEscape(path), "%2F", "/")
}
