package gradient

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

const sample = "../../../testdata/tiny-llama-fp8"

func packed(t *testing.T, m *codec.Model) *codec.Model {
	return Convert(t, m, format.NF4{DoubleQuant: true})
}

// check runs at Fast precision, as the pipeline does, and insists on a result that a report can hold.
func check(t *testing.T, source, candidate *codec.Model, window []int32, seed uint64) *report.GradientCheck {
	t.Helper()
	dev := Device(t)
	dev.SetPrecision(tensor.Fast)
	result := Must(Check(t.Context(), Must(model.OpenPair(dev, source, candidate))(t), window, seed, nil))(t)
	Must((&report.Report{GradientCheck: result}).Marshal())(t)
	if dev.Precision() != tensor.Fast {
		t.Error("the device's precision was not restored")
	}
	return result
}

// edited scales the weights whose names hold each key.
func edited(t *testing.T, keys Keys, factors map[string]float32) Checkpoint {
	c := New(t, keys)
	for name, weight := range c.Weights {
		for part, factor := range factors {
			if strings.Contains(name, part) {
				weight.Scale(factor)
			}
		}
	}
	return c
}

// massive gives token 0 a channel of 10,000 beside others of 0.1, as trained models give their first token.
func massive(t *testing.T) Checkpoint {
	c := New(t, nil)
	c.Weights[model.EmbeddingName].Values[3] = 1e4
	return c
}

func TestNoFlakeOverAHundredSeeds(t *testing.T) {
	for name, c := range map[string]Checkpoint{"plain": New(t, nil), "massive": massive(t)} {
		source := c.Open(t)
		candidate, worst := packed(t, source), 0.0
		for seed := range uint64(100) {
			window := append([]int32{0}, Tokens(seed, 1+int(seed%31), 40)...)
			result := check(t, source, candidate, window, seed)
			if worst = max(worst, result.MaxRelativeError); !result.Passed {
				t.Errorf("%s, seed %d: %s", name, seed, result.Reason)
			}
		}
		if t.Logf("%s: worst error %.2g", name, worst); !(worst > 0 && worst < Tolerance/2) {
			t.Errorf("%s: the worst error, %v, leaves no margin", name, worst)
		}
	}
}

func TestUnusualModelsPass(t *testing.T) {
	for name, c := range map[string]Checkpoint{
		"qwen2":           New(t, Keys{"model_type": "qwen2"}),
		"qwen3":           New(t, Keys{"model_type": "qwen3", "tie_word_embeddings": true}),
		"window":          New(t, Keys{"model_type": "mistral", "sliding_window": 3, "num_hidden_layers": 1}),
		"untrained":       edited(t, nil, map[string]float32{"_proj": 0.1, "embed": 0.1, "lm_head": 0.1}),
		"faint blocks":    edited(t, nil, map[string]float32{"_proj": 1e-4}),
		"sharp attention": edited(t, nil, map[string]float32{"q_proj": 10, "k_proj": 10}),
		"huge scores": edited(t, Keys{"model_type": "qwen2"},
			map[string]float32{"q_proj.bias": 300, "k_proj.bias": 1000}),
		"unit weights":      edited(t, nil, map[string]float32{"_proj": 5, "embed": 5, "lm_head": 5}),
		"certain head":      edited(t, nil, map[string]float32{"lm_head": 1000}),
		"large updates":     edited(t, nil, map[string]float32{"down_proj": 1e4}),
		"large biases":      edited(t, Keys{"attention_bias": true, "mlp_bias": true}, map[string]float32{"bias": 100}),
		"zero blocks":       edited(t, nil, map[string]float32{"_proj": 0}),
		"zero head":         edited(t, nil, map[string]float32{"lm_head": 0}),
		"zero embedding":    edited(t, nil, map[string]float32{"embed": 0}),
		"zero all over":     edited(t, nil, map[string]float32{"": 0}),
		"tiny embedding":    edited(t, nil, map[string]float32{"embed": 1e-6}),
		"one-token lexicon": New(t, Keys{"vocab_size": 1}),
	} {
		source := c.Open(t)
		candidate, vocabulary, worst := packed(t, source), c.Weights[model.EmbeddingName].Shape[0], 0.0
		for seed, window := range [][]int32{Tokens(1, 40, vocabulary), Tokens(2, 2, vocabulary), make([]int32, 20)} {
			result := check(t, source, candidate, window, uint64(seed))
			if worst = max(worst, result.MaxRelativeError); !result.Passed {
				t.Errorf("%s, window %d: %s", name, seed, result.Reason)
			}
		}
		t.Logf("%s: worst error %.2g", name, worst)
	}
}

