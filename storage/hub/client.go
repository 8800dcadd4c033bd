package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/job"
)

const parallelFiles = 4

// Client downloads models and data sets. Start from FromEnvironment.
type Client struct {
	Endpoint string // the Hub's address
	Token    string // sent to Endpoint only
	CacheDir string
	Offline  bool // use the cache and no network
	// Keep picks the files to download from a repository's slash-separated paths. Nil keeps them all.
	Keep func(paths []string) []string
	// Need picks, from the files to download, those that a cached snapshot must have to stand in for the Hub.
	// Nil needs them all.
	Need func(paths []string) []string

	StallTimeout time.Duration // how long a request may go without receiving anything
	RetryDelay   time.Duration // before the first retry; it doubles with each that makes no progress

	tokenFile  string // where Token was read from, if it was
	rangeBytes int64  // the most that one request asks for; 0 means defaultRangeBytes
}

// FromEnvironment configures a client from the variables that huggingface_hub reads.
func FromEnvironment() *Client {
	userHome, _ := os.UserHomeDir() // without one, the cache is under the working directory
	pathIn := func(variable string) string {
		value := os.Getenv(variable)
		if value == "~" || strings.HasPrefix(value, "~/") {
			return userHome + value[1:]
		}
		return value
	}
	userCache := cmp.Or(pathIn("XDG_CACHE_HOME"), filepath.Join(userHome, ".cache"))
	home := cmp.Or(pathIn("HF_HOME"), filepath.Join(userCache, "huggingface"))
	token := cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))
	tokenFile := ""
	if token == "" {
		tokenFile = cmp.Or(pathIn("HF_TOKEN_PATH"), filepath.Join(home, "token"))
	}
	offline := cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE"))
	stallSeconds, _ := strconv.ParseInt(os.Getenv("HF_HUB_DOWNLOAD_TIMEOUT"), 10, 32)
	client := &Client{
		Endpoint:     strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"),
		Token:        strings.TrimSpace(token),
		CacheDir:     cmp.Or(pathIn("HF_HUB_CACHE"), pathIn("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")),
		Offline:      slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(offline)),
		StallTimeout: time.Duration(max(stallSeconds, 30)) * time.Second,
		RetryDelay:   500 * time.Millisecond,
		tokenFile:    tokenFile,
	}
	client.Token = client.currentToken()
	return client
}

// Download brings a repository's files into the cache and returns the absolute path of its snapshot. It
// resumes partial files and checks every new file against the Hub's digest. When the Hub cannot be reached
// or denies access, a cached snapshot with the needed files is used.
//
// progress may be nil. It gets bytes held and bytes wanted, from one goroutine at a time, and is also
// called while another process holds a file's lock.
func (c *Client) Download(ctx context.Context, repo Repo, progress func(done, total int64)) (string, error) {
	cache, err := c.cacheOf(repo)
	if err != nil {
		return "", err
	}
	cached, cacheErr := cache.snapshotWith(repo.Revision, c.needed)
	commit, files, err := c.resolve(ctx, repo, cache, cacheErr)
	if files != nil {
		cached, err = cache.snapshot(commit), explainPermission(c.fetchSnapshot(ctx, repo, cache, commit, files, progress))
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", repo, err)
	}
	return cached, nil
}

func (c *Client) cacheOf(repo Repo) (cache, error) {
	if !repo.valid() {
		return cache{}, job.Refuse("%q is not a Hub name of the form ORG/NAME[@REVISION]", repo)
	}
	root, err := filepath.Abs(c.CacheDir)
	return cache{root: root, entry: repo.kind() + "--" + strings.ReplaceAll(repo.ID, "/", "--")}, err
}

// resolve asks the Hub for a revision's commit and files. cacheErr is nil if the cache can stand in for the Hub.
// The listing is nil when it has to.
func (c *Client) resolve(ctx context.Context, repo Repo, cache cache, cacheErr error) (string, listing, error) {
	attempts := maxAttempts
	switch {
	case c.Offline && cacheErr != nil:
		return "", nil, cache.markUnknown(job.Refuse("offline mode is on (HF_HUB_OFFLINE), and %w", cacheErr))
	case c.Offline:
		return "", nil, nil
	case cacheErr == nil:
		attempts = 1 // so as not to keep the user waiting
	}
	commit, files, err := c.describe(ctx, repo, cache, attempts)
	switch {
	case err == nil:
		return commit, files, nil
	case cacheErr == nil && canUseCache(ctx, err):
		return "", nil, nil
	case cacheErr != nil && !job.IsRefusal(err) && ctx.Err() == nil:
		err = fmt.Errorf("%w, and %w", err, cacheErr)
	}
	return "", nil, cache.markUnknown(err)
}

func explainPermission(err error) error {
	if errors.Is(err, os.ErrPermission) {
		return job.Refuse("%w; set HF_HOME to a folder that you can write to", err)
	}
	return err
}

// fetchSnapshot writes the listing first and the ref last, so that an interrupted download is seen to be
// incomplete and leaves an older snapshot usable.
func (c *Client) fetchSnapshot(
	ctx context.Context, repo Repo, cache cache, commit string, files listing, progress func(done, total int64),
) error {
	wanted := c.wanted(files)
	if len(wanted) == 0 {
		return job.Refuse("the repository has no usable files")
	}
	meter := &meter{report: progress, held: map[string]int64{}}
	var missing []string
	for _, path := range wanted {
		meter.total += files[path].Size
		if !hasSize(cache.link(commit, path), files[path].Size) {
			missing = append(missing, path)
		} else {
			meter.done += files[path].Size
		}
	}
	// A cache that lacks nothing may be read-only.
	if err := cache.writeListing(ctx, commit, files); err != nil && len(missing) > 0 {
		return err
	}
	if err := cache.checkRoom(ctx, files, missing); err != nil {
		return err
	}
	meter.set("", 0)
	var hasReceived atomic.Bool
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelFiles)
	for _, path := range missing {
		group.Go(func() error {
			transfer := transfer{
				client: c, file: files[path], address: c.fileAddress(repo, commit, path),
				hasReceived: &hasReceived, onSize: func(size int64) { meter.set(path, size) },
			}
			if err := transfer.downloadAndLink(ctx, cache, cache.link(commit, path)); err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
			return nil
		})
	}
	switch err := group.Wait(); {
	case err == nil:
		return cache.writeRef(ctx, repo.Revision, commit)
	case hasReceived.Load():
		return err // the Hub served us before, so a denial means an expired token, and the step is retried
	default:
		return refuseIfInaccessible(err)
	}
}

func (c *Client) wanted(files listing) []string {
	if c.Keep == nil {
		return files.paths()
	}
	return c.Keep(files.paths())
}

func (c *Client) needed(files listing) []string {
	if c.Need == nil {
		return c.wanted(files)
	}
	return c.Need(c.wanted(files))
}
