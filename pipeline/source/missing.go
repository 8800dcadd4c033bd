package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// notHere follows a name in the message of a worker that has found it neither on its disk nor on the Hub.
const notHere = " is not a file or folder here"

// fileExtensions end the names of files that users give, and rarely those of repositories.
var fileExtensions = strings.Fields(".txt .json .jsonl .ndjson .csv .tsv .parquet .arrow .gz .bin .pt .gguf")

// ExplainMissing rewords the failure to open a name that is probably a mistyped path. Other errors, and nil,
// pass unchanged. It tells nothing about files outside roots.
func ExplainMissing(name string, err error, roots *storage.Roots) error {
	if err == nil || name == "" || storage.IsURL(name) || errors.Is(err, context.Canceled) || !isMissing(name) {
		return err
	}
	unknown, wasSentToHub := errors.AsType[hub.UnknownError](err)
	if !wasSentToHub && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	question := didYouMean(name, roots)
	switch {
	case !wasSentToHub && question == "", wasSentToHub && !looksLocal(name, roots):
		return err
	case !wasSentToHub:
		return fmt.Errorf("%w%s", err, question)
	}
	missing := name + ": no such file or folder" + question
	if question == "" {
		missing += "."
	}
	if unknown.IsAbsent {
		return job.Refuse("%s The Hub has no public repository of that name either", missing)
	}
	err = fmt.Errorf("%s Looking for it on the Hub failed too: %w", missing, unknown)
	if question != "" {
		return job.Refuse("%w", err) // a typo is likelier than a Hub that will answer if asked again
	}
	return err
}

// ExplainFailure is ExplainMissing for the error of a job whose worker may have had another working directory.
func ExplainFailure(err error, names ...string) error {
	for _, name := range names {
		_, onHub := OnHub(name)
		if onHub && err != nil && strings.Contains(err.Error(), name+notHere) && looksLocal(name, nil) {
			return fmt.Errorf("%s: no such file or folder%s\nThe worker said: %w", name, didYouMean(name, nil), err)
		}
	}
	return err
}

// HubNote warns that a name which looks like a path will be taken for one on the Hub. It is "" for any other name.
func HubNote(name string, roots *storage.Roots) string {
	if _, onHub := OnHub(name); !onHub || !looksLocal(name, roots) {
		return ""
	}
	return name + notHere + ", so the job would look for it on the Hub" + cmp.Or(didYouMean(name, roots), ".")
}

func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// looksLocal reports whether a name of the form ORG/NAME was probably meant as a path.
func looksLocal(name string, roots *storage.Roots) bool {
	if strings.Contains(name, "@") {
		return false
	}
	folder, _, _ := strings.Cut(name, "/")
	info, err := os.Stat(folder)
	isInFolder := err == nil && info.IsDir() && roots.Allow(folder) == nil
	isFileName := slices.Contains(fileExtensions, strings.ToLower(filepath.Ext(name)))
	return isInFolder || isFileName || didYouMean(name, roots) != ""
}

// didYouMean returns the end of a sentence that offers a near match of a path, or "".
func didYouMean(path string, roots *storage.Roots) string {
	if match := nearMatch(filepath.Clean(path)); match != "" && roots.Allow(match) == nil {
		return "; did you mean " + match + "?"
	}
	return ""
}

// nearMatch corrects each missing part of a path to the closest name in its folder. It returns "" if none is close.
func nearMatch(path string) string {
	if !isMissing(path) {
		return path
	}
	parent, wanted := filepath.Dir(path), strings.ToLower(filepath.Base(path))
	if parent == path {
		return ""
	}
	folder := nearMatch(parent)
	if folder == "" {
		return ""
	}
	if exact := filepath.Join(folder, filepath.Base(path)); !isMissing(exact) {
		return exact
	}
	entries, _ := os.ReadDir(folder) // an unreadable folder offers nothing
	match, allowed := "", min(2, len(wanted)/3)
	for _, entry := range entries {
		name := strings.ToLower(entry.Name())
		distance := levenshtein.ComputeDistance(wanted, name)
		if strings.TrimSuffix(name, filepath.Ext(name)) == wanted { // only the extension is left out
			distance = min(distance, allowed)
		}
		if distance <= allowed {
			match, allowed = filepath.Join(folder, entry.Name()), distance-1
		}
	}
	return match
}
