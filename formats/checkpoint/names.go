package checkpoint

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// WeightNames is the stem of the names under which a loader looks for weights. The empty one means "model".
type WeightNames string

func (n WeightNames) stem() string { return cmp.Or(string(n), "model") }

// Shard returns the name of shard i, counted from 0, of count.
func (n WeightNames) Shard(i, count int, extension string) string {
	if count == 1 {
		return n.stem() + extension
	}
	return fmt.Sprintf("%s-%05d-of-%05d%s", n.stem(), i+1, count, extension)
}

// Index returns the name of the index.
func (n WeightNames) Index() string { return n.stem() + shardSuffix + indexSuffix }

// OutputNames returns the names that an output needs to load where the checkpoint does.
func (c *Checkpoint) OutputNames() WeightNames {
	first := filepath.Base(c.shards[0].Path())
	_, isTransformers := c.Config.Raw("model_type")
	_, isDiffusers := c.Config.Raw("_class_name")
	switch {
	case c.Dir == "":
		return ""
	case strings.HasPrefix(first, "diffusion_pytorch_model") && (isDiffusers || !isTransformers):
		return "diffusion_pytorch_model"
	case strings.HasPrefix(first, "open_clip_model"):
		return "open_clip_model"
	case isConsolidated(first) && !isTransformers:
		return "consolidated"
	}
	return ""
}

// WeightFiles returns the shards and their index, as slash-separated paths inside the folder.
func (c *Checkpoint) WeightFiles() []string {
	files := []string{c.index}
	for _, shard := range c.shards {
		if relative, err := filepath.Rel(c.Dir, shard.Path()); err == nil {
			files = append(files, filepath.ToSlash(relative))
		}
	}
	return files
}

// IndexedShards returns the weights files that an index lists. A damaged index lists none.
func IndexedShards(text []byte) []string {
	listed, err := parseIndex(text)
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(listed.shards, func(name string) bool {
		return path.Ext(name) != shardSuffix && path.Ext(name) != ".bin"
	})
}

var settingsFiles = []string{
	"hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json", "params.json",
}

// SettingsFiles returns the paths of the files beside the config that may say how the weights are to be read.
func (c *Checkpoint) SettingsFiles() (paths []string) {
	for _, name := range settingsFiles {
		if c.Has(name) {
			paths = append(paths, c.path(name))
		}
	}
	return paths
}

// SettingsDigest covers the SettingsFiles, as Identity does the shards and the config.
func (c *Checkpoint) SettingsDigest() (string, error) {
	digest := sha256.New()
	for _, path := range c.SettingsFiles() {
		text, err := storage.ReadText(c.ctx, c.Store, path, maxConfigBytes)
		if err != nil && !job.IsRefusal(err) { // a damaged file is refused by whoever needs it
			return "", err
		}
		fmt.Fprintf(digest, "%s %q\n", filepath.Base(path), text)
	}
	return hex.EncodeToString(digest.Sum(nil)[:12]), nil
}
