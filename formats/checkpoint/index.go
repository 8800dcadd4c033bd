package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"path/filepath"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/formats/safetensors"
)

// The fixed file names of a model folder.
const (
	ConfigName = "config.json"
	IndexName  = singleName + indexSuffix

	tokenizerName = "tokenizer.json"
	singleName    = "model" + shardSuffix
	shardSuffix   = ".safetensors"
	indexSuffix   = ".index.json"
)

// ShardName returns the conventional name of shard i, counted from 0, of count.
func ShardName(i, count int) string {
	if count == 1 {
		return singleName
	}
	return fmt.Sprintf("model-%05d-of-%05d%s", i+1, count, shardSuffix)
}

// Index returns the content of an index file for shards, which maps file names to their tensors.
func Index(shards map[string][]safetensors.Info) []byte {
	var size int64
	weightMap := map[string]string{}
	for shard, tensors := range shards {
		for _, tensor := range tensors {
			weightMap[tensor.Name] = shard
			size += tensor.Bytes()
		}
	}
	index := map[string]any{"metadata": map[string]int64{"total_size": size}, "weight_map": weightMap}
	text, _ := json.MarshalIndent(index, "", "  ") // strings and integers always encode
	return append(text, '\n')
}

// parseIndex returns the file of each tensor, as a clean slash-separated path inside the folder.
func parseIndex(text []byte) (map[string]string, error) {
	if err := jsontext.CheckObject(text); err != nil {
		return nil, err
	}
	var weightMap []byte
	for key, value := range jsontext.Members(text) {
		if key == "weight_map" {
			weightMap = value
		}
	}
	shards := map[string]string{}
	for tensor, value := range jsontext.Members(weightMap) {
		shard, ok := jsontext.String(value)
		if !ok {
			return nil, fmt.Errorf("tensor %q: its file name is not a string", tensor)
		}
		if !filepath.IsLocal(shard) {
			return nil, fmt.Errorf("tensor %q: file %q is outside the model's folder", tensor, shard)
		}
		shard = path.Clean(shard)
		if earlier, found := shards[tensor]; found && earlier != shard {
			return nil, fmt.Errorf("tensor %q is listed twice, in %s and in %s", tensor, earlier, shard)
		}
		shards[tensor] = shard
	}
	if len(shards) == 0 {
		return nil, errors.New("weight_map is missing or lists no tensors")
	}
	return shards, nil
}
