//go:build cuda

package cuda

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error about %q", err, text)
	}
}

// open skips the self-test, so that a wrong kernel fails its own test and not all of them.
func open(t testing.TB) tensor.Backend {
	t.Helper()
	c, err := findGPU(0)
	succeed(t, err)
	b, err := newBackend(c)
	succeed(t, err)
	t.Cleanup(func() { succeed(t, b.Close()) })
	return b
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(3, 4)) }

func sampleWeights() []tensor.Packed {
	random := seeded()
	return []tensor.Packed{
		sampleNF4(random, tensor.BF16, true, 136, 128),
		sampleNF4(random, tensor.F16, false, 37, 71),
		sampleNF4(random, tensor.F32, true, 9, 40),
		sampleFP8(random, tensor.BF16, quant.E4M3, []int{40, 72}, []int{16, 32}),
		sampleFP8(random, tensor.F16, quant.E5M2, []int{19, 35}, []int{1, 35}),
		sampleInt4(random, tensor.F16, 24, 96, 32),
	}
}

func TestSuite(t *testing.T) { tensortest.Run(t, open, sampleWeights()...) }

// With these limits every kernel loops over its grid, and every converted operand takes several slabs.
func TestSuiteWithSmallGridsAndSlabs(t *testing.T) {
	tensortest.Run(t, func(t testing.TB) tensor.Backend {
		b := open(t).(*backend)
		b.maxBlocks, b.slabBytes = 2, 1
		return b
	}, sampleWeights()...)
}

func BenchmarkSuite(b *testing.B) {
	shape := []int{14336, 4096} // an 8B model's largest weight
	scale := 4
	if testing.Short() {
		shape, scale = []int{256, 256}, 1
	}
	random := seeded()
	tensortest.Benchmark(b, open, scale,
		sampleNF4(random, tensor.BF16, true, shape...), sampleFP8(random, tensor.BF16, quant.E4M3, shape, []int{128, 128}))
}

func BenchmarkUpload(b *testing.B) {
	backend := open(b)
	host := make([]byte, 8*(32<<20))
	_, _ = rand.NewChaCha8([32]byte{}).Read(host)
	b.SetBytes(int64(len(host)))
	for b.Loop() {
		var parts [8]tensor.Buffer
		for i := range parts {
			var err error
			parts[i], err = backend.Borrow(host[i*len(host)/len(parts):][:len(host)/len(parts)])
			succeed(b, err)
		}
		for _, part := range parts {
			backend.Free(part)
		}
		succeed(b, backend.Sync())
	}
}
