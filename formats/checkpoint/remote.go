package checkpoint

import (
	"context"
	"io/fs"
	"maps"
	"path"
	"slices"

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

// remoteExtras is Extras for one folder of a store that has no links, but any text for a name.
func (c *Checkpoint) remoteExtras(folder string, own map[string]bool) (copied []Extra, leftOut []LeftOut, err error) {
	listing := c.remote
	if folder != "." {
		listing, err = listRemote(c.ctx, c.path(folder))
	}
	for _, name := range slices.Sorted(maps.Keys(listing)) {
		entry := listing[name]
		relative := path.Join(folder, entry.Name)
		switch reason := reasonForEntry(relative); {
		case !fs.ValidPath(entry.Name) || entry.Name == ".":
			leftOut = append(leftOut, LeftOut{Path: folder + "/" + entry.Name, Reason: reasonSpecial})
		case own[c.path(relative)]:
		case reason != "":
			leftOut = append(leftOut, LeftOut{Path: relative, Reason: reason})
		case entry.IsDir:
			copiedBelow, leftOutBelow, err := c.remoteExtras(relative, own)
			if err != nil {
				return nil, nil, err
			}
			copied, leftOut = append(copied, copiedBelow...), append(leftOut, leftOutBelow...)
		case isWeightFile(relative, entry.Size):
			leftOut = append(leftOut, LeftOut{Path: relative, Reason: reasonSecondCopy})
		default:
			copied = append(copied, Extra{Path: relative, Size: entry.Size})
		}
	}
	return copied, leftOut, err
}
