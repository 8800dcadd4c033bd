package tensor_test

import (
	"fmt"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

func Example() {
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()

	x := tensor.FromSlice(device, []float32{1, 2, 3}).Variable()
	loss := x.Mul(x).Sum()
	loss.Backward()
	fmt.Println(loss.Item(), x.Grad().Float32s())
	// Output: 14 [2 4 6]
}

func ExampleDevice_Scope() {
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()

	var sums *tensor.Tensor
	err := device.Scope(func() error {
		ones := device.Full(tensor.F32, 1, 2, 3)
		sums = ones.Sum(-1).Keep()
		ones.MatMul(ones)
		return nil
	})
	fmt.Println(err)
	fmt.Println(sums.Float32s(), "is all that is left:", device.LiveBytes(), "bytes")
	// Output:
	// tensor MatMul: wrong shape: want [..., m, k] and [..., k, n]: got [2 3] and [2 3]
	// [3 3] is all that is left: 8 bytes
}

// Fit y = 2a - 3b.
func ExampleAdamW() {
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()

	x := tensor.FromSlice(device, []float32{1, 0, 0, 1, 1, 1}, 3, 2)
	y := tensor.FromSlice(device, []float32{2, -3, -1}, 3, 1)
	weight := device.Zeros(tensor.F32, 1, 2).Variable()
	optimizer := tensor.NewAdamW(weight)
	optimizer.LearningRate, optimizer.WeightDecay = 0.1, 0
	for range 300 {
		err := device.Scope(func() error {
			miss := x.Linear(weight).Sub(y)
			miss.Mul(miss).Mean().Backward()
			optimizer.Step()
			optimizer.ZeroGrad()
			return nil
		})
		if err != nil {
			fmt.Println(err)
			return
		}
	}
	fmt.Printf("%.2f\n", weight.Float32s())
	// Output: [2.00 -3.00]
}

// A straight-through estimator rounds going forward, and passes the gradient on as if it had not.
func ExampleApply() {
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()

	x := tensor.FromSlice(device, []float32{0.8, 2.3}).Variable()
	rounded := tensor.Apply("StraightThrough", []*tensor.Tensor{x}, func(*tensor.Tape) (*tensor.Tensor, tensor.Rule) {
		return x.Round(), func(grad *tensor.Tensor) []*tensor.Tensor { return []*tensor.Tensor{grad} }
	})
	rounded.Mul(rounded).Sum().Backward()
	fmt.Println(rounded.Float32s(), x.Grad().Float32s())
	// Output: [1 2] [2 4]
}

func ExampleCategorical() {
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()

	source := tensor.FromSlice(device, []float32{0, 0, 2, 0}, 2, 2).Categorical()
	candidate := tensor.FromSlice(device, []float32{0, 0, 0, 2}, 2, 2).Categorical()
	targets := tensor.FromSlice(device, []int32{1, 0})
	fmt.Printf("NLL %.3f, KL %.3f\n", candidate.NLL(targets).Float32s(), source.KL(candidate).Float32s())
	// Output: NLL [0.693 2.127], KL [0.000 1.523]
}
