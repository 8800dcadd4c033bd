package checkpoint

import (
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/paging"
)

// addFolder picks a folder's weights in the order that transformers does.
func (c *Checkpoint) addFolder() error {
	var named string
	if _, err := c.Config.Get("transformers_weights", &named); err != nil {
		return err
	}
	switch {
	case named != "" && !filepath.IsLocal(named):
		return job.Refuse("%s: transformers_weights %q is outside the model's folder", c.path(ConfigName), named)
	case named != "" && !c.Has(named) && (c.Has(IndexName) || c.Has(singleName)):
		named = "" // the key is stale, which planning refuses and validation reports
	}
	switch {
	case strings.HasSuffix(named, indexSuffix):
		return c.addIndexed(path.Clean(named))
	case named != "":
		return c.addShards([]string{c.path(named)})
	case c.Has(IndexName) || c.Has(singleName):
		return c.addConventional(singleName)
	}
	names := slices.Clone(c.names)
	switch {
	case !usesPickles(names):
		return c.addUnconventional(names)
	case c.Has(pickleName) || c.Has(pickleName+indexSuffix):
		return c.addConventional(pickleName)
	}
	return c.addSeries(slices.DeleteFunc(names, func(name string) bool { return !modelPickle.MatchString(name) }))
}

// addConventional handles a folder that has a file called single, or that file's index, or both.
func (c *Checkpoint) addConventional(single string) error {
	switch {
	case !c.Has(single + indexSuffix):
		return c.addShards([]string{c.path(single)})
	case !c.Has(single):
		return c.addIndexed(single + indexSuffix)
	}
	return c.addSingleAndIndexed(single)
}

func (c *Checkpoint) readIndex(name string) (index, error) {
	text, err := storage.ReadText(c.ctx, c.Store, c.path(name), maxIndexBytes)
	if err != nil {
		return index{}, err
	}
	listed, err := parseIndex(text)
	if err != nil {
		return index{}, job.Refuse("%s: %w", c.path(name), err)
	}
	c.index = name
	return listed, nil
}

func (c *Checkpoint) addIndexed(name string) error {
	listed, err := c.readIndex(name)
	if err != nil {
		return err
	}
	return c.addListed(listed)
}

// addListed lets the index decide between copies of a tensor. A tensor that the index forgets is kept,
// since the loaders read whole shards.
func (c *Checkpoint) addListed(listed index) error {
	var paths []string
	for _, name := range listed.shards {
		if !c.Has(name) {
			return job.Refuse("%s: missing, though %s lists it; the download or copy is incomplete", c.path(name), c.index)
		}
		paths = append(paths, c.path(name))
	}
	if err := c.openShards(paths); err != nil {
		return err
	}
	found := 0
	err := c.addTensors(func(shard int, name string) bool {
		file, isListed := listed.shardOf[name]
		if file == listed.shards[shard] {
			found++
		}
		return !isListed || file == listed.shards[shard]
	})
	if err != nil || found == len(listed.shardOf) {
		return err
	}
	var missing []string
	for tensor := range listed.shardOf {
		if c.byName[tensor] == nil {
			missing = append(missing, tensor)
		}
	}
	first := sortNames(missing)[0]
	return job.Refuse("%s: tensor %q is not in %s, where the index puts it", c.path(c.index), first, listed.shardOf[first])
}

// addSingleAndIndexed handles a folder with both a single file and an index. transformers would read
// the first and vLLM the second, so the two must be the same model.
func (c *Checkpoint) addSingleAndIndexed(name string) error {
	listed, err := c.readIndex(name + indexSuffix)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(listed.shards, c.Has) {
		// The index outlived its shards, so there is only one set of weights.
		return c.addShards([]string{c.path(name)})
	}
	if err := c.addListed(listed); err != nil || slices.Contains(listed.shards, name) {
		return err
	}
	single, err := c.openShard(c.path(name))
	if err != nil {
		return err
	}
	defer single.Close()
	differs := func(tensor *safetensors.Tensor) bool { return !sameTensor(tensor, c.byName[tensor.Name]) }
	if len(single.Tensors()) != len(c.byName) || slices.ContainsFunc(single.Tensors(), differs) {
		return job.Refuse("%s: ambiguous: %s and the shards that %s lists hold different weights; remove the stale ones",
			c.Dir, name, c.index)
	}
	return nil
}

