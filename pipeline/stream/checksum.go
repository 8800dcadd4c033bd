package stream

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"github.com/requant-project/requant/formats/safetensors"
)

// Checksum adds up the hashes of a file's pieces, each seeded by its place, so that all cores can share the work.
func Checksum(ctx context.Context, shard *safetensors.File) (string, error) {
	const pieceSize = 4 << 20
	data := shard.Bytes()
	var sum atomic.Uint64
	err := Each(ctx, (len(data)+pieceSize-1)/pieceSize, func(i int, _ *Scratch) error {
		piece := data[i*pieceSize : min((i+1)*pieceSize, len(data))]
		safetensors.Prefetch(piece)
		defer safetensors.Release(piece)
		sum.Add(xxh3.HashSeed(piece, uint64(i)))
		return nil
	})
	return fmt.Sprintf("%016x", sum.Load()), err
}
