package calibrate

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

// withBlock lends use a block whose weights have been surveyed.
func (r *rig) withBlock(layer int, use func(*block)) {
	dev := Device(r.t)
	b := r.block(r.task(0))
	b.task.Index, b.task.Previous = b.task.Index+layer, &r.draft.Units[len(r.draft.Units)-1]
	if err := dev.Scope(func() error {
		if err := b.open(tensor.Group{dev}); err != nil {
			return err
		}
		defer b.release()
		err := b.loadParams()
		if err == nil {
			use(b)
		}
		return err
	}); err != nil {
		r.t.Fatal(err)
	}
}

func logitsOf(t *testing.T, m *codec.Model, windows [][]int32) (logits []float64) {
	dev := Device(t)
	if err := dev.Scope(func() error {
		stored := Must(model.Open(dev, m))(t)
		hidden := Must(stored.Run(t.Context(), windows...))(t)
		return stored.WithHead(func(head *model.Head) error { logits = head.Forward(hidden).Float64s(); return nil })
	}); err != nil {
		t.Fatal(err)
	}
	return logits
}

// foldAtRandom scales every input of a block that can be scaled, and returns how many that is.
func foldAtRandom(t *testing.T, b *block, random *rand.Rand) (folds int) {
	for _, mapping := range b.mappings {
		f, canFold := b.foldOf(mapping)
		if canFold != mapping.Foldable() {
			t.Errorf("the input of %s folds: %v", mapping.Consumers[0].Module, canFold)
		}
		if canFold {
			scales := make([]float32, widthOf(mapping))
			for i := range scales {
				scales[i] = float32(math.Pow(round.MaxScale, 2*random.Float64()-1))
			}
			f.apply(f.representable(scales))
			folds++
		}
	}
	return folds
}

func TestFoldingLeavesTheLogitsUnchanged(t *testing.T) {
	specs := []fixture.Spec{{Keys: Keys{"num_key_value_heads": nil, "attention_bias": true, "mlp_bias": true}}}
	specs = append(specs, fixture.Spec{Family: "gemma4_text", Keys: Keys{
		"enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128,
	}})
	for _, family := range fixture.Families {
		specs = append(specs, fixture.Spec{Family: family})
	}
	for _, spec := range specs {
		source := openFixture(t, spec)
		r, random := newRig(t, source, job.Encoding{PackExperts: true}, nil), rand.New(rand.NewPCG(1, 2))
		folded := Checkpoint{Config: source.Checkpoint.Config, Weights: map[string]Weight{}}
		for _, weight := range source.Weights() {
			folded.Weights[weight.Name] = Weight{Shape: weight.Shape, Values: make([]float32, weight.Elements())}
			Must(weight.Decoder())(t).Decode(quant.Fast, folded.Weights[weight.Name].Values, 0)
		}
		for layer := range specOf(t, source).Layers {
			r.withBlock(layer, func(b *block) {
				if folds := foldAtRandom(t, b, random); folds == 0 {
					t.Errorf("%+v: no input was scaled", spec)
				}
				for name, p := range b.params {
					values := p.folded(b.dev)
					if strings.HasSuffix(name, "norm.weight") { // as it will be stored, which must cost nothing
						quant.Fast.Round(values, tensor.BF16)
					}
					copy(folded.Weights[name].Values, values)
				}
			})
		}
		windows := randomWindows(t, source, 1, 2, 24)
		if err := tensortest.Compare(logitsOf(t, folded.Open(t), windows), logitsOf(t, source, windows), 2e-5); err != nil {
			t.Errorf("%+v: %v", spec, err)
		}
	}
}

func TestTheReadBackCatchesFaults(t *testing.T) {
	const up, norm = "model.layers.0.mlp.up_proj.weight", "model.layers.0.post_attention_layernorm.weight"
	source := smallLlama(t, 1).Open(t)
	for want, fault := range map[string]func(*block){
		"up_proj.weight does not decode": func(b *block) { b.params[up].stored[0][5] ^= 1 },
		"up_proj.weight, unfolded":       func(b *block) { b.params[up].scales = slices.Repeat([]float32{1.2}, 32) },
		"layernorm.weight, unfolded": func(b *block) {
			p := b.params[norm]
			if err := b.packDense(p, tensor.FromSlice(b.dev, p.values).MulScalar(1.02).Float32s()); err != nil {
				t.Fatal(err)
			}
		},
	} {
		r := newRig(t, source, job.Encoding{}, randomWindows(t, source, 1, 8, 32))
		r.withBlock(0, func(b *block) {
			b.attempt = Must(convert.NewAttempt(b.ctx, b.Job, b.task))(t)
			defer b.attempt.Close()
			if err := b.quantize(); err != nil {
				t.Fatal(err)
			}
			fault(b)
			if err := b.write(); err != nil {
				t.Fatal(err)
			}
			if unit := Must(b.attempt.Finish(b.ctx, b.verify))(t); !strings.Contains(unit.Fault, want) {
				t.Errorf("got %+v, want the fault %q", unit, want)
			}
		})
	}
}