func TestAttentionNearAHardMaximumPassesAndStillShowsAFault(t *testing.T) {
	for _, factor := range []float32{20, 30, 100, 1000} {
		m := edited(t, Keys{"num_hidden_layers": 1}, map[string]float32{"q_proj": factor, "k_proj": factor}).Open(t)
		const trials = 6
		caught := 0
		for seed := range uint64(trials) {
			window := Tokens(seed, 20+10*int(seed), 40)
			if result := check(t, m, m, window, seed); !result.Passed {
				t.Errorf("weights times %v, seed %d: %s", factor, seed, result.Reason)
			}
			if !checkWithFault(t, m, window, func(_ int, block *model.Block) { scaled(&attentionOf(block).Output, 0.9) }).Passed {
				caught++
			}
		}
		if t.Logf("weights times %v: %d of %d faults caught", factor, caught, trials); caught < trials*2/3 {
			t.Errorf("weights times %v: the check is nearly blind", factor)
		}
	}
}

func TestNoiseThatAgreesByChanceIsNoFailure(t *testing.T) {
	// On the CPU where this case was found, three steps along the first direction agree on a gap of 0.3%.
	source := edited(t, Keys{"num_hidden_layers": 1}, map[string]float32{"q_proj": 20, "k_proj": 20}).Open(t)
	if result := check(t, source, packed(t, source), Tokens(63, 62, 40), 63); !result.Passed {
		t.Error(result.Reason)
	}
}

func TestTrainedModel(t *testing.T) {
	source := OpenPath(t, sample)
	result := check(t, source, packed(t, source), Tokens(1, 512, 2048), 1)
	if !result.Passed || result.Tokens != MaxTokens || len(result.Blocks) != 4 || len(result.AdapterLoss) != adapterSteps+1 {
		t.Fatalf("got %+v", result)
	}
	for layer, block := range result.Blocks {
		if !(block.Cosine > 0.9 && block.Cosine < 1 && block.RelativeError > 0 &&
			block.RelativeError <= result.MaxRelativeError) {
			t.Errorf("block %d: %+v", layer, block)
		}
	}
	for step := range adapterSteps {
		if !(result.AdapterLoss[step+1] < result.AdapterLoss[step]) {
			t.Errorf("the adapter's loss does not fall: %v", result.AdapterLoss)
		}
	}
}

// Gradients over one tape through the whole model are the oracle for those made by recomputation.
func TestCosinesAreThoseOfTheWholeModelsGradients(t *testing.T) {
	source, window := New(t, nil).Open(t), Tokens(3, 16, 40)
	candidate := packed(t, source)
	got := Must(Check(t.Context(), Must(model.OpenPair(Device(t), source, candidate))(t), window, 1, nil))(t)
	for layer, block := range got.Blocks {
		a, _ := gradientAt(t, source, window, layer)
		b, loss := gradientAt(t, candidate, window, layer)
		if want := dot(a, b) / math.Sqrt(dot(a, a)*dot(b, b)); !(math.Abs(block.Cosine-want) < 1e-5) {
			t.Errorf("block %d: cosine %v, want %v", layer, block.Cosine, want)
		}
		if !(math.Abs(got.AdapterLoss[0]/loss-1) < 1e-5) {
			t.Errorf("the adapter starts at a loss of %v, want %v", got.AdapterLoss[0], loss)
		}
	}
	if diff := cmp.Diff(got,
		Must(Check(t.Context(), Must(model.OpenPair(Device(t), source, candidate))(t), window, 1, nil))(t)); diff != "" {
		t.Errorf("the same seed gives another result:\n%s", diff)
	}
}