func sameTensor(a, b *safetensors.Tensor) bool {
	if b == nil || a.DType != b.DType || !slices.Equal(a.Shape, b.Shape) {
		return false
	}
	rest := b.View()
	for ours := range slices.Chunk(a.View(), 8<<20) {
		if !paging.Equal(ours, rest[:len(ours)]) {
			return false
		}
		rest = rest[len(ours):]
	}
	return true
}

// addUnconventional handles a folder with neither model.safetensors nor its index.
func (c *Checkpoint) addUnconventional(names []string) error {
	candidates := slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return !strings.HasSuffix(name, shardSuffix) || strings.HasPrefix(name, ".") || isAdapter(name)
	})
	if others := slices.DeleteFunc(slices.Clone(candidates), isConsolidated); len(others) > 0 {
		candidates = others
	}
	if len(candidates) == 0 {
		return job.Refuse("%s: %s", c.Dir, explainNoWeights(names))
	}
	first, numbered := parseShardName(candidates[0])
	if name := first.stem + shardSuffix + indexSuffix; numbered && c.Has(name) {
		return c.addIndexed(name)
	}
	return c.addSeries(candidates)
}

// addSeries opens shards that have no index.
func (c *Checkpoint) addSeries(names []string) error {
	if err := c.checkSeries(names); err != nil {
		return err
	}
	paths := make([]string, len(names))
	for i, name := range names {
		paths[i] = c.path(name)
	}
	return c.addShards(paths)
}

// checkSeries makes sure that files named NAME-i-of-N are one whole series.
func (c *Checkpoint) checkSeries(names []string) error {
	var series shardName
	present := map[int]bool{}
	for _, name := range names {
		part, numbered := parseShardName(name)
		if !numbered {
			continue
		}
		if len(present) > 0 && (part.stem != series.stem || part.count != series.count) {
			return job.Refuse("%s: ambiguous: %s and %s belong to different sets of shards, and there is no index",
				c.Dir, series.name, name)
		}
		series, present[part.number] = part, true
	}
	// Most tools count from 1. Those that count from 0 end at N or at N-1.
	last := series.count
	if present[0] {
		last--
	}
	for number := 1; number <= last; number++ {
		if !present[number] {
			return job.Refuse("%s: shard %d of %d is missing; the download or copy is incomplete", c.Dir, number, series.count)
		}
	}
	return nil
}

func explainNoWeights(names []string) string {
	find := func(suffixes ...string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return slices.Contains(suffixes, path.Ext(name)) })
	}
	switch {
	case slices.ContainsFunc(names, isAdapter):
		return "a PEFT adapter, not a whole model; " +
			"merge it into its base model with merge_and_unload(), save that, and convert it"
	case find(".gguf"):
		return "the weights are GGUF; name the .gguf file itself if it is unquantized, " +
			"or use the safetensors release"
	case find(pickleExtensions...):
		return "no .safetensors file or " + pickleName + " in this folder; " +
			"if another PyTorch file here holds the weights, give it that name"
	case slices.Contains(names, "snapshots"):
		return "a Hub cache entry; use the model's name (ORG/NAME) or a folder under snapshots/"
	}
	return "no .safetensors file or " + pickleName + " in this folder"
}

func isAdapter(name string) bool {
	return name == "adapter_config.json" || strings.HasPrefix(name, "adapter_model.")
}

func isConsolidated(name string) bool { return strings.HasPrefix(name, "consolidated") }

type shardName struct {
	name, stem    string
	number, count int
}

var shardPattern = regexp.MustCompile(`^(.+)-(\d{1,9})-of-(\d{1,9})\.(?:safetensors|bin)$`)

func parseShardName(name string) (shardName, bool) {
	match := shardPattern.FindStringSubmatch(name)
	if match == nil {
		return shardName{}, false
	}
	number, _ := strconv.Atoi(match[2]) // nine digits always fit
	count, _ := strconv.Atoi(match[3])
	return shardName{name: name, stem: match[1], number: number, count: count}, true
}
