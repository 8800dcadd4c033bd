package calibrate

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

func deepSeekV3(t *testing.T) *model.Spec {
	return Must(model.ParseConfig(Config(t, Mixture("deepseek_v3", Keys{
		"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
		"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 2048,
		"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "n_shared_experts": 1,
		"num_hidden_layers": 1, "first_k_dense_replace": 0,
	}))))(t)
}

// evenRouter is shapesOnly on a 24 GB card, whose tokens take the experts in turn.
type evenRouter struct {
	*shapesOnly
	experts int
}

func (evenRouter) Capacity() int64             { return 24e9 }
func (evenRouter) TopK(_, _ heldView)          {}
func (evenRouter) Where(_, _, _, _ heldView)   {}
func (evenRouter) ScatterAdd(_, _, _ heldView) {}
func (evenRouter) CopyFromPeer(_, _ heldView)  {}
func (evenRouter) Sync() error                 { return nil }
func (b evenRouter) Read(dst []byte, from heldView) error {
	if from.DType != tensor.I32 {
		return b.shapesOnly.Read(dst, from)
	}
	for i := range len(dst) / 4 {
		binary.LittleEndian.PutUint32(dst[4*i:], uint32(i%b.experts))
	}
	return nil
}

// keptWeights are allocated once, in BF16, and stay.
type keptWeights struct {
	allocated
	layers map[string]model.Layer
	bytes  int64
}

func (w *keptWeights) Matrix(p model.Parameter) model.Layer {
	if w.layers[p.Name] == nil {
		weight := w.Zeros(tensor.BF16, p.Shape...).KeepUntilFree()
		w.layers[p.Name] = model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Linear(weight) })
		w.bytes += 2 * int64(weight.Len())
	}
	return w.layers[p.Name]
}

func TestADeepSeekV3BlockStaysOnFour24GBCards(t *testing.T) {
	const cards, windows, length = 4, 128, 512
	spec := deepSeekV3(t)
	planned := &plan.Calibration{Windows: slices.Repeat([][]int32{make([]int32, length)}, windows), BackwardBatches: 4}
	b := &block{
		Job: &work.Job{Plan: &plan.Plan{Calibration: planned}}, model: &model.Stored{Spec: spec}, mappings: spec.Mappings(0),
		params: map[string]*param{},
	}
	for range cards {
		b.group = append(b.group, tensor.NewDevice(evenRouter{&shapesOnly{}, spec.Experts().Count}))
	}
	for _, linear := range spec.Linears() {
		b.params[linear.Weight().Name] = &param{}
	}
	b.placement = newPlacement(spec, b.mappings, cards)
	mappings := slices.Clone(b.mappings)
	slices.Reverse(mappings)
	reserved := b.reservedBytes()

	err := b.group.Run(func(dev *tensor.Device) error {
		weights := &keptWeights{allocated: allocated{dev}, layers: map[string]model.Layer{}}
		for _, part := range b.placement.splitByBudget(mappings, true, statisticsBudget) {
			err := dev.Scope(func() error {
				own := sums{make([]*round.Statistics, len(part)), map[string]*round.Fisher{}}
				b.startSums(dev, part, own)
				block := spec.NewBlock(0, weights)
				b.observe(block, part, own)
				return dev.Scope(func() error {
					input := dev.Zeros(tensor.F32, batchWindows(length), length, spec.Hidden)
					block.Forward(input.Variable()).BackwardWith(input)
					return nil
				})
			})
			if err != nil {
				return err
			}
		}
		working := int64(dev.PeakBytes()) - weights.bytes
		t.Logf("card %d holds %v of weights and %v more, of %v reserved",
			dev.Rank(), job.ByteSize(weights.bytes), job.ByteSize(working), job.ByteSize(reserved))
		if weights.bytes+reserved > dev.Capacity() || working+driverBytes > reserved {
			t.Error("want the weights to fit beside what is reserved, and the work within that")
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryPartOfASplitKeepsAllTheCardsBusy(t *testing.T) {
	spec := deepSeekV3(t)
	mappings := spec.Mappings(0)
	slices.Reverse(mappings)
	for _, budget := range []int64{3 << 30, 5 << 30, statisticsBudget} {
		p := newPlacement(spec, mappings, 4)
		parts := p.splitByBudget(mappings, true, budget)
		for _, part := range parts {
			for rank := range p.devices {
				if size := p.statisticsBytes(rank, true, part...); size == 0 || size > budget {
					t.Errorf("card %d has %d bytes of a part, under a budget of %d", rank, size, budget)
				}
			}
		}
		if count := len(slices.Concat(parts...)); count != len(mappings) {
			t.Errorf("the parts hold %d of %d inputs", count, len(mappings))
		}
	}
}
