// Package hub downloads models and data sets from the Hugging Face Hub into the cache that huggingface_hub
// keeps, in the same layout and under the same locks, so that each reuses the other's files.
package hub

import (
	"regexp"
	"strings"
)

// Repo names a model or a data set on the Hub.
type Repo struct {
	ID       string // ORG/NAME
	Revision string // a branch, a tag, refs/pr/N or a commit

	isDataset bool
}

// kind is the repository's type, as addresses and the cache spell it.
func (r Repo) kind() string {
	if r.isDataset {
		return "datasets"
	}
	return "models"
}

var (
	repoPart     = regexp.MustCompile(`^\w([\w.-]{0,94}\w)?$`)
	revisionPath = regexp.MustCompile(`^\w[\w.+-]*(/\w[\w.+-]*)*$`)
	sha1Digest   = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Digest = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// Parse reads ORG/NAME[@REVISION] by the Hub's rules for names. The revision defaults to main. A relative
// path can have the same form, so callers look on disk first.
func Parse(source string) (Repo, bool) {
	id, revision, pinned := strings.Cut(source, "@")
	if !pinned {
		revision = "main"
	}
	repo := Repo{ID: id, Revision: revision}
	if !repo.valid() {
		return Repo{}, false
	}
	return repo, true
}

// valid also makes sure that the names are safe to use in paths.
func (r Repo) valid() bool {
	organization, name, _ := strings.Cut(r.ID, "/")
	return repoPart.MatchString(organization) && repoPart.MatchString(name) && revisionPath.MatchString(r.Revision) &&
		!strings.Contains(r.ID, "--") && !strings.Contains(r.ID+"@"+r.Revision, "..") &&
		!strings.HasSuffix(name, ".git") && !strings.HasSuffix(name, ".safetensors") && name != "pytorch_model.bin"
}

// String returns the form that Parse reads.
func (r Repo) String() string {
	if r.Revision == "main" {
		return r.ID
	}
	return r.ID + "@" + r.Revision
}
