package corpus

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// convertedRevision is where the Hub keeps a Parquet copy of a data set that was uploaded in another format.
const convertedRevision = "refs/convert/parquet"

func (r *reader) readFolder(ctx context.Context, folder string) error {
	var names []string
	extensions := append([]string{".txt"}, rowExtensions()...)
	err := fs.WalkDir(os.DirFS(folder), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return storage.Classify(filepath.Join(folder, name), err)
		case name != "." && entry.IsDir() && isMetadata(entry.Name()):
			return fs.SkipDir
		case !entry.IsDir() && !isMetadata(entry.Name()) && slices.Contains(extensions, extension(name)):
			names = append(names, name)
		}
		return ctx.Err()
	})
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return job.Refuse("%s: the folder has no file that ends in %s", folder, strings.Join(extensions, ", "))
	}
	// Beside other data, a CSV file is more often an index or a list of labels than text.
	isCSV := func(name string) bool { return slices.Contains(csvExtensions, extension(name)) }
	if others := slices.DeleteFunc(slices.Clone(names), isCSV); len(others) > 0 {
		names = others
	}
	for _, name := range r.inOrder(names) {
		if err := r.readFile(ctx, filepath.Join(folder, name)); err != nil {
			return err
		}
	}
	return nil
}

// isMetadata matches the files and folders that tools and people keep beside their data.
var isMetadata = regexp.MustCompile(`^([._].*|cache-.*(?i:\.arrow(\.gz)?)|state\.json|` +
	`(?i:(readme|license|dataset_(infos?|dict))(\.[^.]*)?))$`).MatchString

func (r *reader) readDataset(ctx context.Context, repo hub.Repo) error {
	client := hub.FromEnvironment()
	dataset, names, err := listParquet(ctx, client, repo)
	if err != nil {
		return fmt.Errorf("%s is not a file or folder here, and fetching it from the Hub as a data set failed: %w",
			repo, err)
	}
	if len(names) == 0 && repo.Revision == "main" {
		dataset, names, err = listParquet(ctx, client, hub.Repo{ID: repo.ID, Revision: convertedRevision})
		if err != nil && !job.IsRefusal(err) {
			return fmt.Errorf("%s: %w", repo, err)
		}
	}
	if len(names) == 0 {
		return job.Refuse("%s: the data set has no Parquet files; download it and name its folder", repo)
	}
	for _, name := range r.inOrder(names) {
		local, err := dataset.Fetch(ctx, name, r.Progress)
		if err == nil {
			err = r.readFile(ctx, local)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", repo, err)
		}
	}
	return nil
}

func listParquet(ctx context.Context, client *hub.Client, repo hub.Repo) (*hub.Dataset, []string, error) {
	dataset, err := client.OpenDataset(ctx, repo)
	if err != nil {
		return nil, nil, err
	}
	isOther := func(name string) bool { return path.Ext(name) != ".parquet" }
	return dataset, slices.DeleteFunc(dataset.Paths(), isOther), nil
}

// inOrder sorts slash-separated paths by split, and then by name.
func (p purpose) inOrder(names []string) []string {
	ranks := make(map[string]int, len(names))
	for _, name := range names {
		ranks[name] = slices.Index(p.splits, splitOf(name))
	}
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(ranks[a]-ranks[b], strings.Compare(a, b)) })
	return names
}

// splitOf returns the last split that a path names as a word, or "".
func splitOf(name string) string {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) })
	for _, word := range slices.Backward(words) {
		switch word {
		case "train", "training":
			return "train"
		case "validation", "valid", "val", "dev":
			return "validation"
		case "test", "testing", "eval":
			return "test"
		}
	}
	return ""
}
