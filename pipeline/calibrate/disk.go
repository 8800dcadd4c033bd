package calibrate

import (
	"math"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/quant"
)

// smallestRoom is what a job may always keep in its work folder beyond its output, however small the source.
const smallestRoom = 256 << 20

// disk is the space that calibration's files take.
type disk struct {
	layers int64
	// states is the hidden states between two blocks, for all the windows.
	states int64
	// batchStates and batchGradients are one batch's, between two blocks.
	batchStates, batchGradients int64
	// blocks is the finished units of all the blocks.
	blocks int64
}

func newDisk(spec *model.Spec, windows, length int, units []plan.Unit) disk {
	size := func(windows int) int64 { return int64(windows*length) * int64(spec.StateWidth()*stateType.Size()) }
	batch := min(windows, batchWindows(length))
	gradients := quant.CompactBytes(batch * length * spec.StateWidth())
	d := disk{
		layers: int64(spec.Layers), states: spill.Size(size(windows), batchCount(windows, length)),
		batchStates: spill.Size(size(batch), 1), batchGradients: spill.Size(int64(gradients), 1),
	}
	for _, unit := range units {
		d.blocks += unit.Bytes
	}
	return d
}

// ofBlocks is the most that the blocks' work adds to the finished output. Each block in flight has its input on disk,
// and the deepest also its output. Gradients are deleted as blocks are finished, and so first take their space.
func (d disk) ofBlocks(c *plan.Calibration) int64 {
	states := min(d.layers-1, int64(c.MaxInFlight)+1) * d.states
	return states + max(0, int64(c.BackwardBatches)*d.layers*d.batchGradients-d.blocks)
}

// ofBackward is the same for the backward passes. One that is in flight starts with every block's input on disk.
func (d disk) ofBackward(c *plan.Calibration) int64 {
	waiting, inFlight := int64(c.BackwardBatches-c.BackwardInFlight), int64(c.BackwardInFlight)
	return waiting*d.layers*d.batchGradients + inFlight*((d.layers+2)*d.batchStates+2*d.batchGradients) - d.blocks
}

// fit gives a calibration as many backward batches as are wanted, and then as many tasks in flight, as stay within
// some room. One of each is allowed whatever it takes.
func (d disk) fit(c *plan.Calibration, room int64, backwardBatches, blocksInFlight int) {
	raise := func(count *int, most int, size func(*plan.Calibration) int64) {
		for *count < most {
			if *count++; size(c) > room {
				*count--
				return
			}
		}
	}
	c.MaxInFlight, c.BackwardBatches, c.BackwardInFlight = 1, min(1, backwardBatches), min(1, backwardBatches)
	raise(&c.BackwardBatches, backwardBatches, d.most)
	raise(&c.BackwardInFlight, c.BackwardBatches, d.ofBackward)
	raise(&c.MaxInFlight, blocksInFlight, d.ofBlocks)
}

// most is the greater of the two phases' needs.
func (d disk) most(c *plan.Calibration) int64 { return max(d.ofBlocks(c), d.ofBackward(c)) }

// wantedBackwardBatches is the root of the number of batches. Four times the gradients lower the KL by only 3%, and
// take a batch five times as long as its forward pass.
func wantedBackwardBatches(batches int) int { return int(math.Ceil(math.Sqrt(float64(batches)))) }
