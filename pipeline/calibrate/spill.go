package calibrate

import (
	"context"
	"strconv"
	"strings"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// A spill file holds the hidden states between two blocks.
const (
	spillExtension = "activations"
	// driftExtension marks those of the output, not the source.
	driftExtension = "quantized." + spillExtension
	// spillType is what the models themselves pass between blocks, and has F32's range.
	spillType = tune.StateType
)

func spillSize(config *model.Spec, windows, length int) int64 {
	batches := (windows + batchWindows(length) - 1) / batchWindows(length)
	return spill.Size(int64(windows*length)*int64(config.Hidden*spillType.Size()), batches)
}

// sweepSpills deletes the activations of the units before one. It never touches later ones,
// so an attempt that stalled and wakes takes nothing from the block that is running.
func sweepSpills(ctx context.Context, j *work.Job, before int) error {
	entries, err := j.Store.List(ctx, j.Units.Path)
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name, ".")
		if index, notNumber := strconv.Atoi(number); err == nil && notNumber == nil && index < before && strings.HasSuffix(entry.Name, "."+spillExtension) {
			err = j.Store.RemoveAll(ctx, storage.Join(j.Units.Path, entry.Name))
		}
	}
	return err
}
