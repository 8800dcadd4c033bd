package checkpoint

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/formats/safetensors"
)

// The fixed file names of a model folder.
const (
	ConfigName = "config.json"
	IndexName  = singleName + indexSuffix

	singleName  = "model" + shardSuffix
	shardSuffix = ".safetensors"
	indexSuffix = ".index.json"
)

// Index returns the content of an index file for shards, which maps file names to their tensors.
// No two tensors may share a name.
func Index(shards map[string][]safetensors.Info) []byte {
	type entry struct{ tensor, shard string }
	var entries []entry
	var size int64
	for shard, tensors := range shards {
		for _, tensor := range tensors {
			entries = append(entries, entry{tensor.Name, shard})
			size += tensor.Bytes()
		}
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.tensor, b.tensor) })
	var text bytes.Buffer
	fmt.Fprintf(&text, "{\n  \"metadata\": {\n    \"total_size\": %d\n  },\n  \"weight_map\": {", size)
	separator := ""
	var line []byte
	for _, entry := range entries {
		line = jsontext.AppendQuoted(append(append(line[:0], separator...), "\n    "...), entry.tensor)
		line = jsontext.AppendQuoted(append(line, ": "...), entry.shard)
		text.Write(line)
		separator = ","
	}
	text.WriteString("\n  }\n}\n")
	return text.Bytes()
}

// index says which shard holds each tensor.
type index struct {
	shards  []string          // clean slash-separated paths inside the folder, in natural order
	shardOf map[string]string // by tensor name
}

func parseIndex(text []byte) (index, error) {
	var parsed index
	var err error
	reader := jsontext.NewReader(text)
	for key := range reader.Members() {
		if string(key) != "weight_map" {
			reader.Value()
		} else if parsed, err = readWeightMap(reader); err != nil {
			break
		}
	}
	if err = cmp.Or(reader.Finish(), err); err == nil && len(parsed.shardOf) == 0 {
		err = errors.New("weight_map is missing or lists no tensors")
	}
	return parsed, err
}

func readWeightMap(reader *jsontext.Reader) (index, error) {
	shardOf, cleaned := map[string]string{}, map[string]string{}
	for tensor := range reader.Members() {
		written, ok := jsontext.Unquote(reader.Value())
		if !ok {
			return index{}, fmt.Errorf("tensor %q: its file name is not a string", tensor)
		}
		shard, isKnown := cleaned[string(written)]
		if !isKnown {
			if !filepath.IsLocal(string(written)) {
				return index{}, fmt.Errorf("tensor %q: file %q is outside the model's folder", tensor, written)
			}
			shard = path.Clean(string(written))
			cleaned[string(written)] = shard
		}
		if earlier, found := shardOf[string(tensor)]; found && earlier != shard {
			return index{}, fmt.Errorf("tensor %q is listed twice, in %s and in %s", tensor, earlier, shard)
		}
		shardOf[string(tensor)] = shard
	}
	return index{shards: slices.Compact(sortNames(slices.Collect(maps.Values(cleaned)))), shardOf: shardOf}, nil
}
