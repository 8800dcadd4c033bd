package main

import (
	"math"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// scaledSample is the sample in BF16, with the weights whose names hold each key multiplied by its factor.
func (s *sandbox) scaledSample(factors map[string]float32) string {
	s.run(0, conversion(sample, "source", "bf16")...)
	editTensors(s.t, s.path("source"), func(all tensors) {
		for name, stored := range all {
			for part, factor := range factors {
				if !strings.Contains(name, part) {
					continue
				}
				values := make([]float32, stored.Elements())
				for i := range values {
					values[i] = factor * math.Float32frombits(uint32(stored.Data[2*i])<<16|uint32(stored.Data[2*i+1])<<24)
				}
				quant.Fast.Narrow(stored.Data, values, tensor.BF16)
			}
		}
	})
	return s.path("source")
}

func TestActivationsThatOverflowF16StopTheJob(t *testing.T) {
	t.Parallel()
	for where, factors := range map[string]map[string]float32{
		// Each weight still fits F16, and the second case cancels out before it reaches the hidden state.
		"model.layers.3": {"layers.3.mlp.down_proj": 1 << 17},
		"model.layers.2.mlp.up_proj": {"layers.2.mlp.up_proj": 1 << 17, "layers.2.mlp.gate_proj": 0x1p-9,
			"layers.2.mlp.down_proj": 0x1p-8},
	} {
		t.Run(where, func(t *testing.T) {
			s := newSandbox(t)
			source := s.scaledSample(factors)
			s.run(exitGate, briefly("convert", source, "f16", "--to", "f16")...).says("float16", "--to bf16")
			if peak := readReport(t, workFolder(s.path("f16"))).F16Peak; peak.Value <= 65504 ||
				!strings.Contains(peak.Where, where) && !strings.Contains(peak.Where, "layer 3") {
				t.Errorf("the peak is %+v", peak)
			}
			absent(t, s.path("f16"))
			s.run(0, briefly("convert", source, "bf16", "--to", "bf16")...)
		})
	}
}

func TestZeroLayersAreNamedInTheVerdict(t *testing.T) {
	s := newSandbox(t)
	source := s.scaledSample(map[string]float32{"layers.2.mlp": 0})
	for _, command := range [][]string{
		conversion(source, "nf4", "nf4"), conversion(source, "awq", "awq", "--awq-stages", "none"),
		{"validate", source, "nf4", "--validate", "weights"},
	} {
		notes := strings.Join(decode[report.Report](s.run(0, append(command, "--json")...)).Notes, "\n")
		if !strings.Contains(notes, "nothing but zeros") || strings.Count(notes, "model.layers.2.mlp") != 3 {
			t.Errorf("%v notes %q", command, notes)
		}
	}
	if notes := decode[report.Report](s.run(0, conversion(sample, "sound", "f32", "--json")...)).Notes; len(notes) > 0 {
		t.Errorf("a sound source gets the notes %q", notes)
	}
}
