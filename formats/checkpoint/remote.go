package checkpoint

import (
	"context"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/storage"
)

// listRemote returns what a remote folder holds, by name.
func listRemote(ctx context.Context, dir string) (map[string]storage.Entry, error) {
	entries, err := storage.Any{}.List(ctx, dir)
	if err != nil {
		return nil, inputfile.Classify(dir, err)
	}
	listing := make(map[string]storage.Entry, len(entries))
	for _, entry := range entries {
		listing[entry.Name] = entry
	}
	return listing, nil
}
