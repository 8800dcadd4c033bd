package checkpoint

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/requant-project/requant/formats/internal/inputfile"
)

// Extra is a file that a converted folder gets a byte-equal copy of.
type Extra struct {
	Path string `json:"path"` // relative to the folder, with slashes
	Size int64  `json:"size"`
}

// LeftOut is a file or folder that a converted folder does not get.
type LeftOut struct {
	Path   string `json:"path"` // relative to the folder, with slashes
	Reason string `json:"reason"`
}

// Extras sorts everything in the folder, apart from the shards, their index and the config, into what a
// conversion copies and what it leaves out. Both lists are in the order of a walk by name.
func (c *Checkpoint) Extras() (copied []Extra, leftOut []LeftOut, err error) {
	if c.Dir == "" {
		return nil, nil, nil
	}
	own := map[string]bool{c.path("."): true, c.path(ConfigName): true, c.path(c.index): true}
	for _, shard := range c.shards {
		own[shard.Path()], own[filepath.Clean(shard.Path())] = true, true
	}
	if c.remote != nil {
		return c.remoteExtras(".", own)
	}
	root, err := resolve(c.Dir)
	if err != nil {
		return nil, nil, inputfile.Classify(c.Dir, err)
	}
	err = filepath.WalkDir(root, func(location string, entry fs.DirEntry, err error) error {
		if err != nil {
			return inputfile.Classify(location, err)
		}
		relative, err := filepath.Rel(root, location)
		if relative = filepath.ToSlash(relative); err != nil || own[c.path(relative)] {
			return err
		}
		var size int64
		reason := reasonForEntry(relative)
		if reason == "" && !entry.IsDir() {
			if size, reason, err = examineFile(root, relative, entry); err != nil {
				return inputfile.Classify(location, err)
			}
		}
		switch {
		case reason != "":
			leftOut = append(leftOut, LeftOut{Path: relative, Reason: reason})
			if entry.IsDir() {
				return filepath.SkipDir
			}
		case !entry.IsDir():
			copied = append(copied, Extra{Path: relative, Size: size})
		}
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	return copied, leftOut, nil
}

// examineFile returns the size of a file to copy, or the reason not to.
func examineFile(root, relative string, entry fs.DirEntry) (size int64, reason string, err error) {
	location := filepath.Join(root, relative)
	isLink := entry.Type()&fs.ModeSymlink != 0
	if isLink {
		if location, err = resolve(location); err != nil {
			return 0, reasonBrokenLink, nil
		}
	}
	info, err := os.Stat(location)
	switch {
	case err != nil:
		return 0, "", err
	case info.IsDir():
		return 0, reasonLinkedDir, nil
	case !info.Mode().IsRegular():
		return 0, reasonSpecial, nil
	case isWeightFile(relative, info.Size()):
		return 0, reasonSecondCopy, nil
	case isLink && !mayFollow(root, relative, location):
		return 0, reasonLeaves, nil
	}
	return info.Size(), "", nil
}

// mayFollow reports whether a link's target belongs to the model. Outputs get uploaded, so a link planted in
// a cloned repository must not pull a private file into one.
func mayFollow(root, relative, target string) bool {
	if inside, ok := below(root, target); ok {
		// The folder's own .git/config or .env may hold a token. git-annex keeps real content under .git.
		top, _, _ := strings.Cut(inside, "/")
		return reasonForEntry(top) != reasonToolState && reasonForEntry(inside) != reasonToolState ||
			strings.HasPrefix(inside, ".git/annex/objects/")
	}
	// Tokenizer files are often shared between models: under the same name, or from any Hub cache entry.
	if tokenizerFile.MatchString(relative) && (filepath.Base(target) == relative || isCacheBlob(target)) {
		return true
	}
	for snapshot := root; snapshot != filepath.Dir(snapshot); snapshot = filepath.Dir(snapshot) {
		if parent := filepath.Dir(snapshot); filepath.Base(parent) == "snapshots" && isCacheEntry(filepath.Dir(parent)) {
			return inBlobs(filepath.Dir(parent), target) || inBlobs(filepath.Dir(filepath.Dir(parent)), target)
		}
	}
	return false
}

func isCacheEntry(dir string) bool { return strings.HasPrefix(filepath.Base(dir), "models--") }

// isCacheBlob recognizes models--ORG--NAME/blobs/HASH and the shared store's blobs/XX/HASH.
func isCacheBlob(target string) bool {
	parent := filepath.Dir(target)
	if filepath.Base(parent) == "blobs" {
		return isCacheEntry(filepath.Dir(parent))
	}
	return filepath.Base(filepath.Dir(parent)) == "blobs" && strings.HasPrefix(filepath.Base(target), filepath.Base(parent))
}

func inBlobs(dir, target string) bool {
	blobs, err := resolve(filepath.Join(dir, "blobs"))
	_, inside := below(blobs, target)
	return err == nil && inside
}

func below(dir, target string) (relative string, ok bool) {
	relative, err := filepath.Rel(dir, target)
	return filepath.ToSlash(relative), err == nil && filepath.IsLocal(relative)
}

func resolve(location string) (string, error) {
	absolute, err := filepath.Abs(location)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(absolute)
}
