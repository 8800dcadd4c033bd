package tune

import (
	"math/rand/v2"
	"testing"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// numbered is data of width 1 in which every value of a window is its number, counted from 1.
func numbered(windows, length int) *Data {
	return &Data{Windows: windows, Length: length, Hidden: 1, Scan: func(visit func(Window) error) error {
		values, data := make([]float32, length), make([]byte, 2*length)
		for number := range windows {
			for i := range values {
				values[i] = float32(number + 1)
			}
			quant.Fast.Narrow(data, values, StateType)
			if err := visit(Window{data, data}); err != nil {
				return err
			}
		}
		return nil
	}}
}

func TestBatchesNeverHoldAHeldOutWindow(t *testing.T) {
	random, dev := rand.New(rand.NewPCG(1, 2)), modeltest.Device(t)
	for range 40 {
		data, steps := numbered(2+random.IntN(200), 1<<random.IntN(13)), 1+random.IntN(300)
		heldOut, drawn, taken := map[float32]bool{}, map[float32]int{}, 0
		numbers := func(batch *tensor.Tensor) []float32 { return batch.Narrow(1, 0, 1).Float32s() }
		if _, err := data.HeldOutLoss(dev, model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			for _, number := range numbers(x) {
				heldOut[number] = true
			}
			return x
		})); err != nil {
			t.Fatal(err)
		}
		draws := 0
		if err := data.eachBatch(dev, steps, random, func(input, _ *tensor.Tensor) error {
			for _, number := range numbers(input) {
				if drawn[number], draws = drawn[number]+1, draws+1; heldOut[number] {
					t.Errorf("window %v is held out and trained on", number)
				}
			}
			taken++
			return nil
		}); err != nil {
			t.Fatal(err)
		}
		reachable := min(draws, data.Windows-len(heldOut))
		if taken != steps || len(heldOut) == 0 || len(heldOut) > max(1, data.Windows/8) || 2*len(drawn) < reachable {
			t.Errorf("%d windows of %d: %d of %d steps drew %d windows, and %d are held out", data.Windows, data.Length,
				taken, steps, len(drawn), len(heldOut))
		}
	}
}
