package container

import (
	"cmp"
	"context"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/storage"
)

// folder is what transformers saves: safetensors shards beside their index and a config.json.
type folder struct{}

func (folder) IsSelfContained() bool { return false }

func (folder) Open(ctx context.Context, store storage.Reader, dir string, files []string) (*codec.Model, error) {
	return reader.Open(checkpoint.OpenFiles(ctx, store, dir, files))
}

func (folder) Assemble(_ *codec.Model, tensors []*safetensors.Tensor) ([][]byte, error) {
	var infos []safetensors.Info
	for _, stored := range tensors {
		infos = append(infos, stored.Info)
	}
	layout, err := safetensors.NewLayout(infos)
	if err != nil {
		return nil, err
	}
	byOffset := func(a, b *safetensors.Tensor) int { return cmp.Compare(layout.Offsets[a.Name], layout.Offsets[b.Name]) }
	file := [][]byte{layout.Header}
	for _, stored := range slices.SortedFunc(slices.Values(tensors), byOffset) {
		file = append(file, stored.View())
	}
	return file, nil
}

func (folder) Metadata(names checkpoint.WeightNames, shards [][]safetensors.Info, config string) map[string][]byte {
	byName := map[string][]safetensors.Info{}
	for index, tensors := range shards {
		byName[names.Shard(index, len(shards), Default)] = tensors
	}
	files := map[string][]byte{names.Index(): checkpoint.Index(byName)}
	if config != "" {
		files[checkpoint.ConfigName] = []byte(config)
	}
	return files
}
