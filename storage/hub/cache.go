package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const listingVersion = 1

// cache is one repository's part of the Hub cache.
type cache struct {
	root  string
	entry string // models--ORG--NAME or datasets--ORG--NAME
}

type listingFile struct {
	Version int     `json:"format_version"`
	Files   listing `json:"files"`
}

func (c cache) path(parts ...string) string {
	return filepath.Join(c.root, c.entry, filepath.Join(parts...))
}

func (c cache) snapshot(commit string) string   { return c.path("snapshots", commit) }
func (c cache) link(commit, path string) string { return c.path("snapshots", commit, path) }
func (c cache) blob(digest string) string       { return c.path("blobs", digest) }
func (c cache) lock(digest string) string {
	return filepath.Join(c.root, ".locks", c.entry, digest+".lock")
}

func (c cache) readListing(commit string) (listing, error) {
	text, err := os.ReadFile(c.path("trees", commit+".json"))
	if err != nil {
		return nil, err
	}
	var file listingFile
	if err := json.Unmarshal(text, &file); err != nil || file.Version != listingVersion || len(file.Files) == 0 {
		return nil, errors.New("its list of files is damaged")
	}
	return file.Files, file.Files.check()
}

// writeListing records which files a commit has, unless that is known already.
func (c cache) writeListing(ctx context.Context, commit string, files listing) error {
	if _, err := c.readListing(commit); err == nil {
		return nil
	}
	text, err := json.MarshalIndent(listingFile{Version: listingVersion, Files: files}, "", " ")
	if err != nil {
		return err
	}
	return writeFile(ctx, c.path("trees", commit+".json"), text)
}

func (c cache) writeRef(ctx context.Context, revision, commit string) error {
	if c.commitOf(revision) == commit {
		return nil
	}
	return writeFile(ctx, c.path("refs", revision), []byte(commit))
}

// commitOf returns the commit that a revision last stood for, or "".
func (c cache) commitOf(revision string) string {
	if sha1Digest.MatchString(revision) {
		return revision
	}
	text, _ := os.ReadFile(c.path("refs", revision)) // no ref means no commit
	if commit := strings.TrimSpace(string(text)); sha1Digest.MatchString(commit) {
		return commit
	}
	return ""
}

// snapshotWith returns a revision's folder if every wanted file is there, and else says what is lacking.
func (c cache) snapshotWith(revision string, wanted func(listing) []string) (string, error) {
	commit := c.commitOf(revision)
	snapshot := c.snapshot(commit)
	if _, err := os.Stat(snapshot); commit == "" || err != nil {
		return "", fmt.Errorf("the model is not in the cache at %s", c.root)
	}
	files, err := c.readListing(commit)
	if errors.Is(err, fs.ErrNotExist) {
		err = c.checkUnlisted(snapshot)
	} else if err == nil {
		err = c.checkListed(commit, files, wanted(files))
	}
	if err != nil {
		return "", fmt.Errorf("the cached copy is incomplete: %w; to use it as it is, name its folder, %s", err, snapshot)
	}
	return snapshot, nil
}

func (c cache) checkListed(commit string, files listing, wanted []string) error {
	for _, path := range wanted {
		if !hasSize(c.link(commit, path), files[path].Size) {
			return fmt.Errorf("%s is missing or cut short", path)
		}
	}
	return nil
}

// checkUnlisted judges a snapshot that older versions of huggingface_hub left without a listing, by the
// signs of an unfinished download. Its shards are checked against their index when it is opened.
func (c cache) checkUnlisted(snapshot string) error {
	if partial, _ := fs.Glob(os.DirFS(c.path("blobs")), "*"+incompleteSuffix); len(partial) > 0 {
		return errors.New("a download was interrupted")
	}
	has := func(pattern string) bool {
		found, _ := fs.Glob(os.DirFS(snapshot), pattern)
		return len(found) > 0
	}
	switch {
	case !has("config.json"):
		return errors.New("it has no config.json")
	case !has("*.safetensors") && !has("pytorch_model*.bin"):
		return errors.New("it has no *.safetensors or pytorch_model*.bin")
	}
	return fs.WalkDir(os.DirFS(snapshot), ".", func(path string, _ fs.DirEntry, err error) error {
		if _, statErr := os.Stat(filepath.Join(snapshot, path)); err == nil && statErr != nil {
			return fmt.Errorf("%s is missing", path)
		}
		return err
	})
}

// checkRoom fails if the cache's disk cannot take those of the files that it does not hold yet.
func (c cache) checkRoom(ctx context.Context, files listing, paths []string) error {
	missing := map[string]int64{} // by blob, which equal files share
	for _, path := range paths {
		if file := files[path]; !hasSize(c.blob(file.digest()), file.Size) {
			missing[file.digest()] = max(0, file.Size-reusableBytes(c.blob(file.digest())))
		}
	}
	var needed int64
	for _, size := range missing {
		needed += size
	}
	room, err := storage.Disk{}.Room(ctx, c.path())
	if err != nil || needed <= room {
		return nil // a disk that cannot say is found to be full by writing to it
	}
	return fmt.Errorf("%w: the download needs %v, and the cache at %s has %v free; "+
		"free some, or set HF_HOME to a larger disk",
		syscall.ENOSPC, job.ByteSize(needed), c.root, job.ByteSize(room))
}

func hasSize(path string, size int64) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() == size
}

func writeFile(ctx context.Context, path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	return storage.WriteFile(ctx, storage.Disk{}, path, data)
}
