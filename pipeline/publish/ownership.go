package publish

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// This file alone decides what may be deleted from an output or a work folder, on a disk or in a bucket.

// ownFile is a file of the old checkpoint, as it was when it was found.
type ownFile struct {
	Path  string `json:"path"`
	Stamp string `json:"stamp"`
}

// inventory tells the files of the checkpoint in a folder from the user's other files.
type inventory struct {
	*sidefiles.Folder
	// own is sorted so that the files that make the folder loadable come first.
	own        []ownFile
	hasWeights bool
}

var (
	// writtenWeights are the names that transformers writes, and requant for most models.
	writtenWeights = regexp.MustCompile(`^model(-\d+-of-\d+)?\.safetensors(\.index\.json)?$`)
	// loadedWeights are the other names that loaders open without being asked to.
	loadedWeights = regexp.MustCompile(`^((consolidated|open_clip_model|diffusion_pytorch_model)(-\d+-of-\d+)?` +
		`\.safetensors|(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?$`)
)

// takeInventory counts as a checkpoint's own its weights, its config, the files that its loaders read, and
// the copies that its report lists, unless they have been edited since. Everything else is the user's.
func takeInventory(ctx context.Context, store storage.Store, dir string) (*inventory, error) {
	inv := &inventory{Folder: sidefiles.NewFolder(ctx, store, dir)}
	listed, err := inv.readReport(ctx, store)
	if err != nil {
		return nil, err
	}
	weights, err := inv.findWeights(ctx, store, listed.WeightFiles)
	if err != nil {
		return nil, err
	}
	copies, err := inv.findCopies(ctx, store, listed.Files)
	if err != nil {
		return nil, err
	}
	inv.hasWeights = len(weights) > 0
	reports := []string{report.FileName, report.PageName, report.TableName}
	paths := slices.Concat(weights, copies, reports, inv.findLoaderFiles(listed.Files), []string{checkpoint.ConfigName})
	slices.SortFunc(paths, func(a, b string) int { return cmp.Or(byLoadOrder(b, a), cmp.Compare(a, b)) })
	for _, relative := range slices.Compact(paths) {
		if entry, _ := inv.Find(relative); inv.HasFile(relative) && !inv.isBehindMount(relative) {
			inv.own = append(inv.own, ownFile{relative, entry.Stamp})
		}
	}
	return inv, inv.Err()
}

// findWeights returns the weights files that have the usual names, or that the report lists as written.
func (inv *inventory) findWeights(ctx context.Context, store storage.Store, written []string) ([]string, error) {
	var weights []string
	for _, name := range inv.List(".") {
		// requant writes an index beside all weights, so in its outputs any others were put there by the user.
		isIndex := strings.HasSuffix(name, ".safetensors.index.json")
		isLoaded := loadedWeights.MatchString(name) && (isIndex || !inv.HasFile(report.FileName))
		if !inv.HasFile(name) || !writtenWeights.MatchString(name) && !isLoaded && !slices.Contains(written, name) {
			continue
		}
		weights = append(weights, name)
		if path.Ext(name) == ".json" {
			index, err := storage.ReadIfPresent(ctx, store, inv.Path(name))
			if err != nil {
				return nil, err
			}
			weights = append(weights, checkpoint.IndexedShards(index)...)
		}
	}
	return weights, nil
}

// findLoaderFiles returns the files that loaders read with the old checkpoint. It leaves out those that the user
// added to an output, unless they would change how the new checkpoint loads.
func (inv *inventory) findLoaderFiles(listed []report.File) []string {
	if inv.isClone() && !inv.hasWeights && !inv.HasFile(checkpoint.ConfigName) && !inv.HasFile(report.FileName) {
		return nil // a tokenizer that was pushed before its model
	}
	return slices.DeleteFunc(inv.LoaderFiles(), func(relative string) bool {
		isListed := slices.ContainsFunc(listed, func(file report.File) bool { return file.Path == relative })
		return len(listed) > 0 && !isListed && !sidefiles.AffectsAnyModel(relative)
	})
}

func (inv *inventory) isClone() bool {
	_, found := inv.Find(".git")
	return found
}

// readReport returns an empty report for a folder whose own is missing or damaged, and so lists no files.
func (inv *inventory) readReport(ctx context.Context, store storage.Store) (*report.Report, error) {
	if !inv.HasFile(report.FileName) {
		return &report.Report{}, nil
	}
	saved, err := storage.ReadIfPresent(ctx, store, inv.Path(report.FileName))
	if verdict, parseErr := report.Parse(saved); parseErr == nil {
		return verdict, err
	}
	return &report.Report{}, err
}

