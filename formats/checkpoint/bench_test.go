package checkpoint

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/storage"
)

// manyTensors spreads tiny tensors with the names of a mixture of experts over ten shards.
func manyTensors(count int) map[string][]safetensors.Info {
	shards := map[string][]safetensors.Info{}
	for i := range count {
		shard, name := WeightNames("").Shard(10*i/count, 10,
			".safetensors"), fmt.Sprintf("model.layers.%d.mlp.experts.%d.down_proj.weight", i/1500, i%1500)
		shards[shard] = append(shards[shard], safetensors.Info{Name: name, DType: safetensors.BF16, Shape: []int{2, 2}})
	}
	return shards
}

func BenchmarkOpen(b *testing.B) {
	for _, count := range []int{1000, 90_000} {
		dir, shards := b.TempDir(), manyTensors(count)
		files := map[string][]byte{IndexName: Index(shards)}
		for name, tensors := range shards {
			var content bytes.Buffer
			if err := safetensors.Write(&content, tensors, func(info safetensors.Info) []byte {
				return make([]byte, info.Bytes())
			}); err != nil {
				b.Fatal(err)
			}
			files[name] = content.Bytes()
		}
		for name, content := range files {
			if err := os.WriteFile(filepath.Join(dir, name), content, 0o644); err != nil {
				b.Fatal(err)
			}
		}
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				model, err := Open(b.Context(), storage.Any{}, dir)
				if err != nil {
					b.Fatal(err)
				}
				model.Close()
			}
		})
	}
}

func BenchmarkWrite90000(b *testing.B) {
	shards := manyTensors(90_000)
	b.Run("index", func(b *testing.B) {
		for b.Loop() {
			Index(shards)
		}
	})
	b.Run("headers", func(b *testing.B) {
		for b.Loop() {
			for _, tensors := range shards {
				if _, err := safetensors.NewLayout(tensors); err != nil {
					b.Fatal(err)
				}
			}
		}
	})
}
