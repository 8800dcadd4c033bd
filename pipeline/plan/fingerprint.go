package plan

import (
	"context"
	"fmt"
	"time"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/storage"
)

// AddFingerprint records what finished work must have been made from to be reused. Sizes and modification
// times, which the plan's Identity has, survive `cp -p` of other weights; the fingerprint does not.
//
// Calibration and a search take far longer than reading the source, so theirs is a checksum of it. Streaming uses
// each file's inode and change time, and rechecks its shards against the source when those differ.
func (p *Plan) AddFingerprint(ctx context.Context, source *checkpoint.Checkpoint) error {
	byContent := p.Calibration != nil || p.Encoding.Searches()
	parts := []string{p.Settings}
	for _, shard := range source.Shards() {
		var part string
		var err error
		switch {
		case storage.IsURL(shard.Path()):
			part = shard.Stamp() // an ETag follows the content
		case byContent:
			part, err = stream.Checksum(ctx, shard.Bytes())
		default:
			var change storage.Change
			change, err = storage.LastChange(shard.Path())
			part = fmt.Sprint(change.Inode, change.Time.UnixNano())
		}
		if err != nil {
			return err
		}
		parts = append(parts, part)
	}
	p.Fingerprint = Digest(mustMarshal(parts))
	return nil
}

// UnchangedSince reports whether none of a source's weights and quantization settings were touched after a moment.
// It stands in for the fingerprint of a unit that has none, from a work folder of version 1.
func UnchangedSince(source *checkpoint.Checkpoint, moment time.Time) (bool, error) {
	paths := source.SettingsFiles()
	for _, shard := range source.Shards() {
		paths = append(paths, shard.Path())
	}
	for _, path := range paths {
		if storage.IsURL(path) {
			continue // the plan's key has the shards' ETags
		}
		if change, err := storage.LastChange(path); err != nil || change.Time.After(moment) {
			return false, err
		}
	}
	return true, nil
}
