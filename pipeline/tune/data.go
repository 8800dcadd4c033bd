package tune

import (
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

const (
	// StateType is the dtype of the hidden states that tuning is given.
	StateType = tensor.BF16
	// At most one window in heldOutEvery is held out, up to heldOutTokens in all, but always at least one.
	heldOutEvery, heldOutTokens = 8, 4096
	// PoolTokens is about the most tokens that the shuffle buffer holds.
	PoolTokens = 1 << 16
	// BatchTokens is the size of a mini-batch, unless one window is longer. Many small steps beat a few large ones.
	BatchTokens = 512
)

// Window is a block's input in the quantized model and its output in the source, as [tokens, channels] of StateType.
type Window struct{ Input, Target []byte }

// Data is a block's training set: at least two windows of one length.
type Data struct {
	Windows, Length, Hidden int
	// Carried is how many channels follow the hidden state. Blocks read them, and the loss does not.
	Carried int
	// Scan visits the windows in order. Their bytes last as long as a visit.
	Scan func(visit func(Window) error) error
	// Metric, unless nil, is a symmetric M [Hidden, Hidden] that makes the square of an error e count as eᵀMe.
	Metric *tensor.Tensor

	heldOut []Window
}

func (d *Data) heldOutCount() int { return max(1, min(d.Windows/heldOutEvery, heldOutTokens/d.Length)) }

// endsRun cuts total items into even runs, and reports whether the nth item, counted from 1, is the last of its run.
func endsRun(nth, total, runs int) bool { return nth*runs/total > (nth-1)*runs/total }

// scan visits copies of the windows that are held out, or of the others.
func (d *Data) scan(heldOut bool, visit func(Window) error) error {
	seen := 0
	return d.Scan(func(w Window) error {
		seen++
		if endsRun(seen, d.Windows, d.heldOutCount()) != heldOut {
			return nil
		}
		return visit(Window{slices.Clone(w.Input), slices.Clone(w.Target)})
	})
}

func (d *Data) batchWindows() int { return max(1, BatchTokens/d.Length) }

// batchFunc takes a mini-batch as F32 [windows, tokens, channels]. The target is the hidden state alone.
type batchFunc func(input, target *tensor.Tensor) error

// withBatch puts some windows on the device, in a scope of their own.
func (d *Data) withBatch(dev *tensor.Device, windows []Window, use batchFunc) error {
	return dev.Scope(func() error {
		width := d.Hidden + d.Carried
		var inputs, targets []*tensor.Tensor
		for _, w := range windows {
			inputs = append(inputs, dev.Borrow(w.Input, StateType, 1, d.Length, width))
			targets = append(targets, dev.Borrow(w.Target, StateType, 1, d.Length, width).Narrow(-1, 0, d.Hidden))
		}
		return use(tensor.Cat(0, inputs...).Cast(tensor.F32), tensor.Cat(0, targets...).Cast(tensor.F32))
	})
}

// HeldOutLoss is a block's loss on the windows that it is never trained on.
func (d *Data) HeldOutLoss(dev *tensor.Device, block model.Layer) (loss float64, err error) {
	if d.heldOut == nil {
		if err := d.scan(true, func(w Window) error { d.heldOut = append(d.heldOut, w); return nil }); err != nil {
			d.heldOut = nil
			return 0, err
		}
	}
	for batch := range slices.Chunk(d.heldOut, d.batchWindows()) {
		share := float64(len(batch)) / float64(len(d.heldOut))
		err := d.withBatch(dev, batch, func(input, target *tensor.Tensor) error {
			dev.NoGrad(func() { loss += share * d.loss(block.Forward(input), target).Item() })
			return nil
		})
		if err != nil {
			return 0, err
		}
	}
	return loss, nil
}

// eachBatch visits one random mini-batch for each step. The windows come in pools of a bounded size, each of which
// gets its share of the steps. Within a pool, no window is drawn again before all have been.
func (d *Data) eachBatch(dev *tensor.Device, steps int, random *rand.Rand, visit batchFunc) error {
	training := d.Windows - d.heldOutCount()
	pools := min(training, (training*d.Length+PoolTokens-1)/PoolTokens)
	var pool []Window
	read, taken := 0, 0
	return d.scan(false, func(w Window) error {
		pool = append(pool, w)
		read++
		if !endsRun(read, training, pools) {
			return nil
		}
		var undrawn []Window
		for size := min(d.batchWindows(), len(pool)); taken < steps*read/training; taken++ {
			if len(undrawn) < size {
				random.Shuffle(len(pool), func(i, j int) { pool[i], pool[j] = pool[j], pool[i] })
				undrawn = pool
			}
			if err := d.withBatch(dev, undrawn[:size], visit); err != nil {
				return err
			}
			undrawn = undrawn[size:]
		}
		pool = nil
		return nil
	})
}
