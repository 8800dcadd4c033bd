package sidefiles

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/requant-project/requant/storage"
)

// Why a file cannot be copied.
const (
	reasonLeaves     = "a link that leaves the model's folder"
	reasonBrokenLink = "a broken or circular link"
	reasonLinkedDir  = "a link to a folder"
	reasonSpecial    = "not a regular file"
)

// examine follows a link if it may. It describes the file to copy, or gives the reason not to.
func (f *Folder) examine(relative string) (file File, reason string) {
	entry, _ := f.Find(relative)
	if storage.IsURL(f.dir) {
		return File{Path: relative, Size: entry.Size}, ""
	}
	info, err := os.Stat(f.Path(relative))
	switch {
	case err != nil:
		return file, reasonBrokenLink
	case info.IsDir():
		return file, reasonLinkedDir
	case !info.Mode().IsRegular():
		return file, reasonSpecial
	case entry.Mode&fs.ModeSymlink != 0 && !mayFollow(f.dir, relative):
		return file, reasonLeaves
	}
	return File{Path: relative, Size: info.Size(), Mode: info.Mode().Perm()}, ""
}

// mayFollow reports whether a link's target belongs to the model. Outputs get uploaded, so a link planted in
// a cloned repository must not pull a private file into one.
func mayFollow(dir, relative string) bool {
	root, rootErr := resolve(dir)
	target, targetErr := resolve(filepath.Join(dir, relative))
	if rootErr != nil || targetErr != nil {
		return false
	}
	// A link to a file of the same name is safe. Tokenizers are often shared between models that way.
	if isLoaderName(relative) && (filepath.Base(target) == relative || isCacheBlob(target)) {
		return true
	}
	if inside, ok := below(root, target); ok {
		// git-annex keeps the real content under .git, whose other files may hold a token.
		isHidden := strings.Contains("/"+inside, "/.")
		return strings.HasPrefix(inside, ".git/annex/objects/") || !isHidden && isSameKind(relative, inside)
	}
	// In the Hub's cache, the files of a snapshot are links into a folder of blobs.
	for snapshot := root; snapshot != filepath.Dir(snapshot); snapshot = filepath.Dir(snapshot) {
		parent := filepath.Dir(snapshot)
		if filepath.Base(parent) == "snapshots" && isCacheEntry(filepath.Dir(parent)) {
			return inBlobs(filepath.Dir(parent), target) || inBlobs(filepath.Dir(filepath.Dir(parent)), target)
		}
	}
	return false
}

// isSameKind keeps a link such as LICENSE from standing for train.jsonl.
func isSameKind(link, target string) bool {
	name := filepath.Base(target)
	return IsDocument(name) || filepath.Ext(link) != "" && filepath.Ext(link) == filepath.Ext(name)
}

func isCacheEntry(dir string) bool { return strings.HasPrefix(filepath.Base(dir), "models--") }

// isCacheBlob recognizes models--ORG--NAME/blobs/HASH and the shared store's blobs/XX/HASH.
func isCacheBlob(target string) bool {
	parent := filepath.Dir(target)
	folder := filepath.Base(parent)
	if folder == "blobs" {
		return isCacheEntry(filepath.Dir(parent))
	}
	return filepath.Base(filepath.Dir(parent)) == "blobs" && strings.HasPrefix(filepath.Base(target), folder)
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
