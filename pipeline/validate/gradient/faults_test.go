package gradient

import (
	"math"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// scaleGradient is the identity, with a backward rule that is off by a factor.
func scaleGradient(x *tensor.Tensor, factor float64) *tensor.Tensor {
	return tensor.Apply("Faulty", []*tensor.Tensor{x}, func(*tensor.Tape) (*tensor.Tensor, tensor.Rule) {
		return x, func(grad *tensor.Tensor) []*tensor.Tensor { return []*tensor.Tensor{grad.MulScalar(factor)} }
	})
}

func scaled(layer *model.Layer, factor float64) {
	sound := *layer
	*layer = model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return scaleGradient(sound.Forward(x), factor) })
}

// The next three rebuild a fused op from parts, with one term of its backward rule
// scaled: a factor of 1 is sound, and 0 drops the term.

// composeNorm scales the term that comes from the norm's divisor.
func composeNorm(sublayer *model.Residual, factor float64) {
	sound := sublayer.Norm
	sublayer.Norm = model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		gain := sound.Forward(x.Device().Full(tensor.F32, 1000, x.Dim(-1)))
		divisor := x.Mul(x).Mean(-1).AddScalar(1e-6).Sqrt().Unsqueeze(-1)
		return x.Div(scaleGradient(divisor, factor)).Mul(gain)
	})
}

// composeSwiGLU scales the term that comes from the sigmoid's slope.
func composeSwiGLU(block *model.Block, factor float64) {
	mlp := block.Sublayers[1].Branch.(*parts.MLP)
	block.Sublayers[1].Branch = model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		gate := mlp.Gate.Forward(x)
		return mlp.Down.Forward(gate.Mul(scaleGradient(gate.Sigmoid(), factor)).Mul(mlp.Up.Forward(x)))
	})
}

// composeAttention scales the term that comes from the softmax's denominator.
func composeAttention(block *model.Block, factor float64) {
	a := attentionOf(block)
	block.Sublayers[0].Branch = model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
		tokens := x.Dim(1)
		heads := func(projection model.Layer) *tensor.Tensor {
			return projection.Forward(x).Reshape(1, tokens, -1, a.HeadDim)
		}
		value := heads(a.Value)
		grouped := func(t *tensor.Tensor) *tensor.Tensor {
			return t.Reshape(tokens, value.Dim(2), -1, a.HeadDim).Permute(1, 2, 0, 3)
		}
		mask := make([]float32, tokens*tokens)
		for i := range mask {
			if i%tokens > i/tokens {
				mask[i] = -1e9
			}
		}
		query, key := grouped(a.Rotary.Forward(heads(a.Query))), grouped(a.Rotary.Forward(heads(a.Key)))
		scores := query.MatMul(key.Transpose(2,
			3)).DivScalar(math.Sqrt(float64(a.HeadDim))).Add(tensor.FromSlice(x.Device(), mask, tokens, tokens))
		weights := scores.Sub(scaleGradient(scores.LogSumExp(), factor).Unsqueeze(-1)).Exp()
		return a.Output.Forward(weights.MatMul(grouped(value)).Permute(2, 0, 1, 3).Reshape(1, tokens, -1))
	})
}

func attentionOf(block *model.Block) *parts.Attention {
	return block.Sublayers[0].Branch.(*parts.Attention)
}

// faults are keyed by the sublayer that a failure should name, and then by the rule.
var faults = map[string]func(block *model.Block, factor float64){
	"attention: norm":    func(b *model.Block, factor float64) { composeNorm(&b.Sublayers[0], factor) },
	"attention: softmax": composeAttention,
	"attention: query":   func(b *model.Block, factor float64) { scaled(&attentionOf(b).Query, factor) },
	"attention: key":     func(b *model.Block, factor float64) { scaled(&attentionOf(b).Key, factor) },
	"attention: value":   func(b *model.Block, factor float64) { scaled(&attentionOf(b).Value, factor) },
	"attention: rope":    func(b *model.Block, factor float64) { scaled(&attentionOf(b).Rotary, factor) },
	"MLP: norm":          func(b *model.Block, factor float64) { composeNorm(&b.Sublayers[1], factor) },
	"MLP: sigmoid":       composeSwiGLU,
	"MLP: gate":          func(b *model.Block, factor float64) { scaled(&b.Sublayers[1].Branch.(*parts.MLP).Gate, factor) },
	"MLP: packed linear": func(b *model.Block, factor float64) { scaled(&b.Sublayers[1].Branch.(*parts.MLP).Down, factor) },
}

func checkWithFault(t *testing.T, m *codec.Model, window []int32, plant func(int, *model.Block)) *report.GradientCheck {
	c := Must(newChecker(Must(model.OpenPair(Device(t), m, m))(t), window, 1))(t)
	c.prepare = plant
	return Must(c.run(t.Context()))(t)
}

func TestPlantedFaultsAreCaught(t *testing.T) {
	for name, m := range map[string]*codec.Model{
		"random":     packed(t, New(t, nil).Open(t)),
		"classifier": packed(t, New(t, Keys{"architectures": []string{"LlamaForSequenceClassification"}}).Open(t)),
		"massive":    packed(t, massive(t).Open(t)),
		"trained":    packed(t, OpenPath(t, sample)),
	} {
		window := append([]int32{0}, Tokens(1, 15, 40)...)
		for rule, plant := range faults {
			sublayer, _, _ := strings.Cut(rule, ":")
			for _, factor := range []float64{1, 0.95, 0} {
				result := checkWithFault(t, m, window, func(_ int, block *model.Block) { plant(block, factor) })
				t.Logf("%s model, %s times %v: error %.2g", name, rule, factor, result.MaxRelativeError)
				if sound := factor == 1; result.Passed != sound || strings.Contains(result.Reason, sublayer) == sound {
					t.Errorf("%s model, %s times %v: got %+v", name, rule, factor, result)
				}
			}
		}
	}
}

func TestAFailureNamesItsBlock(t *testing.T) {
	m := New(t, Keys{"num_hidden_layers": 3}).Open(t)
	for factor, want := range map[float64]string{
		1.05:        "block 1, MLP: backpropagation gives",
		math.Inf(1): "block 1, MLP: the candidate's gradient is not finite",
	} {
		result := checkWithFault(t, m, Tokens(1, 8, 40), func(layer int, block *model.Block) {
			if layer == 1 {
				scaled(&block.Sublayers[1].Norm, factor)
			}
		})
		if result.Passed || !strings.HasPrefix(result.Reason, want) || !(result.MaxRelativeError > Tolerance) {
			t.Errorf("got %+v, want %q", result, want)
		}
		for layer, block := range result.Blocks {
			if (block.RelativeError <= Tolerance) == (layer == 1) {
				t.Errorf("block %d has an error of %v", layer, block.RelativeError)
			}
		}
	}
}
