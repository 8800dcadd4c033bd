//go:build cuda

package cuda

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// randomTask runs a seeded chain of ops on a shape that some other tasks share, with reads and nested tasks in between.
func randomTask(d *tensor.Device, seed uint64) (read []float32) {
	random := rand.New(rand.NewPCG(seed, 1))
	width := []int{3, 8, 33}[random.IntN(3)]
	x := d.Normal(random, tensor.F32, 1+random.IntN(2), width)
	for range 2 + random.IntN(10) {
		switch random.IntN(5) {
		case 0:
			x = x.MatMul(d.Normal(random, tensor.F32, width, width)).Tanh()
		case 1:
			x = x.Sub(x.Max(1).Unsqueeze(1))
		case 2:
			x = x.Clamp(-0.5, 2).DivScalar(3).Exp()
		case 3:
			read = append(read, x.Sum().Float32s()...)
		default:
			parts := tensor.Map(d, 3, 0, func(i int) *tensor.Tensor { return x.AddScalar(float64(i)).Sin().Keep() })
			x = parts[0].Add(parts[1]).Mul(parts[2])
		}
	}
	return append(read, x.Float32s()...)
}

func TestMergedTasksGiveWhatEachDoesAlone(t *testing.T) {
	const tasks = 40
	d := tensor.NewDevice(open(t))
	// The second size leaves room for only a few tasks at a time.
	for _, taskBytes := range []int{0, int(d.Capacity() / 8)} {
		succeed(t, d.Scope(func() error {
			merged := tensor.Map(d, tasks, taskBytes, func(i int) []float32 { return randomTask(d, uint64(i)) })
			for i, got := range merged {
				near := func(x, y float32) bool { return max(x-y, y-x) < 1e-4 }
				if want := randomTask(d, uint64(i)); !slices.EqualFunc(got, want, near) {
					t.Errorf("task %d gives %v, and alone %v", i, got, want)
				}
			}
			return nil
		}))
	}
}

func TestAFailedTaskLeavesTheDeviceUsable(t *testing.T) {
	d, errTask := tensor.NewDevice(open(t)), errors.New("the task failed")
	for want, fail := range map[error]func() error{
		errTask:         func() error { return errTask },
		tensor.ErrShape: func() error { d.Zeros(tensor.F32, 2).Add(d.Zeros(tensor.F32, 3)); return nil },
	} {
		err := d.Try(9, 0, func(i int) error {
			if randomTask(d, uint64(i)); i == 4 {
				return fail()
			}
			return nil
		})
		if !errors.Is(err, want) || d.LiveBuffers() != 0 {
			t.Errorf("got %v and %d live buffers, want %v and none", err, d.LiveBuffers(), want)
		}
		succeed(t, d.Scope(func() error {
			if sum := d.Full(tensor.F32, 2, 5).Sum().Item(); sum != 10 {
				t.Errorf("afterwards, five twos add up to %v", sum)
			}
			return nil
		}))
	}
}
