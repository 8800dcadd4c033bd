package calibrate

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

func TestMemoryGrowsWithNeitherSamplesNorDepth(t *testing.T) {
	peak := func(layers, batches int) int {
		source := smallLlama(t, layers).Open(t)
		return newRig(t, source, job.Encoding{}, randomWindows(t, source, 1, batches*batchWindows(16), 16)).finish().peak
	}
	if small, large := peak(2, 1), peak(3, 4); large > small+small/20 {
		t.Errorf("the peak grows from %d to %d bytes", small, large)
	}
}

// shapesOnly is a back end without memory or arithmetic. What it is asked to read shrinks each
// time, so that whatever was tried last seems best, and every stage is kept.
type shapesOnly struct {
	tensor.Backend
	reads int
}

type heldView = tensor.View

func (*shapesOnly) Supports(tensor.DType) bool       { return true }
func (*shapesOnly) Alloc(int) (tensor.Buffer, error) { return nil, nil }
func (b *shapesOnly) Read(dst []byte, from heldView) error {
	if from.DType == tensor.I32 {
		clear(dst)
		return nil
	}
	b.reads++
	binary.LittleEndian.PutUint32(dst, math.Float32bits(1+1/float32(b.reads)))
	for filled := 4; filled < len(dst); filled *= 2 {
		copy(dst[filled:], dst[:filled])
	}
	return nil
}
func (*shapesOnly) Free(tensor.Buffer)                                                   {}
func (*shapesOnly) Write(heldView, []byte)                                               {}
func (*shapesOnly) Fill(heldView, float64)                                               {}
func (*shapesOnly) Copy(_, _ heldView)                                                   {}
func (*shapesOnly) Unary(_ tensor.UnaryOp, _, _ heldView)                                {}
func (*shapesOnly) Affine(_, _ heldView, _, _ float64)                                   {}
func (*shapesOnly) Binary(_ tensor.BinaryOp, _, _, _ heldView)                           {}
func (*shapesOnly) Reduce(_ tensor.ReduceOp, _, _ heldView)                              {}
func (*shapesOnly) Gather(_, _, _ heldView)                                              {}
func (*shapesOnly) MatMul(_, _, _ heldView, _ tensor.Precision)                          {}
func (*shapesOnly) RMSNorm(_, _, _ heldView, _ float64)                                  {}
func (*shapesOnly) SwiGLU(_, _, _ heldView)                                              {}
func (*shapesOnly) RoPE(_, _, _, _ heldView)                                             {}
func (*shapesOnly) Attention(tensor.AttentionViews, tensor.AttentionSpec)                {}
func (*shapesOnly) AttentionBackward(_, _ tensor.AttentionViews, _ tensor.AttentionSpec) {}
func (*shapesOnly) RoundGroup(_, _, _, _, _, _, _ heldView, _ *tensor.Levels)            {}
func (*shapesOnly) PackCodes(_, _ heldView, _ *tensor.Levels)                            {}
func (*shapesOnly) AddGram(_, _ heldView)                                                {}
func (*shapesOnly) CholeskyPanel(_, _, _, _ heldView)                                    {}
func (*shapesOnly) GridErrors(_, _, _, _, _ heldView, _ *tensor.Levels)                  {}
func (*shapesOnly) RoundPanel(_, _, _, _, _, _ heldView, _ *tensor.Levels)               {}

// allocated are weights that count towards a device's peak, as uploaded ones fill a card.
type allocated struct{ *tensor.Device }

func (d allocated) Vector(p model.Parameter) *tensor.Tensor { return d.Zeros(tensor.F32, p.Shape...) }

func (d allocated) Rows(_ model.Parameter, rows []int32, _, count int) *tensor.Tensor {
	return d.Zeros(tensor.F32, len(rows), count)
}

func (d allocated) Matrix(p model.Parameter) model.Layer {
	weight := d.Zeros(tensor.BF16, p.Shape...)
	return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Linear(weight) })
}

func TestABlockOf70BWidthFitsA24GBCard(t *testing.T) {
	const windows, length = 128, 512
	config := Must(model.ParseConfig(Config(t, Keys{
		"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
		"num_hidden_layers": 1,
	})))(t)
	dev, mappings := tensor.NewDevice(&shapesOnly{}), config.Mappings(0)
	slices.Reverse(mappings)
	var statistics []*round.Statistics
	sums := map[string]*round.Fisher{}
	for i, mapping := range mappings {
		statistics = append(statistics, round.NewStatistics(dev, widthOf(mapping), windows*length))
		for _, linear := range mapping.Consumers {
			sums[linear.Module] = round.NewFisher(statistics[i], linear.Outputs, windows*length)
		}
	}
	steps := []func() error{func() error {
		block := config.NewBlock(0, allocated{dev})
		block.Observe(mappings, func(index int, input *tensor.Tensor) { statistics[index].Observe(input.Detach()) })
		gatherGradients(block, sums)
		input := dev.Zeros(tensor.F32, batchWindows(length), length, config.Hidden)
		block.Forward(input.Variable()).BackwardWith(input)
		return nil
	}}
	for i, mapping := range mappings {
		steps = append(steps, func() error {
			task := round.Task{
				Format: round.Format{GroupSize: 32, DType: tensor.BF16},
				Stages: round.Stages{Scales: true, Range: true, Feedback: true},
				Fold:   slices.Clone[[]float32], Emit: func(int, round.Result) error { return nil },
			}
			for _, linear := range mapping.Consumers {
				rows := func(_, count int) *tensor.Tensor { return dev.Zeros(tensor.F32, count, linear.Inputs) }
				task.Weights = append(task.Weights, round.Weight{
					Outputs: linear.Outputs, Inputs: linear.Inputs, Rows: rows, Fisher: sums[linear.Module],
				})
			}
			scales, err := Must(statistics[i].Finish(true, 0))(t).Quantize(t.Context(), task)
			if scales == nil {
				t.Error("the scales were dropped, so their memory went uncounted")
			}
			return err
		})
	}
	for _, step := range steps {
		if err := dev.Scope(step); err != nil {
			t.Fatal(err)
		}
	}
	peak, planned := int64(dev.PeakBytes()), Memory(config, windows, length, true)
	t.Logf("the peak is %v, and the plan says %v", job.ByteSize(peak), job.ByteSize(planned))
	if peak > planned || planned > 22e9 {
		t.Error("want the peak within the plan, and that within 24 GB")
	}
}
