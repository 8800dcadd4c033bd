package stream

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"github.com/requant-project/requant/storage/paging"
)

// Checksum hashes the bytes of an open file.
func Checksum(ctx context.Context, file []byte) (string, error) {
	return ChecksumPieces(ctx, int64(len(file)), func(offset int64, buffer []byte) ([]byte, error) {
		return file[offset:][:len(buffer)], nil
	})
}

// PieceReader returns len(buffer) bytes from an offset on. It may put them in the buffer.
type PieceReader func(offset int64, buffer []byte) ([]byte, error)

// ChecksumPieces is Checksum for bytes that are made piece by piece, roughly in order. It adds up the hashes of the
// pieces, each seeded by its place, so that all cores can share the work.
func ChecksumPieces(ctx context.Context, size int64, read PieceReader) (string, error) {
	const pieceSize = 4 << 20
	var sum atomic.Uint64
	err := Each(ctx, int((size+pieceSize-1)/pieceSize), func(i int, scratch *Scratch) error {
		offset := int64(i) * pieceSize
		piece, err := read(offset, scratch.Bytes[:min(pieceSize, size-offset)])
		paging.Prefetch(piece)
		defer paging.Release(piece)
		sum.Add(xxh3.HashSeed(piece, uint64(i)))
		return err
	})
	return fmt.Sprintf("%016x", sum.Load()), err
}
