package tensor_test

import (
	"math"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// Biases on queries and keys, as Qwen2 has, give scores in the thousands, which Fast rounds by more than the softmax can bear.
func TestAttentionBackwardSurvivesHugeScoresInFastPrecision(t *testing.T) {
	const tokens, width = 96, 64
	d := newDevice(t)
	d.SetPrecision(tensor.Fast)
	biased := func(seed uint64) *T { return d.Normal(seeded(seed), tensor.F32, 1, tokens, 1, width).AddScalar(200.3) }
	value := d.Normal(seeded(3), tensor.F32, 1, tokens, 1, width).Variable()
	tensor.Attention(biased(1), biased(2), value, tensor.AttentionOptions{}).Sum().Backward()
	// Each query's probabilities add up to one.
	if total := value.Grad().Sum().Item(); !(math.Abs(total/(tokens*width)-1) < 0.05) {
		t.Errorf("the values' gradients add up to %g, want %d", total, tokens*width)
	}
}