// findCopies returns those of the listed files that are still as requant wrote them.
func (inv *inventory) findCopies(ctx context.Context, store storage.Store, listed []report.File) ([]string, error) {
	var copies []string
	for _, file := range listed {
		isUnchanged, err := inv.holds(ctx, store, file.Path, file.SHA256)
		if err != nil {
			return nil, err
		}
		if isUnchanged && !strings.HasPrefix(file.Path, ".git/") {
			copies = append(copies, file.Path)
		}
	}
	return copies, nil
}

// holds reports whether the folder has a plain file with a given SHA-256 digest at a path.
func (inv *inventory) holds(ctx context.Context, store storage.Store, relative, digest string) (bool, error) {
	if entry, _ := inv.Find(relative); !inv.HasFile(relative) || !entry.Mode.IsRegular() {
		return false, nil
	}
	found, err := storage.SHA256(ctx, store, inv.Path(relative))
	return found == digest, err
}

func (inv *inventory) isOwn(relative string) bool {
	return slices.ContainsFunc(inv.own, func(file ownFile) bool { return file.Path == relative })
}

// isBehindMount reports whether a path lies on another filesystem that is mounted inside the folder.
func (inv *inventory) isBehindMount(relative string) bool {
	for ; relative != "."; relative = path.Dir(relative) {
		if storage.IsMountPoint(inv.Path(relative)) {
			return true
		}
	}
	return false
}

// isTaken reports whether something of the user's is at a path, or where a folder above it would have to be.
func (inv *inventory) isTaken(relative string) bool {
	for folder := path.Dir(relative); folder != "."; folder = path.Dir(folder) {
		if inv.HasFile(folder) || storage.IsMountPoint(inv.Path(folder)) {
			return true
		}
	}
	_, exists := inv.Find(relative)
	return exists && !inv.isOwn(relative)
}

// visibleUserFiles lists what the top of the folder holds, other than hidden files and the checkpoint's own.
func (inv *inventory) visibleUserFiles() []string {
	return slices.DeleteFunc(inv.List("."), func(name string) bool {
		return strings.HasPrefix(name, ".") || name == "lost+found" || inv.isOwn(name)
	})
}

// check refuses a folder that a new checkpoint may not go into.
func (inv *inventory) check(overwrite bool) error {
	dir, others := inv.Path("."), inv.visibleUserFiles()
	isClone := inv.isClone()
	isDescribed := inv.HasFile(checkpoint.ConfigName) || inv.HasFile(report.FileName) || inv.isOwn("params.json")
	isCheckpoint := inv.hasWeights && (isDescribed || len(others) == 0) || isClone && inv.isOwn(report.FileName)
	switch {
	case !isCheckpoint && len(inv.own) > 0:
		return job.Refuse("the output %s is not empty: it has %s, but no checkpoint that --overwrite could replace; "+
			"move that file or choose another folder", dir, inv.own[0].Path)
	case !isCheckpoint && !isClone && len(others) > 0:
		return job.Refuse("the output %s is not empty, and is neither a git clone nor a checkpoint that --overwrite "+
			"could replace: choose another folder", dir)
	case isCheckpoint && !overwrite:
		return job.Refuse("the output %s is not empty: it holds a checkpoint, which --overwrite would replace", dir)
	case inv.isTaken(sidefiles.AdapterConfigName):
		return job.Refuse("the output %s holds a PEFT adapter, which loaders would apply to the new weights: "+
			"move %s and the adapter's weights elsewhere", dir, sidefiles.AdapterConfigName)
	}
	return nil
}

// removeOwn deletes files of an old checkpoint, in the order given, and the folders that this leaves empty.
// A file that has changed since it was found stays.
func removeOwn(ctx context.Context, store storage.Store, dir string, files []ownFile) error {
	folder := sidefiles.NewFolder(ctx, store, dir)
	var paths []string
	for _, file := range files {
		if entry, found := folder.Find(file.Path); found && entry.Stamp == file.Stamp {
			paths = append(paths, file.Path)
		}
	}
	if err := folder.Err(); err != nil {
		return err
	}
	remove := func(relative string) error { return store.Remove(ctx, folder.Path(relative)) }
	if err := inLoadOrder(paths, remove); err != nil {
		return err
	}
	for _, file := range files {
		for parent := path.Dir(file.Path); parent != "."; parent = path.Dir(parent) {
			if entry, _ := folder.Find(parent); !entry.IsDir {
				continue
			}
			if err := remove(parent); err != nil {
				return err
			}
		}
	}
	return nil
}

// clearWork deletes what requant made in the work folder, except for the claim and its lock.
func (d *Destination) clearWork(ctx context.Context) error {
	entries, err := d.Work.Store.List(ctx, d.Work.Path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if work.IsOwnName(entry.Name) || entry.Name == intentName {
			if err := d.Work.Store.RemoveAll(ctx, storage.Join(d.Work.Path, entry.Name)); err != nil {
				return err
			}
		}
	}
	return nil
}
