//go:build cuda

package calibrate

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/tensor"
)

// counts is the twin of Counts in cuda/standin/standin.h.
type counts struct {
	Launches, Syncs, BytesUp, BytesDown, BytesFromPeers, PeakBytes int64
	Idle                                                           time.Duration
}

type gpuBackend interface {
	tensor.Backend
	tensor.Merging
	tensor.AttentionGradients
	tensor.ScalarOperands
}

// plausible is a GPU that runs nothing. It makes up results under which calibration takes its longest usual path:
// each error is a little below the one before, so every stage is kept, and tokens go to random experts.
type plausible struct {
	gpuBackend
	scalar  float32
	random  *rand.Rand
	choices tensor.View
	experts int
}

func (p *plausible) TopK(dst, src tensor.View) {
	p.choices, p.experts = dst, src.Shape[1]
	p.gpuBackend.TopK(dst, src)
}

func (p *plausible) Read(dst []byte, src tensor.View) error {
	err := p.gpuBackend.Read(dst, src)
	switch {
	case src.Buffer == p.choices.Buffer:
		for perToken := p.choices.Shape[1]; len(dst) > 0; dst = dst[4*perToken:] {
			first, stride := p.random.IntN(p.experts), 1+p.random.IntN(p.experts/perToken)
			for i := range perToken {
				binary.LittleEndian.PutUint32(dst[4*i:], uint32((first+i*stride)%p.experts))
			}
		}
	case src.DType == tensor.I32:
		for i := range dst {
			dst[i] = 0x88 // two codes in the middle of a grid, where a symmetric one has its zero
		}
	case src.DType == tensor.F32 && len(dst) == 4:
		p.scalar = math.Nextafter32(p.scalar, 0)
		binary.LittleEndian.PutUint32(dst, math.Float32bits(p.scalar))
	case src.DType == tensor.F32:
		binary.LittleEndian.PutUint32(dst, math.Float32bits(1))
		for filled := 4; filled < len(dst); filled *= 2 {
			copy(dst[filled:], dst[:filled])
		}
	}
	return err
}

// countedBlock is what a block in the middle of a model asked of each card, and how long it held them.
type countedBlock struct {
	cards []counts
	held  time.Duration
	// stateBytes is the size of the hidden states, which go up once and down once.
	stateBytes int64
}

// countBlock calibrates a model's first two blocks on stand-in cards of 80 GiB, and counts the calls of the second.
func countBlock(t testing.TB, source *codec.Model, encoding job.Encoding, windows, length, cards int) countedBlock {
	if name, _, _ := cuda.Describe(0); !strings.Contains(name, "stand-in") {
		t.Skip("only the stand-in driver counts calls")
	}
	t.Setenv("STANDIN_MIB", strconv.Itoa(80<<10))
	t.Setenv("STANDIN_CARDS", strconv.Itoa(cards))
	var contexts []*cuda.Context
	for ordinal := range cards {
		context := Must(cuda.NewContext(ordinal))(t)
		defer context.Close()
		contexts = append(contexts, context)
	}
	r := newRig(t, source, encoding, randomWindows(t, source, 1, windows, length))
	if planned := r.Plan.Calibration; planned.BackwardBatches > 0 {
		planned.BackwardBatches = min(4, batchCount(windows, length))
	}
	r.devices, r.open = cards, func(rank int) tensor.Backend {
		return &plausible{gpuBackend: contexts[rank].Backend().(gpuBackend), scalar: 5e-7, random: rand.New(rand.NewPCG(1, 2))}
	}
	defer t.Setenv("STANDIN_COUNTS", "")
	var file string
	for range 2 {
		file = filepath.Join(t.TempDir(), "counts")
		t.Setenv("STANDIN_COUNTS", file)
		r.advance()
	}
	stateBytes := int64(windows * length * specOf(t, source).Hidden * stateType.Size())
	counted := countedBlock{make([]counts, cards), r.held, stateBytes}
	Must(binary.Decode(Must(os.ReadFile(file))(t), binary.NativeEndian, counted.cards))(t)
	return counted
}

var countedModels = []struct {
	name string
	spec fixture.Spec
}{
	{"Llama-8B", fixture.Spec{Keys: Keys{
		"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
		"num_hidden_layers": 3,
	}}},
	{"Qwen3-30B-A3B", fixture.Spec{Family: "qwen3_moe", Keys: Keys{
		"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
		"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 3,
	}}},
}

// BenchmarkCalls is `make bench-calls`. With several cards, each figure is that of the busiest.
func BenchmarkCalls(b *testing.B) {
	for _, m := range countedModels {
		b.Run(m.name, func(b *testing.B) {
			source := openFixture(b, m.spec)
			for _, run := range []struct {
				name     string
				encoding job.Encoding
				cards    int
			}{
				{"fast", job.Encoding{Fast: true}, 1},
				{"fast-on-4", job.Encoding{Fast: true}, 4},
				{"default", job.Encoding{}, 1},
				{"tuned", job.Encoding{Fast: true, Tune: 200}, 1},
			} {
				b.Run(run.name, func(b *testing.B) { countBlock(b, source, run.encoding, 128, 512, run.cards).report(b) })
			}
		})
	}
}

func (c countedBlock) most(figure func(counts) int64) (most float64) {
	for _, card := range c.cards {
		most = max(most, float64(figure(card)))
	}
	return most
}

func (c countedBlock) report(b *testing.B) {
	states := c.stateBytes / int64(len(c.cards))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(c.most(func(c counts) int64 { return c.Launches }), "launches")
	b.ReportMetric(c.most(func(c counts) int64 { return c.Syncs }), "syncs")
	b.ReportMetric(c.most(func(c counts) int64 { return c.BytesUp - states })/1e9, "GB-up")
	b.ReportMetric(c.most(func(c counts) int64 { return c.BytesDown - states })/1e9, "GB-down")
	b.ReportMetric(c.most(func(c counts) int64 { return c.BytesFromPeers })/1e9, "GB-from-peers")
	b.ReportMetric(c.most(func(c counts) int64 { return c.PeakBytes })/1e9, "GB-peak")
	b.ReportMetric(c.most(func(c counts) int64 { return int64(c.Idle) })/1e9, "s-waiting")
	b.ReportMetric(c.held.Seconds(), "s-held")
}

func TestLaunchesAndSyncsHardlyGrowWithTheExpertsOnACard(t *testing.T) {
	count := func(experts int) counts {
		source := openFixture(t, fixture.Spec{Family: "qwen3_moe", Keys: Keys{"num_experts": experts, "num_hidden_layers": 3}})
		return countBlock(t, source, job.Encoding{Fast: true}, 32, 256, 1).cards[0]
	}
	// An expert's forward pass has launches of its own, and its rounding shares those of the others.
	const launchesPerExpert = 30
	if few, many := count(8), count(40); many.Launches > few.Launches+32*launchesPerExpert || many.Syncs > few.Syncs {
		t.Errorf("40 experts take %+v, and 8 take %+v", many, few)
	}
}