func gradientAt(t *testing.T, m *codec.Model, window []int32, at int) (gradient []float32, loss float64) {
	dev := Device(t)
	err := dev.Scope(func() error {
		stored := Must(model.Open(dev, m))(t)
		weights, hidden := Must(stored.Variables())(t), Must(stored.Embed(window[:len(window)-1]))(t)
		var input *tensor.Tensor
		for layer := range stored.Layers {
			if layer == at {
				input = hidden.Variable()
				hidden = input
			}
			hidden = stored.NewBlock(layer, weights).Forward(hidden)
		}
		mean := (&model.Head{Norm: stored.NewFinalNorm(weights),
			Output: weights.Matrix(stored.Head())}).Forward(hidden).CrossEntropy(tensor.FromSlice(dev, window[1:], 1, len(window)-1))
		mean.Backward()
		gradient, loss = input.Grad().Float32s(), mean.Item()
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return gradient, loss
}

func TestANonFiniteWeightFailsInItsBlock(t *testing.T) {
	broken := New(t, nil)
	broken.Weights["model.layers.0.mlp.up_proj.weight"].Values[0] = float32(math.NaN())
	result := check(t, New(t, nil).Open(t), broken.Open(t), Tokens(1, 8, 40), 1)
	if want := "block 0, forward pass: the candidate's output is not finite"; result.Passed || result.Reason != want {
		t.Errorf("got %+v, want %q", result, want)
	}
}

func TestRefusals(t *testing.T) {
	m := New(t, nil).Open(t)
	for _, window := range [][]int32{nil, {1}, {1, 40}} {
		if _, err := Check(t.Context(), Must(model.OpenPair(Device(t), m, m))(t), window, 1, nil); !job.IsRefusal(err) {
			t.Errorf("window %v: got %v", window, err)
		}
	}
}

func TestDeviceMemoryDoesNotGrowWithDepth(t *testing.T) {
	peak := func(layers int) int {
		m, dev := New(t, Keys{"num_hidden_layers": layers}).Open(t), Device(t)
		Must(Check(t.Context(), Must(model.OpenPair(dev, m, m))(t), Tokens(1, 32, 40), 1, nil))(t)
		return dev.PeakBytes()
	}
	if shallow, deep := peak(2), peak(12); deep > shallow {
		t.Errorf("2 blocks take %d bytes, and 12 take %d", shallow, deep)
	}
}

func TestHostMemoryDoesNotGrowWithDepth(t *testing.T) {
	const hidden, extraLayers = 512, 16
	peak := func(layers int) (most int) {
		m := New(t, Keys{"num_hidden_layers": layers, "hidden_size": hidden, "head_dim": 8}).Open(t)
		dev := Device(t)
		defer dev.Close()
		Must(Check(t.Context(), Must(model.OpenPair(dev, m, m))(t), Tokens(1, MaxTokens, 40), 1, func(done, _ int64) {
			if done == int64(3*layers+1) { // the candidate has reached its head
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				most = int(stats.HeapAlloc)
			}
		}))(t)
		return most
	}
	const state = 4 * hidden * MaxTokens
	if shallow, deep := peak(2), peak(2+extraLayers); shallow == 0 || deep-shallow > extraLayers*state/2 {
		t.Errorf("the heap holds %d bytes for 2 blocks, and %d for %d", shallow, deep, 2+extraLayers)
	}
}

func TestAnUnusableTemporaryFolderIsNamed(t *testing.T) {
	m := New(t, nil).Open(t)
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "absent"))
	if _, err := Check(t.Context(), Must(model.OpenPair(Device(t), m, m))(t), Tokens(1, 8, 40), 1, nil); !errors.Is(err,
		fs.ErrNotExist) || !strings.Contains(err.Error(), "TMPDIR") {
		t.Errorf("got %v", err)
	}
}

func TestProgressAndCancellation(t *testing.T) {
	m, window := New(t, nil).Open(t), Tokens(1, 8, 40)
	var left []int64
	Must(Check(t.Context(), Must(model.OpenPair(Device(t), m, m))(t), window, 1, func(done, total int64) {
		left = append(left, total-done)
	}))(t)
	if slices.Index(left, 0) != len(left)-1 {
		t.Errorf("the work left went %v", left)
	}
	for stop := range int64(len(left)) {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := Check(ctx, Must(model.OpenPair(Device(t), m, m))(t), window, 1, func(done, _ int64) {
			if done > stop {
				cancel()
			}
		})
		if cancel(); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled at step %d: got %v", stop+1, err)
		}
	}
}
