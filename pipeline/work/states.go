package work

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/requant-project/requant/pipeline/plan"
)

// StatesExtension marks the files that hold the hidden states between two calibrated blocks.
const StatesExtension = "activations"

// StatesFile is the path of one batch of the hidden states that a unit saves for the next. Attempts share it.
// Its name changes with the source's fingerprint, so no run reads the states of other weights.
func (j *Job) StatesFile(index int, model string, batch int) string {
	source := plan.Digest([]byte(j.Plan.Fingerprint))
	return j.Units.Named(fmt.Sprintf("%05d.%s-%s.%d.%s", index, model, source, batch, StatesExtension))
}

func isStatesFile(name string) bool { return strings.Contains(name, "."+StatesExtension) }

// RemoveStates deletes the hidden states that some units have saved.
func (u Units) RemoveStates(ctx context.Context, isSpent func(index int) bool) error {
	entries, err := u.Store.List(ctx, u.Path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name, ".")
		if index, err := strconv.Atoi(number); err != nil || !isSpent(index) || !isStatesFile(entry.Name) {
			continue
		}
		if err := u.Store.RemoveAll(ctx, u.Named(entry.Name)); err != nil {
			return err
		}
	}
	return nil
}
