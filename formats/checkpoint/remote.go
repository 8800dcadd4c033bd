package checkpoint

import (
	"context"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/requant-project/requant/storage"
)

func (c *Checkpoint) listRemote() error {
	if !storage.IsURL(c.Dir) {
		return nil
	}
	names, err := listNames(c.Dir)
	c.remote = map[string]bool{}
	for _, name := range names {
		c.remote[name] = true
	}
	return err
}

// remoteExtras is Extras for one folder of a store that has no links, but any text for a name.
func (c *Checkpoint) remoteExtras(folder string, own map[string]bool) (copied []Extra, leftOut []LeftOut, err error) {
	entries, err := storage.Any{}.List(context.Background(), strings.TrimSuffix(c.path(folder), "/."))
	slices.SortFunc(entries, func(a, b storage.Entry) int { return strings.Compare(a.Name, b.Name) })
	for _, entry := range entries {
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
